"""The limits, timeouts and upgrade handling of `HttpProtocol`."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from websockets.asyncio.client import connect
from websockets.frames import Frame, Opcode

from tests.harness import ADMIN_KEY, Server
from tests.polling import wait_until
from tests.server import raw_client
from tests.server.raw_client import HEALTH_REQUEST, UPGRADE_REQUEST, exchange, parse_responses
from toprank.rules import limits
from toprank.server.protocol import HttpProtocol
from toprank.server.proxies import TrustedProxies
from toprank.store.driver import StoreUnavailableError
from toprank.store.session import StoreSession

HEALTH_HEAD = b"GET /healthz HTTP/1.1\r\nhost: here\r\n"


@pytest.fixture
def connection(server):
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), timeout=30) as connection:
        yield connection


def read_until_eof(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("prefix", [b"GET /", HEALTH_HEAD + b"filler: "], ids=["path", "header"])
def test_an_oversized_request_head_is_rejected(connection, prefix):
    connection.sendall(prefix.ljust(65_537, b"a"))
    response = read_until_eof(connection)
    assert response.startswith(b"HTTP/1.1 400")
    assert b"may be at most 65536 bytes" in response
    assert b"cache-control: no-store" in response


def test_the_head_limit_is_per_request_and_responses_stay_in_order(connection):
    filler = b"filler: " + b"a" * 60_000 + b"\r\n"
    for index in range(3):
        connection.sendall(HEALTH_HEAD + filler + b"x-request-id: r%d\r\n\r\n" % index)
    connection.sendall(HEALTH_HEAD + b"x-request-id: r3\r\nconnection: close\r\n\r\n")
    responses = read_until_eof(connection).split(b"HTTP/1.1 200 OK")[1:]
    assert [b"x-request-id: r%d" % index in response for index, response in enumerate(responses)] == [
        True
    ] * 4


@pytest.mark.parametrize(
    "request_bytes",
    [b"", HEALTH_HEAD, b"POST /v1/guests HTTP/1.1\r\nhost: here\r\ncontent-length: 9\r\n\r\n{"],
    ids=["no data", "partial head", "partial body"],
)
async def test_an_idle_connection_is_closed(make_settings, request_bytes):
    async with (
        Server(make_settings("sqlite+memory"), listening=True, idle_timeout_seconds=0.1) as server,
        connect(server.live_url) as websocket,
    ):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(request_bytes)
        assert await reader.read() == b""
        writer.close()
        await (await websocket.ping())  # The HTTP idle timeout does not close the older WebSocket.


@asynccontextmanager
async def open_streams(make_settings, **options):
    async with (
        Server(make_settings("sqlite+memory"), listening=True, **options) as server,
        raw_client.open_streams(server.port) as streams,
    ):
        yield streams


async def test_idle_timeout_applies_after_a_body_that_follows_its_401(make_settings):
    async with open_streams(make_settings, idle_timeout_seconds=0.5) as (reader, writer):
        writer.write(b"PUT /v1/boards/b HTTP/1.1\r\nhost: here\r\ncontent-length: 2\r\n\r\n")
        assert (await reader.readuntil(b"}")).startswith(b"HTTP/1.1 401")
        writer.write(b"{}")
        assert await reader.read() == b""


@pytest.mark.parametrize("head", [b"HTTP/1.0", b"HTTP/1.1\r\nhost: here\r\nconnection: close"])
def test_an_early_refusal_reaches_a_client_that_sends_its_whole_body_before_it_reads(connection, head):
    connection.sendall(b"PUT /v1/boards/b %b\r\ncontent-length: 20000000\r\n\r\n" % head + bytes(20_000_000))
    assert read_until_eof(connection).startswith(b"HTTP/1.1 401")


async def test_idle_timeout_applies_in_the_body_of_a_pipelined_request(make_settings):
    async with open_streams(make_settings, idle_timeout_seconds=0.1) as (reader, writer):
        writer.write(
            HEALTH_HEAD + b"\r\nPOST /v1/guests HTTP/1.1\r\nhost: here\r\ncontent-length: 9\r\n\r\n{"
        )
        assert (await reader.read()).count(b"HTTP/1.1 ") == 1


def test_a_half_closed_connection_gets_its_response(server):
    host, port = server.address.split(":")
    for _ in range(20):
        with socket.create_connection((host, int(port)), timeout=30) as connection:
            connection.sendall(HEALTH_HEAD + b"\r\n")
            connection.shutdown(socket.SHUT_WR)
            assert read_until_eof(connection).startswith(b"HTTP/1.1 200")


async def test_the_queue_of_pipelined_requests_is_bounded(make_settings, monkeypatch):
    queue_depths, original_callback = [], HttpProtocol.on_headers_complete
    monkeypatch.setattr(
        HttpProtocol,
        "on_headers_complete",
        lambda self: (queue_depths.append(len(self._queue)), original_callback(self)),
    )
    request = HEALTH_HEAD + b"filler: " + b"a" * 1000 + b"\r\n"
    async with open_streams(make_settings) as (reader, writer):
        writer.write((request + b"\r\n") * 3000 + request + b"connection: close\r\n\r\n")
        assert (await reader.read()).count(b"HTTP/1.1 200") == 3001
    assert max(queue_depths) < 20  # One socket read contains about 250 requests.


@pytest.mark.parametrize(
    "framed_body",
    [b'content-length: 8\r\n\r\n{"a": 1}', b'transfer-encoding: chunked\r\n\r\n8\r\n{"a": 1}\r\n0\r\n\r\n'],
    ids=["content-length", "chunked"],
)
@pytest.mark.parametrize("chunk_size", [7, 1000])
async def test_an_h2c_upgrade_is_ignored_and_the_body_is_read(make_settings, framed_body, chunk_size):
    upgrade_headers = b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AAMAAABk\r\n"
    request_bytes = (b"POST /v1/guests HTTP/1.1\r\nhost: here\r\n" + upgrade_headers + framed_body) * 2
    request_bytes += HEALTH_HEAD + b"connection: close\r\n\r\n"
    async with open_streams(make_settings) as (reader, writer):
        for offset in range(0, len(request_bytes), chunk_size):
            writer.write(request_bytes[offset : offset + chunk_size])
            await asyncio.sleep(0.001)
        responses = await reader.read()
    assert (responses.count(b"`a`"), responses.count(b"HTTP/1.1 200")) == (2, 1), responses


@pytest.fixture
async def api(make_settings):
    settings, proxies = {**make_settings("sqlite+memory"), "guests": True}, TrustedProxies("127.0.0.1")
    async with Server(settings, listening=True, trusted_proxies=proxies) as server:
        yield server


@pytest.mark.parametrize(
    ("request_bytes", "expected_status"),
    [
        (b"GET /healthz HTTP/1.0\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.0\r\nconnection: keep-alive\r\n\r\n", 200),
        (b"GET /healthz HTTP/1.1\r\n\r\n", 400),
        (HEALTH_HEAD + b"host: other\r\n\r\n", 400),
        (b"CONNECT here:80 HTTP/1.1\r\nhost: here\r\n\r\n", 400),
        (UPGRADE_REQUEST.replace(b"/v1/live", b"/healthz"), 403),
        (UPGRADE_REQUEST.replace(b"13", b"8"), 400),
        (UPGRADE_REQUEST.replace(b"AA==", b""), 400),
    ],
)
async def test_an_http_1_0_or_invalid_request_ends_the_connection(api, request_bytes, expected_status):
    (response,) = parse_responses(await exchange(api.port, request_bytes + HEALTH_REQUEST))
    assert (response.status, response.headers[b"connection"]) == (expected_status, b"close")


async def test_invalid_input_is_refused_after_the_responses_before_it(api):
    responses = parse_responses(await exchange(api.port, HEALTH_REQUEST * 2 + b"?"))
    assert [response.status for response in responses] == [200, 200, 400]


async def test_a_refused_request_gets_no_100_continue(api):
    head = b"POST %b HTTP/1.1\r\nhost: x\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n"
    for path, size, status in [(b"/v1/scores", 2, 401), (b"/v1/guests", limits.MAX_BODY_BYTES + 1, 413)]:
        assert [
            response.status for response in parse_responses(await exchange(api.port, head % (path, size)))
        ] == [status]


async def test_a_forged_x_forwarded_for_header_does_not_replace_the_proxys(api):
    request = (
        b"POST /v1/guests HTTP/1.1\r\nhost: x\r\nx-forwarded-for: 192.0.2.%d\r\n"
        b"x-forwarded-for: 198.51.100.%d\r\nx-forwarded-for: 127.0.0.1\r\n\r\n"
    )
    requests = [request % (index, 1) for index in range(limits.MAX_GUESTS_PER_MINUTE + 1)]
    responses = parse_responses(await exchange(api.port, *requests, request % (0, 2)))
    assert [response.status for response in responses[-3:]] == [200, 429, 200]


async def test_a_failed_stream_is_distinguishable_from_a_complete_one(api, monkeypatch):
    def raise_store_error(self, players):
        raise StoreUnavailableError("injected failure")

    await api.put_board()
    await api.submit("A", 1)
    request = (
        b"GET /v1/boards/b/export HTTP/1.%%d\r\nhost: x\r\nauthorization: Bearer %b\r\n\r\n"
        % ADMIN_KEY.encode()
    )
    (response,) = parse_responses(await exchange(api.port, request % 1))
    assert (await exchange(api.port, request % 0)).endswith(b"\r\n\r\n" + response.body)
    monkeypatch.setattr(StoreSession, "get_profiles", raise_store_error)
    received = await exchange(api.port, request % 1 + HEALTH_REQUEST)
    assert received.startswith(b"HTTP/1.1 200") and received.count(b"HTTP/1.1") == 1
    assert not received.endswith(b"\r\n0\r\n\r\n")
    with pytest.raises(ConnectionResetError):
        await exchange(api.port, request % 0)


async def test_only_a_socket_that_does_not_answer_pings_is_closed_with_1011(api, monkeypatch):
    monkeypatch.setattr("toprank.server.socket_protocol._PING_INTERVAL_SECONDS", 0.3)
    async with (
        connect(api.live_url, proxy=None) as websocket,
        raw_client.open_streams(api.port) as (reader, writer),
    ):
        writer.write(UPGRADE_REQUEST)
        assert (await reader.read()).endswith((1011).to_bytes(2) + b"keepalive ping timeout")
        await asyncio.sleep(0.7)
        await (await websocket.ping())


async def test_an_idle_subscribed_socket_has_no_task(api):
    await api.put_board(public=True)
    async with raw_client.open_streams(api.port) as (reader, writer):
        writer.write(HEALTH_REQUEST)
        await reader.readuntil(b"alive")
        message = Frame(Opcode.TEXT, b'{"type": "subscribe", "id": 1, "board": "b"}')
        writer.write(UPGRADE_REQUEST + message.serialize(mask=True))
        await reader.readuntil(b"snapshot")
        (socket,) = api.app.sockets.connections
        await wait_until(lambda: not socket._push_task and not api.listener._group.tasks.count_running())
