"""Streams, statistics and limits of a server with several workers."""

import asyncio
import gzip
import json
from contextlib import AsyncExitStack

import httpx
import pytest
from msgspec.structs import replace

from tests.harness import ADMIN_KEY, Server
from tests.polling import wait_until
from tests.server.live_client import connect_client
from tests.server.raw_client import open_streams
from toprank.engine.export.exporter import Exporter
from toprank.engine.maintenance import backups
from toprank.engine.maintenance.board_maintenance import BoardMaintenance, Progress
from toprank.problem import StartupError
from toprank.rules import limits
from toprank.store.driver import StoreUnavailableError
from toprank.workers.worker import Worker

TOP_ROUTE = "GET /v1/boards/{board}/top"
STREAM_SOURCES = {
    "GET /v1/boards/b/export": (Exporter, "_generate_chunks", b"x" * 1000),
    "POST /v1/backup": (backups, "stream_backup", b"x" * 1000),
    "POST /v1/boards/b/verify": (BoardMaintenance, "_verify_board", Progress(0, 1, 0, 0)),
}


@pytest.fixture
async def api(make_settings):
    async with Server({**make_settings("sqlite+memory+workers"), "guests": True, "max_sockets": 3}) as server:
        await server.put_board()
        yield server


async def test_consecutive_requests_go_to_different_workers(api):
    async def count_requests_by_worker():
        await api.send("GET", "/v1/status")  # Makes the primary fetch each worker's statistics.
        workers = api.cluster.pool.workers
        return [sum(worker.stats.seconds_by_route.get(TOP_ROUTE, [[]])[0]) for worker in workers]

    for request_count in (1, 2):
        await api.read("top")
        await api.read("top")
        assert await count_requests_by_worker() == [request_count, request_count]


async def test_metrics_and_status_cover_every_worker(api):
    async with connect_client(api) as first_client, connect_client(api) as second_client:
        for client, worker in zip((first_client, second_client), api.workers, strict=True):
            await client.subscribe()
            await worker.submit("A", 1)
            await worker.read("top")
            await worker.read("players/nobody", expect="not_ranked")
            await worker.submit("A", "invalid", expect="invalid")
        for index, worker in enumerate(api.workers):
            status = await worker.call("GET", "/v1/status")
            assert (status["sockets"], status["subscriptions"], status["submissions"]) == (2, 2, 2)
            assert status["requests"] == 9 + 2 * index
            lines = (await worker.send("GET", "/metrics")).text.splitlines()
            assert {
                "toprank_sockets 2.0",
                f'toprank_request_seconds_count{{route="{TOP_ROUTE}"}} 2.0',
                'toprank_refusals_total{code="not_ranked"} 2.0',
                'toprank_refusals_total{code="invalid"} 2.0',
            } <= set(lines)


async def test_max_sockets_limits_the_sum_over_all_workers(api):
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connect_client(api)) for _ in range(3)]
        for _ in api.workers:
            async with connect_client(api, None) as refused_client:
                assert await refused_client.wait_for_close_code() == 1013
        await clients[0].connection.close()

        async def has_two_sockets():
            return await api.get_metric("toprank_sockets") == 2

        await wait_until(has_two_sockets)
        async with connect_client(api) as client:  # On the other worker than the closed socket.
            await client.subscribe()


async def test_the_guest_rate_limit_covers_every_worker(api):
    for _ in range(limits.MAX_GUESTS_PER_MINUTE):
        session = await api.with_key(None).call("POST", "/v1/guests")
    for worker in api.workers:
        assert (await worker.with_key(None).send("POST", "/v1/guests")).headers["retry-after"]
        await worker.with_key(session["token"]).call("GET", f"/v1/players/{session['player']}")


async def test_a_worker_refuses_to_start_with_other_code_than_the_primarys(make_settings, monkeypatch):
    start_worker = Worker._start
    monkeypatch.setattr(
        Worker, "_start", lambda worker, start: start_worker(worker, replace(start, code_version=b"old"))
    )
    with pytest.raises(StartupError, match="upgraded or modified after the server started"):
        async with Server(make_settings("sqlite+memory+workers")):
            pass


async def test_long_streams_are_complete(api):
    scores = [{"player": f"p{n}", "score": -n, "metadata": {"pad": "x" * 1000}} for n in range(1000)]
    await api.submit_batch(scores)
    export = await api.send("GET", "/v1/boards/b/export", format="jsonl")
    entries = list(map(json.loads, export.content.splitlines()))
    assert entries == (await api.read("top", limit=1000))["entries"] and len(entries) == 1000
    assert b"p999" in gzip.decompress((await api.send("POST", "/v1/backup")).content)
    assert (await api.verify()).items() >= {"done": True, "faults": 0}.items()
    assert (await api.send("HEAD", "/v1/boards/b/export")).status_code == 200
    await wait_until(lambda: api.engine.exporter.spooler.active_count == 0)


@pytest.mark.parametrize("method_and_path", STREAM_SOURCES)
async def test_a_disconnect_ends_the_stream_in_the_primary(api, monkeypatch, method_and_path):
    owner, source_name, chunk = STREAM_SOURCES[method_and_path]
    is_closed = asyncio.Event()

    async def generate_slowly(*_):
        try:
            for _ in range(6000):
                yield chunk
                await asyncio.sleep(0.01)
        finally:
            is_closed.set()

    monkeypatch.setattr(owner, source_name, generate_slowly)
    async with open_streams(api.port) as (reader, writer):
        writer.write(
            f"{method_and_path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {ADMIN_KEY}\r\n\r\n".encode()
        )
        assert (await reader.readexactly(2000)).startswith(b"HTTP/1.1 200")
        assert not is_closed.is_set()
    await asyncio.wait_for(is_closed.wait(), 20)
    spoolers = api.engine.exporter.spooler, api.engine.backups.spooler
    await wait_until(lambda: not any(spooler.active_count for spooler in spoolers))


async def test_a_failure_in_the_primary_truncates_the_stream(api, monkeypatch):
    async def fail_after_first_chunk(*_):
        yield b"rank,player\n"
        await asyncio.sleep(0.01)
        raise StoreUnavailableError("injected failure")

    monkeypatch.setattr(Exporter, "_generate_chunks", fail_after_first_chunk)
    with pytest.raises(httpx.RemoteProtocolError, match="incomplete chunked read"):
        await api.send("GET", "/v1/boards/b/export")
    assert api.engine.exporter.spooler.active_count == 0
