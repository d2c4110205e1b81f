"""Fuzzed cursors, tokens and live messages either succeed or get a well-formed 4xx error."""

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode

import pytest
from hypothesis import example
from hypothesis import strategies as st
from msgspec import msgpack
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.robustness.fuzzing import (
    check_rejection,
    check_response,
    corrupted_bytes,
    corrupted_messages,
    fuzz,
    mutated_json,
    to_json,
)
from toprank.rules.times import MAX_TIME, MIN_TIME

BOARD_PATH = "/v1/boards/arcade"
PAGINATED_PATHS = [
    *(
        f"{BOARD_PATH}/{path}"
        for path in ("periods", "held", "webhooks", "players/ana/history", "top", "range")
    ),
    *("/v1/bans", "/v1/audit", "/v1/players/ana/standings"),
]

integers = st.integers(-(2**63), 2**64 - 1) | st.builds(
    lambda sign, power, step: sign * 2**power + step,
    st.sampled_from([1, -1]),
    st.integers(50, 62),
    st.integers(-1, 1),
)
words = st.sampled_from(["", "daily", "cup", "region:DE", "region:", "\x00", "é" * 200]) | st.text(max_size=9)
cursor_fields = st.one_of(integers, words, st.binary(max_size=40), st.sampled_from([None, True, 0.5, []]))
msgpack_payloads = st.one_of(
    st.lists(cursor_fields, max_size=4).map(msgpack.encode),
    st.tuples(integers).map(msgpack.encode),
    st.tuples(integers, words).map(msgpack.encode),
    st.tuples(integers, words, words).map(msgpack.encode),
    # Deep nesting, length prefixes of gigabytes, and text that is not UTF-8.
    st.sampled_from([b"\x91" * 700, b"\xdd\xff\xff\xff\xff", b"\x91\xdb\xff\xff\xff\xff", b"\x91\xa1\xff"]),
)


def encode_base64(data):
    return urlsafe_b64encode(data).rstrip(b"=").decode()


@fuzz(
    250,
    path=st.sampled_from(PAGINATED_PATHS),
    cursor=msgpack_payloads.map(encode_base64) | st.text(max_size=9),
)
def test_arbitrary_cursor_causes_no_server_error(arcade, path, cursor):
    check_response(arcade.send("GET", path, params={"cursor": cursor}))


@fuzz(
    250,
    path=st.sampled_from(["top", "range"]),
    window=st.sampled_from(["all", "daily", "cup"]),
    changes=st.fixed_dictionaries(
        {}, optional={2: integers, 3: words, 4: st.binary(min_size=24, max_size=30), 5: st.booleans()}
    ),
)
@example(path="top", window="daily", changes={2: MIN_TIME})
@example(path="top", window="daily", changes={2: 1 - 2**57})
@example(path="top", window="cup", changes={2: MAX_TIME})
def test_page_cursor_with_mutated_fields_causes_no_server_error(arcade, path, window, changes):
    cursor = arcade.call("GET", f"{BOARD_PATH}/top", params={"window": window, "limit": 2})["next"]
    fields = [
        changes.get(index, value)
        for index, value in enumerate(msgpack.decode(urlsafe_b64decode(cursor + "==")))
    ]
    check_response(
        arcade.send("GET", f"{BOARD_PATH}/{path}", params={"cursor": encode_base64(msgpack.encode(fields))})
    )


@pytest.fixture(scope="module")
def guest(arcade):
    return arcade.call("POST", "/v1/guests")


@fuzz(200, data=st.data(), kind=st.sampled_from(["token", "refresh_token"]))
def test_only_the_issued_token_is_accepted(arcade, guest, data, kind):
    valid_token = guest[kind].encode()
    mac = valid_token.partition(b".")[2]
    claims = msgpack_payloads | st.tuples(st.just("guests"), words, integers, integers).map(msgpack.encode)
    token = data.draw(
        corrupted_bytes(valid_token)
        | claims.map(lambda payload: valid_token[:4] + encode_base64(payload).encode() + b"." + mac)
    )
    if kind == "token":
        token = bytes(byte for byte in token if byte > 0x20 and byte != 0x7F)  # valid header bytes
        response = arcade.send(
            "GET", f"{BOARD_PATH}/top", headers={"authorization": (b"Bearer " + token).strip()}
        )
    else:
        response = arcade.send("POST", "/v1/guests", {kind: token.decode("latin-1")})
    check_response(response)
    assert response.is_success == (token == valid_token)


SCORE = {"player": "ana", "score": 1, "tiebreakers": [1], "metadata": {"a": 1}, "at": "2026-01-01T00:00:00Z"}
SUBSCRIBE = {"type": "subscribe", "id": "s", "board": "arcade", "window": "daily", "segment": "region:DE"}
SUBMIT = {"type": "submit", "id": 1, "board": "arcade", "body": to_json(SCORE), "signature": "00"}
live_messages = st.one_of(
    corrupted_messages({**SUBSCRIBE, "view": "top", "limit": 3}),
    corrupted_messages({**SUBSCRIBE, "view": "around", "player": "ana", "radius": 1}),
    corrupted_messages({**SUBSCRIBE, "view": "friends", "player": "ana"}),
    corrupted_messages({"type": "auth", "token": "trp_a.b"}),
    corrupted_messages(SUBMIT),
    mutated_json(SCORE).map(lambda body: to_json({**SUBMIT, "body": body}).encode()),
)


@fuzz(300, message=live_messages)
def test_live_message_gets_a_response_or_a_known_close_code(arcade, message):
    with connect(f"ws://{arcade.address}/v1/live", proxy=None) as socket:
        socket.send(to_json({"type": "auth", "token": arcade.key}))
        socket.recv(30)
        socket.send(message)
        try:
            response = json.loads(socket.recv(30), parse_int=str)
            if response["type"] == "error":
                check_rejection(int(response["status"]), response["detail"])
            socket.send('{"type": "ping"}')
            while socket.recv(30) != '{"type":"pong"}':
                pass
        except ConnectionClosed as error:
            assert error.rcvd and error.rcvd.code == (1009 if len(message) > 65_536 else 4401)
