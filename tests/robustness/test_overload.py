"""An overloaded server rejects the excess, keeps acknowledged writes, and uses bounded memory."""

import asyncio
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from tests.robustness.limited_server import MIB, LimitedServer
from toprank.rules import limits
from toprank.rules.decoding import encode_json

PLAYER_COUNT = 5000
BATCH_COUNT = 100
BATCH_BODY = encode_json({"scores": [{"board": "b", "player": n, "score": 1} for n in range(PLAYER_COUNT)]})


@pytest.fixture
def server():
    with LimitedServer() as server:
        server.call("PUT", "/v1/boards/b", {"operator": "sum"})
        yield server


def build_request_head(server, request_line, content_length):
    headers = (
        f"host: x\r\nconnection: close\r\nauthorization: Bearer {server.key}\r\n"
        f"content-length: {content_length}"
    )
    return f"{request_line} HTTP/1.1\r\n{headers}\r\n\r\n".encode()


async def fetch_status(server, request_line, body=b"", delay_seconds=0):
    """Opens a new connection, so that no request waits for the response to another."""
    await asyncio.sleep(delay_seconds)
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    writer.write(build_request_head(server, request_line, len(body)) + body)
    response = await reader.read()
    writer.close()
    status = int(response.split()[1])
    assert status == 200 or (status == 503 and b"retry-after" in response and b'"overloaded"' in response), (
        response
    )
    return status


async def test_fivefold_write_overload_is_shed_without_losing_acknowledged_scores(server):
    async def measure_batch_seconds():
        started_at = time.monotonic()
        await asyncio.gather(*(fetch_status(server, "POST /v1/scores", BATCH_BODY) for _ in range(4)))
        return (time.monotonic() - started_at) / 4

    interval_seconds = min([await measure_batch_seconds() for _ in range(2)]) / 5
    meter = server.start_meter()
    write_statuses, read_statuses = await asyncio.gather(
        asyncio.gather(
            *(
                fetch_status(server, "POST /v1/scores", BATCH_BODY, n * interval_seconds)
                for n in range(BATCH_COUNT)
            )
        ),
        asyncio.gather(
            *(
                fetch_status(server, "GET /v1/boards/b/top", b"", n * interval_seconds)
                for n in range(BATCH_COUNT)
            )
        ),
    )
    assert set(write_statuses) == {200, 503} and set(read_statuses) == {200}
    assert meter.peak_bytes < 256 * MIB

    assert await fetch_status(server, "POST /v1/scores", BATCH_BODY) == 200
    server.kill()
    server.start()
    acknowledged_count = 8 + write_statuses.count(200) + 1
    assert (
        server.call("GET", f"/v1/boards/b/range?min={acknowledged_count}&max={acknowledged_count}")["matches"]
        == PLAYER_COUNT
    )


def test_incomplete_large_bodies_use_bounded_memory(server):
    meter = server.start_meter()
    with ExitStack() as stack:
        for _ in range(120):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 5))
            with suppress(ConnectionError):
                connection.sendall(build_request_head(server, "POST /v1/scores", limits.MAX_BODY_BYTES))
                connection.sendall(b" " * (limits.MAX_BODY_BYTES - 1))
        assert server.call("GET", "/healthz")
        assert meter.peak_bytes < 300 * MIB
    assert server.call("POST", "/v1/boards/b/scores", {"player": "ana", "score": 1})["status"] == "accepted"
