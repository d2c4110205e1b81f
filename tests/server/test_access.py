import asyncio
import re
from functools import partial

import httpx
import pytest

from stack import Toprank
from tests.harness import ADMIN_KEY, Api, Server, sign_body
from tests.polling import wait_until
from toprank.rules import limits
from toprank.store.driver import QUERIES

CALLERS = [
    "anonymous",
    "invalid key",
    "guest",
    "other player",
    "player",
    "reader",
    "server",
    "admin of b",
    "admin of other boards",
    "admin",
]
ALL_CALLERS = set(CALLERS)
ROOT = {"admin"}
ADMINS_OF_BOARD = ROOT | {"admin of b"}
ADMINS = ADMINS_OF_BOARD | {"admin of other boards"}
KEYS = ADMINS | {"server", "reader"}
PLAYERS = {"guest", "other player", "player"}
READERS_OF_BOARD = ADMINS_OF_BOARD | {"server", "reader"} | PLAYERS
OWNERS_OF_ENTRY = ADMINS_OF_BOARD | {"server", "player"}
SERVERS = ADMINS | {"server"}

BOARD_PATH, PLAYER_PATH = "/v1/boards/{board}", "/v1/players/{player}"
BOARD_PLAYER_PATH = f"{BOARD_PATH}/players/{{player}}"
ALLOWED_CALLERS = {
    "GET /healthz": ALL_CALLERS,
    "GET /readyz": ALL_CALLERS,
    "GET /openapi.json": ALL_CALLERS,
    "GET /metrics": KEYS,
    "GET /v1/status": KEYS,
    "GET /v1/boards": KEYS,
    f"GET {BOARD_PATH}": READERS_OF_BOARD,
    f"PUT {BOARD_PATH}": ADMINS_OF_BOARD,
    f"PATCH {BOARD_PATH}": ADMINS_OF_BOARD,
    f"DELETE {BOARD_PATH}": ADMINS_OF_BOARD,
    f"POST {BOARD_PATH}/scores": OWNERS_OF_ENTRY,
    "POST /v1/scores": SERVERS,
    **{
        f"GET {BOARD_PATH}/{suffix}": READERS_OF_BOARD
        for suffix in ("top", "range", "rank", "distribution", "periods")
    },
    f"GET {BOARD_PATH}/export": READERS_OF_BOARD - PLAYERS,
    f"POST {BOARD_PATH}/lookup": READERS_OF_BOARD,
    **{f"GET {BOARD_PLAYER_PATH}{suffix}": READERS_OF_BOARD for suffix in ("", "/around", "/screen")},
    f"GET {BOARD_PLAYER_PATH}/friends": OWNERS_OF_ENTRY,
    f"GET {BOARD_PLAYER_PATH}/history": OWNERS_OF_ENTRY,
    f"GET {BOARD_PATH}/submissions": OWNERS_OF_ENTRY - PLAYERS,
    "POST /v1/profiles/lookup": SERVERS,
    f"GET {PLAYER_PATH}": SERVERS | {"player"},
    f"PUT {PLAYER_PATH}": SERVERS | {"player"},
    f"GET {PLAYER_PATH}/friends": SERVERS | {"player"},
    f"PUT {PLAYER_PATH}/friends": SERVERS,
    f"PUT {PLAYER_PATH}/friends/{{friend}}": SERVERS,
    f"DELETE {PLAYER_PATH}/friends/{{friend}}": SERVERS,
    f"GET {PLAYER_PATH}/standings": KEYS | PLAYERS,
    f"POST {PLAYER_PATH}/sessions": SERVERS,
    "POST /v1/guests": ALL_CALLERS,
    "POST /v1/keys": ADMINS,
    "GET /v1/keys": ADMINS,
    "DELETE /v1/keys/{id}": ADMINS,
    f"DELETE {BOARD_PLAYER_PATH}/scores/{{id}}": ADMINS_OF_BOARD,
    f"POST {BOARD_PLAYER_PATH}/scores/{{id}}/approve": ADMINS_OF_BOARD,
    **{
        f"POST {BOARD_PATH}/{action}": ADMINS_OF_BOARD
        for action in ("void", "void/{id}/undo", "verify", "rebuild", "webhooks/{id}/resend")
    },
    f"GET {BOARD_PATH}/held": ADMINS_OF_BOARD,
    f"GET {BOARD_PATH}/webhooks": ADMINS_OF_BOARD,
    f"GET {PLAYER_PATH}/ban": ROOT,
    f"PUT {PLAYER_PATH}/ban": ROOT,
    f"DELETE {PLAYER_PATH}/ban": ROOT,
    f"GET {PLAYER_PATH}/export": ROOT,
    f"DELETE {PLAYER_PATH}": ROOT,
    "GET /v1/bans": ROOT,
    "GET /v1/audit": ROOT,
    "POST /v1/backup": ROOT,
}
"""The callers that each route authorizes, for the player A and the board b, which has `client_writes`."""


@pytest.fixture
async def guest_api(make_settings):
    async with Server({**make_settings("sqlite+memory"), "guests": True}) as api:
        yield api


async def create_credentials(api):
    """Returns the `token` and `secret` of each caller. Only a session has a non-empty secret."""
    keys = {role: await api.create_key(role) for role in ("reader", "server", "admin")}
    keys |= {
        "admin of b": await api.create_key("admin", boards=["b"]),
        "admin of other boards": await api.create_key("admin", boards=["b-*"]),
    }
    return {
        **{
            name: {"token": key["key"], "secret": ""}
            for name, key in {**keys, "anonymous": {"key": None}, "invalid key": {"key": "tr_x"}}.items()
        },
        "player": await api.create_session("A"),
        "other player": await api.create_session("B"),
        "guest": await api.with_key(None).call("POST", "/v1/guests"),
    }


async def test_every_route_is_in_the_access_table(embedded):
    paths = (await embedded.call("GET", "/openapi.json"))["paths"]
    assert {f"{method.upper()} {path}" for path in paths for method in paths[path]} == set(ALLOWED_CALLERS)


@pytest.mark.parametrize("public", [False, True])
async def test_every_route_authorizes_only_its_allowed_callers(guest_api, public):
    api = guest_api
    for method_and_path, allowed_callers in ALLOWED_CALLERS.items():
        method, template = method_and_path.split()
        path = re.sub(r"{(\w+)}", lambda match: {"board": "b", "player": "A"}.get(match[1], "x"), template)
        body = b'{"player": "A", "score": 1, "id": "x"}' if template == f"{BOARD_PATH}/scores" else b"{}"
        if public and allowed_callers == READERS_OF_BOARD:
            allowed_callers = ALL_CALLERS - {"invalid key"}
        api.clock.advance(60)
        for caller, session in (await create_credentials(api)).items():
            await api.put_board(client_writes=True, public=public)
            headers = {"toprank-signature": sign_body(session, "b", body)}
            status = (await api.with_key(session["token"]).send(method, path, body, headers)).status_code
            if caller in allowed_callers:
                assert status not in (401, 403, 405, 500), (method_and_path, caller, status)
            else:
                assert status == (401 if caller in ("anonymous", "invalid key") else 403), (
                    method_and_path,
                    caller,
                    status,
                )


async def test_a_scoped_key_cannot_read_write_or_grant_other_boards(api):
    for board in ("level-1", "other"):
        await api.put_board(board)
        await api.submit("A", 1, board)
    unscoped_key = await api.create_key("reader")
    scoped_api = api.with_key((await api.create_key("admin", boards=["level-*"]))["key"])
    assert [board["name"] for board in (await scoped_api.call("GET", "/v1/boards"))["boards"]] == ["level-1"]
    assert "other" not in re.findall(r'board="(.*?)"', (await scoped_api.send("GET", "/metrics")).text)
    receipt = await scoped_api.submit_batch(
        {"board": board, "player": "A", "score": 2} for board in ("level-1", "other")
    )
    assert [(item["index"], item["code"]) for item in receipt["rejected"]] == [(1, "forbidden")]
    for boards in (["other"], ["level*"], ["level-1", "l"]):
        await scoped_api.call("POST", "/v1/keys", {"role": "reader", "boards": boards}, expect="forbidden")
    assert (await scoped_api.create_key("admin"))["boards"] == ["level-*"]
    assert unscoped_key["id"] not in [key["id"] for key in (await scoped_api.call("GET", "/v1/keys"))["keys"]]
    await scoped_api.call("DELETE", f"/v1/keys/{unscoped_key['id']}", expect="not_found")
    player = api.with_key((await scoped_api.create_session("A"))["token"])
    await player.read("top", "other", expect="forbidden")
    assert [
        standing["board"] for standing in (await player.call("GET", "/v1/players/A/standings"))["standings"]
    ] == ["level-1"]


async def test_a_revoked_key_and_its_tokens_are_rejected_on_every_server(pair):
    first_server, second_server = pair
    await first_server.put_board()
    key = await first_server.create_key("server")
    token = (await first_server.with_key(key["key"]).create_session("A"))["token"]

    async def all_have_status(status):
        return {
            (await second_server.with_key(credential).send("GET", "/v1/boards/b/top")).status_code
            for credential in (key["key"], token)
        } == {status}

    await wait_until(lambda: all_have_status(200))
    await first_server.call("DELETE", f"/v1/keys/{key['id']}")
    await first_server.with_key(token).read("top", expect="unauthorized")
    await wait_until(lambda: all_have_status(401))


async def post_with_delayed_body(api, path, body, before_last_byte, headers=()):
    """Returns the status of a POST that awaits `before_last_byte` before it sends the last byte of `body`."""

    async def generate_chunks():
        yield body[:-1]
        await before_last_byte()
        yield body[-1:]

    headers = {"authorization": f"Bearer {api.key}", **dict(headers)}
    return (await api.http.post(path, content=generate_chunks(), headers=headers)).status_code


async def test_a_key_revoked_during_its_request_cannot_create_a_key(api):
    key = await api.create_key("admin")
    status = await post_with_delayed_body(
        api.with_key(key["key"]),
        "/v1/keys",
        b'{"role": "admin"}',
        lambda: api.call("DELETE", f"/v1/keys/{key['id']}"),
    )
    assert (status, await api.call("GET", "/v1/keys")) == (401, {"keys": []})


async def test_a_credential_that_becomes_invalid_during_the_upload_is_rejected(embedded):
    api, body = embedded, b'{"player": "A", "score": 1, "id": "x"}'
    await api.put_board(client_writes=True)
    for path, request_body in (("/v1/boards/b/scores", body), ("/v1/players/A/sessions", b"{}")):
        key = await api.create_key("server")
        revoke = partial(api.call, "DELETE", f"/v1/keys/{key['id']}")
        assert await post_with_delayed_body(api.with_key(key["key"]), path, request_body, revoke) == 401
    session = await api.create_session("A", ttl_seconds=10)
    player = api.with_key(session["token"])
    signature_headers = {"toprank-signature": sign_body(session, "b", body)}
    assert (
        await post_with_delayed_body(
            player, "/v1/boards/b/scores", body, partial(api.advance_time, 10), signature_headers
        )
        == 401
    )


async def test_a_concurrent_key_cache_reload_does_not_restore_a_revoked_key(embedded, monkeypatch):
    key, driver = await embedded.create_key("reader"), embedded.engine.store.driver
    original_run, has_read, can_continue = driver.run, asyncio.Event(), asyncio.Event()

    async def delay_first_key_read(calls):
        await original_run(calls)
        if calls[0].query in QUERIES["list_keys"] and not has_read.is_set():
            has_read.set()
            await can_continue.wait()

    monkeypatch.setattr(driver, "run", delay_first_key_read)
    # The same reload follows a gap in any board's feed.
    reload_task = asyncio.create_task(embedded.engine.key_cache.reset())
    await has_read.wait()
    revoke_task = asyncio.create_task(embedded.call("DELETE", f"/v1/keys/{key['id']}"))
    await asyncio.wait([revoke_task], timeout=0.3)
    can_continue.set()
    await asyncio.gather(reload_task, revoke_task)
    await embedded.with_key(key["key"]).call("GET", "/v1/boards", expect="unauthorized")


async def test_a_token_expires_and_cannot_be_altered(embedded):
    await embedded.put_board()
    token = (await embedded.create_session("A", ttl_seconds=10))["token"]
    for index in range(len(token)):
        altered_token = token[:index] + ("A" if token[index] != "A" else "B") + token[index + 1 :]
        await embedded.with_key(altered_token).read("top", expect=[401])
    await embedded.with_key(token).read("top")
    await embedded.advance_time(10)
    await embedded.with_key(token).read("top", expect="token_expired")


async def test_a_player_submits_only_their_own_signed_scores(api):
    await api.put_board(client_writes=True, operator="sum", windows=["all", "daily"])
    await api.put_board("closed")
    await api.put_board("other", client_writes=True)
    session = await api.create_session("A")
    player, body = api.with_key(session["token"]), b'{"player": "A", "score": 1, "id": "x"}'
    for invalid_signature in ("", sign_body(session, "other", body), sign_body(session, "b", body + b" ")):
        problem = await player.call(
            "POST",
            "/v1/boards/b/scores",
            body,
            headers={"toprank-signature": invalid_signature},
            expect="bad_signature",
        )
        assert ("does not match" if invalid_signature else "is missing") in problem["detail"]
    for fields in ({"player": "B"}, {"at": "2026-03-04T00:00:00Z"}, {"version": 2}, {"windows": ["all"]}):
        await api.submit_signed(session, 1, id="x", expect="forbidden", **fields)
    await api.submit_signed(session, 1, "closed", id="x", expect="forbidden")
    await api.submit_signed(session, 1, expect="invalid")
    for index in range(limits.MAX_TOKEN_SUBMISSIONS_PER_MINUTE):
        await api.submit_signed(session, 1, id=index)
    assert (await api.submit_signed(session, 1, id=0))["status"] == "duplicate"
    await api.submit_signed(session, 1, id="more", expect="rate_limited")
    assert await api.get_top_rows() == [(1, "A", limits.MAX_TOKEN_SUBMISSIONS_PER_MINUTE)]


async def test_client_writes_is_enforced_on_a_server_with_a_stale_catalog(pair):
    first_server, second_server = pair
    session = await first_server.create_session("A")
    await first_server.put_board("open", client_writes=True)
    await second_server.engine.follower.poll()
    await second_server.engine.tasks.stop()  # Stops its background polling of the feed.
    await first_server.put_board("new")
    await second_server.submit_signed(session, 9, "new", id="x", expect="forbidden")
    await first_server.put_board("open")
    await second_server.submit_signed(session, 9, "open", id="x", expect="forbidden")
    assert await first_server.get_top_rows("new") == await first_server.get_top_rows("open") == []


async def test_only_a_player_and_servers_see_friends_and_only_keys_see_thresholds(embedded):
    api = embedded
    await api.put_board(public=True, review_beyond=5)
    await api.call("PUT", "/v1/players/A/friends", {"friends": ["B"]})
    keys = [
        None,
        (await api.create_session("B"))["token"],
        (await api.create_key("server", boards=["x"]))["key"],
    ]
    for key in keys:
        assert "review_beyond" not in await api.with_key(key).call("GET", "/v1/boards/b")
    for key in [*keys, (await api.create_key("reader"))["key"]]:
        assert (await api.with_key(key).read("players/A/screen"))["friends"] is None
    assert (await api.with_key((await api.create_session("A"))["token"]).read("players/A/screen"))["friends"]


async def test_guests_are_disabled_by_default(embedded):
    assert (
        "--guests" in (await embedded.with_key(None).call("POST", "/v1/guests", expect="forbidden"))["detail"]
    )


async def test_a_guest_can_resume_and_submit_until_erased(guest_api):
    api, anonymous = guest_api, guest_api.with_key(None)
    await api.put_board(client_writes=True)
    await api.put_board("private")
    guest = await anonymous.call("POST", "/v1/guests", {"name": "Ana"})
    await api.with_key(guest["token"]).read("top", "private", expect="forbidden")
    await api.with_key(guest["refresh_token"]).read("top", expect="unauthorized")
    await anonymous.call("POST", "/v1/guests", {"refresh_token": guest["token"]}, expect="unauthorized")
    await api.advance_time(10_000)
    resume_body = {"refresh_token": guest["refresh_token"]}
    session = await anonymous.call("POST", "/v1/guests", resume_body)
    await api.submit_signed(session, 5, id="x")
    assert [(entry["player"], entry["name"]) for entry in (await api.read("top"))["entries"]] == [
        (guest["player"], "Ana")
    ]

    await api.call("DELETE", f"/v1/players/{guest['player']}")
    await anonymous.call("POST", "/v1/guests", resume_body, expect="unauthorized")
    await api.submit_signed(session, 5, id="y", expect="erased")
    await api.with_key(session["token"]).call(
        "PUT", f"/v1/players/{guest['player']}", {"name": "x"}, expect=[401]
    )


async def test_new_guests_are_rate_limited_by_address(guest_api):
    for _ in range(limits.MAX_GUESTS_PER_MINUTE):
        await guest_api.call("POST", "/v1/guests")
    await guest_api.call(
        "POST", "/v1/guests", headers={"x-forwarded-for": "192.0.2.1"}, expect="rate_limited"
    )


async def test_no_key_token_or_secret_is_in_a_log_an_error_or_a_metric():
    with Toprank(args=["--access-log", "--guests"], env={"TOPRANK_ADMIN_KEY": ADMIN_KEY}) as server:
        async with httpx.AsyncClient(base_url=server.url) as http:
            api = Api(http)
            webhook = {"url": f"{server.url}/hook-path-secret", "secret": "webhook-secret"}
            await api.put_board(webhook=webhook, client_writes=True)
            key, session = (await api.create_key("server"))["key"], await api.create_session("A")
            guest = await api.call("POST", "/v1/guests")
            secrets = [
                ADMIN_KEY,
                key,
                session["token"],
                session["secret"],
                guest["refresh_token"],
                webhook["secret"],
            ]
            responses = [
                await api.send(
                    "PUT", "/v1/boards/b", {"webhook": {**webhook, "secret": f"whsec_{webhook['secret']}!"}}
                )
            ]
            for secret in secrets:
                responses += [
                    await api.with_key(f"{secret}x").send("GET", "/v1/boards"),
                    await api.with_key(None).send("GET", "/v1/boards", headers={"authorization": secret}),
                    await api.with_key(None).send("GET", "/v1/boards/b/top", key=secret),
                    await api.send("GET", "/v1/boards/b/top", token=secret),
                    await api.send("DELETE", f"/v1/keys/{secret}"),
                    await api.send("POST", "/v1/guests", {"refresh_token": f"{secret}x"}),
                    await api.with_key(secret).send(
                        "POST", "/v1/boards/b/scores", {"player": "A", "score": 1}
                    ),
                ]
            responses += [
                await api.send("GET", path)
                for path in ("/metrics", "/v1/audit", "/v1/keys", "/v1/boards", "/v1/status")
            ]
        server.stop()
        output = server.read_output() + "".join(response.text for response in responses)
        assert '"route":"POST /v1/guests"' in output
        assert [secret for secret in secrets if secret in output] == []
