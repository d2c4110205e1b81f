import asyncio
from contextlib import aclosing, closing

import pytest

from tests.harness import Server
from tests.polling import wait_until
from toprank.client import AsyncClient, Client
from toprank.rules import limits


async def read_page_async(url, key):
    async with AsyncClient(url, key, retries=0) as client, aclosing(client.watch_top("b")) as pages:
        return await anext(pages)


async def read_page_sync(url, key):
    with Client(url, key, retries=0) as client, closing(client.watch_top("b")) as pages:
        return await asyncio.to_thread(next, pages)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("read_page", [read_page_sync, read_page_async])
async def test_watch_retries_while_server_is_at_live_row_limit(make_settings, monkeypatch, read_page):
    async with Server(make_settings("sqlite+memory"), listening=True) as server:
        await server.put_board()

        async def get_rejection_count():
            lines = (await server.send("GET", "/metrics")).text.splitlines()
            return next(float(line.split()[-1]) for line in lines if 'code="overloaded"' in line)

        async def has_retried_or_ended():
            return read_task.done() or await get_rejection_count() >= 2

        with monkeypatch.context() as patch:
            patch.setattr(limits, "MAX_LIVE_ROWS", 0)
            url = server.live_url.replace("ws", "http", 1).removesuffix("/v1/live")
            read_task = asyncio.create_task(read_page(url, server.key))
            await wait_until(has_retried_or_ended)
        assert (await read_task).board == "b"
        assert await get_rejection_count() >= 2
