import asyncio
import logging
import random
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager, closing
from decimal import Decimal

import pytest

from stack import Toprank
from stack.ports import HOST, find_free_port
from toprank.client import AsyncClient, Client, Score, ToprankError


@pytest.fixture(params=["sync", "async"])
def open_watch(request):
    """Opens a watch on the sync or async client, and yields a function that awaits the next page."""

    @asynccontextmanager
    async def watch(url, key, view, *arguments, retries=4, **options):
        if request.param == "async":
            async with (
                AsyncClient(url, key, retries=retries) as client,
                aclosing(getattr(client, f"watch_{view}")(*arguments, **options)) as pages,
            ):
                yield lambda: asyncio.wait_for(anext(pages), 60)
        else:
            with (
                Client(url, key, retries=retries) as client,
                closing(getattr(client, f"watch_{view}")(*arguments, **options)) as pages,
            ):

                async def next_page():
                    return next(pages)

                yield next_page

    return watch


def list_scores(page):
    return [(entry.player, entry.score) for entry in page.entries]


@pytest.mark.timeout(60)
@pytest.mark.parametrize(
    ("view", "read_method", "arguments", "options"),
    [
        ("top", "top", [4], {}),
        ("top", "top", [4], {"segment": "region:DE"}),
        ("around", "around", ["é/0", 2], {}),
        ("friends", "among_friends", ["é/0"], {}),
    ],
)
async def test_watch_converges_to_http_page(
    open_watch, server, client, board, view, read_method, arguments, options
):
    rng, players = random.Random(5), [f"é/{n}" for n in range(12)]
    client.put_board(board, operator="latest", ties="shared", segments=["region"])
    client.set_friends(players[0], players[1:6])
    client.submit(board, players[0], 1)
    async with open_watch(server.url, server.key, view, board, *arguments, **options) as next_page:
        page = await next_page()
        for _ in range(8):
            client.submit_batch(
                Score(board, player, rng.randrange(4), segments={"region": rng.choice(["DE", "FR"])})
                for player in rng.sample(players, 5)
            )
            expected = getattr(client, read_method)(board, *arguments, **options)
            while page.entries != expected.entries:
                page.entries.clear()  # Mutating a page must not affect the next page.
                page = await next_page()


@pytest.mark.parametrize(("decimals", "score"), [(0, 2**63 - 2), (3, Decimal("9007199254740.993"))])
async def test_snapshots_and_updates_preserve_score_precision(
    open_watch, server, client, board, decimals, score
):
    client.put_board(board, decimals=decimals, public=True)
    client.submit(board, "a", score)
    async with open_watch(server.url, None, "top", board) as next_page:
        assert list_scores(await next_page()) == [("a", score)]
        client.submit(board, "b", score + 1)
        page = await next_page()
        assert (list_scores(page), page.total) == ([("b", score + 1), ("a", score)], 2)


async def test_slow_consumer_skips_outdated_pages(open_watch, server, client, board):
    async with (
        open_watch(server.url, server.key, "top", board) as next_slow_page,
        open_watch(server.url, server.key, "top", board) as next_fast_page,
    ):
        await next_slow_page(), await next_fast_page()
        for _ in range(5):
            client.submit(board, "a", 1)
            await next_fast_page()
        assert list_scores(await next_slow_page())[0][1] > 1


async def test_watch_reconnects_after_restart_and_crash(open_watch):
    with Toprank() as server, Client(server.url, server.key) as client:
        client.put_board("b", operator="sum")
        client.submit("b", "a", 1)
        async with open_watch(server.url, server.key, "top", "b", retries=0) as next_page:
            page = await next_page()
            for total, stop_server in enumerate((server.stop, server.kill), 2):
                await asyncio.to_thread(stop_server)
                stale_page = await next_page()
                assert stale_page.stale and stale_page.entries == page.entries
                start_future = asyncio.get_running_loop().run_in_executor(None, server.start)
                assert not (await next_page()).stale
                await start_future
                client.submit("b", "a", 1)
                assert list_scores(page := await next_page()) == [("a", total)]


async def test_watch_retries_while_server_is_at_max_sockets(open_watch):
    with Toprank(args=["--max-sockets", "1"]) as server, Client(server.url, server.key) as client:
        client.put_board("b")
        with closing(client.watch_top("b")) as first_watch:
            next(first_watch)

            def close_after_two_rejections():
                while True:
                    with client.stream("GET", "/metrics", {}) as response:
                        lines = [line for line in response.iter_lines() if '"overloaded"' in line]
                    if lines and float(lines[0].split()[-1]) >= 2:
                        return first_watch.close()
                    time.sleep(0.05)

            close_future = asyncio.get_running_loop().run_in_executor(None, close_after_two_rejections)
            async with open_watch(server.url, server.key, "top", "b", retries=0) as next_page:
                assert (await next_page()).board == "b"
            await close_future


async def test_watch_raises_non_retryable_errors(open_watch, server, board):
    for url, key, name, options, expected in [
        (server.url, "hunter2", board, {}, (401, "unauthorized")),
        (server.url, None, board, {}, (401, "unauthorized")),
        (server.url, server.key, "absent", {}, (404, "board_not_found")),
        (server.url, server.key, board, {"limit": 0}, (422, "invalid")),
        (f"{server.url}/elsewhere", server.key, board, {}, (403, "bad_reply")),
        (f"http://{HOST}:{find_free_port()}", "hunter2", board, {}, (None, "unreachable")),
    ]:
        async with open_watch(url, key, "top", name, retries=1, **options) as next_page:
            with pytest.raises(ToprankError) as raised:
                await next_page()
        assert (raised.value.status, raised.value.code) == expected
        assert "hunter2" not in str(raised.value)


async def test_revoked_key_ends_watch_and_is_not_logged(open_watch, server, client, board, caplog):
    caplog.set_level(logging.DEBUG)
    new_key = client.create_key("reader", "watcher")
    async with open_watch(server.url, new_key.key, "top", board) as next_page:
        await next_page()
        client.delete_key(new_key.id)
        with pytest.raises(ToprankError, match="unauthorized"):
            await next_page()
    assert new_key.key[3:15] not in caplog.text


def test_process_exits_cleanly_with_open_watch(server, client, board):
    client.patch_board(board, public=True)
    code = (
        "import sys, toprank.client as t; pages = t.Client(sys.argv[1]).watch_top(sys.argv[2]); next(pages)"
    )
    result = subprocess.run([sys.executable, "-c", code, server.url, board], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")
