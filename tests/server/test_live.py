import asyncio
import random
import socket
from collections import Counter
from urllib.parse import urlsplit

import pytest
from websockets.asyncio.client import connect

from tests.harness import HOUR, Server, sign_body, to_rows
from tests.polling import wait_until
from tests.server.live_client import connect_client
from toprank.engine.live import publisher
from toprank.engine.live.topics import TopicQuery
from toprank.rules import limits
from toprank.store.driver import StoreUnavailableError


@pytest.fixture(params=["sqlite+memory", "sqlite+memory+workers", "postgres+redis+workers"])
async def api(request, make_settings):
    async with Server({**make_settings(request.param), "max_sockets": 30}, listening=True) as server:
        yield server


@pytest.mark.parametrize("ties", ["earliest", "shared"])
async def test_a_page_shifted_by_other_players_scores_matches_http(api, ties):
    rng, name = random.Random(ties), '100%d {"rank":0,'
    await api.put_board(operator="latest", ties=ties)
    await api.submit_batch(
        {"player": f"near{index}", "score": score, "name": name}
        for index, score in enumerate([49, 50, 50, 51, 51])
    )
    watch = {"view": "around", "player": "near1", "radius": 2}
    async with connect_client(api) as client:
        await client.subscribe(**watch)
        for step in range(1, 16):
            if step % 6 == 0:
                await api.call("PUT", "/v1/players/near0", {"name": f"{step}%s"})
            await api.submit_batch([{"player": f"far{rng.randrange(3)}", "score": rng.choice([0, 100])}])
            page = await api.read("players/near1/around?radius=2")
            await wait_until(lambda page=page: client.pages["s"]["entries"] == page["entries"])
            await client.subscribe(f"late{step}", **watch)
            assert client.pages[f"late{step}"] == page
    rank_updates = [push for push in client.pushes if push["id"] == "s" and len(push.get("entries", ())) == 5]
    assert len(rank_updates) >= 3


@pytest.mark.single_process
async def test_names_are_sent_after_the_store_recovers(api, monkeypatch):
    async def raise_store_error(*_):
        raise StoreUnavailableError("connection refused")

    await api.put_board()
    async with connect_client(api) as client:
        with monkeypatch.context() as patch:
            patch.setattr(api.engine.name_loader, "_load_changed_players", raise_store_error)
            patch.setattr(api.engine.details.profiles, "get", raise_store_error)
            await api.submit_batch([{"player": "ana", "score": 1, "name": "Ana"}])
            await client.subscribe()
            assert "name" not in client.pages["s"]["entries"][0]
        await wait_until(lambda: client.pages["s"]["entries"][0].get("name") == "Ana")


@pytest.mark.parametrize("ties", ["earliest", "shared"])
async def test_a_page_built_from_updates_always_matches_http(pair, ties):
    """The socket is on one server, and the writes go to the other."""
    writer, api = pair
    rng, players = random.Random(ties), [f"p{index}" for index in range(15)]
    await writer.put_board(operator="latest", ties=ties, windows=["hourly"], segments=["region"], shards=2)
    await api.engine.follower.poll()
    subscriptions_by_path = {
        "top?limit=5": {"view": "top", "limit": 5},
        "top?limit=3&segment=region:DE": {"view": "top", "limit": 3, "segment": "region:DE"},
        "players/p0/around?radius=2": {"view": "around", "player": "p0", "radius": 2},
        "players/p0/friends": {"view": "friends", "player": "p0"},
    }

    async def matches_http():
        for path in subscriptions_by_path:
            page, live_page = await writer.read(path, expect=[200, 404]), client.pages[path]
            if live_page["entries"] != page.get("entries", []) or live_page["period"] != page.get(
                "period", live_page["period"]
            ):
                return False
        return True

    async with connect_client(api) as client:
        for path, fields in subscriptions_by_path.items():
            await client.subscribe(path, **fields)
        for step in range(1, 25):
            if step % 10 == 0:
                api.clock.advance(HOUR)
            elif step % 7 == 0:
                await writer.call("DELETE", f"/v1/players/{rng.choice(players)}")
            elif step % 4 == 0:
                await writer.call("PUT", "/v1/players/p0/friends", {"friends": rng.sample(players, 5)})
            elif step % 9 == 0:
                await writer.call("PUT", "/v1/players/p0", {"name": f"name {step}"})
            else:
                await writer.submit_batch(
                    {
                        "player": player,
                        "score": rng.randrange(6),
                        "segments": {"region": rng.choice(["DE", "RO"])},
                    }
                    for player in rng.sample(players, 6)
                )
            await wait_until(matches_http)
    push_types = [push["type"] for push in client.pushes]
    assert push_types.count("snapshot") >= 3 * len(subscriptions_by_path) and push_types.count("update") > 20


async def test_only_visible_changes_are_sent_immediately_and_a_burst_is_coalesced(api, monkeypatch):
    monkeypatch.setattr(publisher, "_RECHECK_SECONDS", 60)
    await api.put_board()
    await api.submit_scores([("A", 9), ("B", 8)])
    async with connect_client(api) as client:
        await client.subscribe(limit=2)
        await api.submit("unseen", 1)
        await asyncio.sleep(0.25)
        started_at = asyncio.get_running_loop().time()
        for score in range(10, 110):
            await api.submit("C", score)
        await client.wait_for_rows([(1, "C", 109), (2, "A", 9)])
        updates = client.pushes[1:]
        assert len(updates) <= 1 + (asyncio.get_running_loop().time() - started_at) / 0.1
        assert (
            [entry["player"] for entry in updates[0]["entries"]],
            updates[0]["removed"],
            updates[0]["total"],
        ) == (
            ["C", "A"],
            ["B"],
            4,
        )


@pytest.mark.parametrize("segments", [[], ["region"]])
async def test_a_change_to_only_the_total_is_sent_and_throttled(api, monkeypatch, segments):
    monkeypatch.setattr(publisher, "_RECHECK_SECONDS", 0.5)
    await api.put_board(segments=segments)
    await api.submit("A", 9)
    async with connect_client(api) as client:
        await client.subscribe(limit=1)
        await client.subscribe("unranked", view="around", player="unranked")
        started_at = asyncio.get_running_loop().time()
        for index in range(20):
            await api.submit(f"p{index}", 1)
            await asyncio.sleep(0.04)
        await wait_until(lambda: [page["total"] for page in client.pages.values()] == [21, 21], 10)
        updates = [push for push in client.pushes if push["id"] == "s"][1:]
        assert len(updates) <= (asyncio.get_running_loop().time() - started_at) / 0.5
        assert updates[-1] == {"type": "update", "id": "s", "total": 21, "entries": [], "removed": []}
        push_count = len(client.pushes)
        await api.submit("p0", 2)
        await asyncio.sleep(0.8)
        assert len(client.pushes) == push_count


async def test_a_reverted_total_is_sent_to_a_subscriber_who_saw_the_interim_value(api):
    await api.put_board()
    await api.submit("A", 9)
    async with connect_client(api) as client:
        await client.subscribe(limit=1)
        await api.submit("B", 1)
        await client.subscribe("late", limit=1)
        assert client.pages["late"]["total"] == 2
        await api.call("DELETE", "/v1/players/B")
        await wait_until(lambda: [page["total"] for page in client.pages.values()] == [1, 1], 10)


@pytest.mark.parametrize(("has_scores", "delay_seconds"), [(True, 0), (False, 0), (False, HOUR)])
async def test_a_live_page_shows_that_its_period_has_closed(api, monkeypatch, has_scores, delay_seconds):
    monkeypatch.setattr(publisher, "_RECHECK_SECONDS", 0.1)
    await api.put_board(
        windows=[{"name": "cup", "start": "2026-03-04T00:00:00Z", "end": "2026-03-04T13:00:00Z"}]
    )
    if has_scores:
        await api.submit("A", 1)
    async with connect_client(api) as client:
        await api.advance_time(delay_seconds)
        await client.subscribe()
        await api.advance_time(HOUR - delay_seconds)
        await client.subscribe("in grace")
        assert not client.pages["in grace"]["period"]["closed"]
        await api.advance_time(HOUR)
        page = await api.read("top")
        assert page["period"]["closed"]
        await wait_until(lambda: client.pages["s"] == page, 10)


@pytest.mark.single_process
async def test_unranked_friends_count_against_the_size_of_a_batch(api, monkeypatch):
    def record_read(view, topics, *arguments):
        batch_sizes.append(len(topics))
        return original_read(view, topics, *arguments)

    batch_sizes, original_read = [], publisher.read_topics
    friends = [f"friend {index}" for index in range(publisher._ROWS_PER_BATCH)]
    await api.put_board()
    async with connect_client(api) as client:
        for player in "AB":
            await api.call("PUT", f"/v1/players/{player}/friends", {"friends": friends})
            await client.subscribe(player, view="friends", player=player)
        monkeypatch.setattr(publisher, "read_topics", record_read)
        await api.submit(friends[0], 1)
        await wait_until(lambda: all(client.pages[player]["entries"] for player in "AB"))
    assert set(batch_sizes) == {1}


@pytest.mark.single_process
async def test_names_and_friends_invalidate_only_the_live_pages_that_show_them(api, monkeypatch):
    recomputed, original_read = [], publisher.read_topics

    def record_read(view, topics, *arguments):
        recomputed.extend((topic.query.board, topic.query.player or topic.query.limit) for topic in topics)
        return original_read(view, topics, *arguments)

    def get_name(subscription):
        return client.pages[subscription]["entries"][-1].get("name")

    for board in "bc":
        await api.put_board(board)
        await api.submit_scores([("A", 3), ("B", 2), ("hidden", 1)], board)
    async with connect_client(api) as client:
        await client.subscribe("top 1", limit=1)
        await client.subscribe("top 2", limit=2)
        for player in "AB":
            await client.subscribe(player, view="friends", player=player)
        await client.send("subscribe", id="other board", board="c", limit=2)
        await wait_until(lambda: "other board" in client.pages)
        monkeypatch.setattr(publisher, "read_topics", record_read)

        await api.call("PUT", "/v1/players/hidden", {"name": "Hal"})
        await api.call("PUT", "/v1/players/hidden/friends", {"friends": ["A"]})
        await api.call("PUT", "/v1/players/B", {"name": "Bo"})
        await wait_until(lambda: get_name("top 2") == get_name("B") == get_name("other board") == "Bo")
        assert Counter(recomputed) == {("b", 2): 1, ("b", "B"): 1, ("c", 2): 1}

        recomputed.clear()
        await api.call("PUT", "/v1/players/A/friends", {"friends": ["hidden"]})
        await wait_until(lambda: get_name("A") == "Hal")
        await api.call("PUT", "/v1/players/hidden", {"name": "Hana"})
        await wait_until(lambda: get_name("A") == "Hana")
        await api.call("PUT", "/v1/players/A/friends", {"friends": []})
        await client.wait_for_rows([(1, "A", 3)], "A")
        await api.call("PUT", "/v1/players/hidden", {"name": "Hugo"})
        await asyncio.sleep(0.25)
        assert recomputed == [("b", "A")] * 3
    await wait_until(lambda: not api.engine.live._subscriptions_by_board)
    assert not api.engine.live._topics_by_player._values and not api.engine.live._topics_by_owner._values


@pytest.mark.parametrize("change", ["name", "friends"])
@pytest.mark.single_process
async def test_a_change_during_the_first_read_of_a_live_page_is_not_lost(api, monkeypatch, change):
    original_read = api.engine.reader.read
    path, body = ("A", {"name": "Ana"}) if change == "name" else ("A/friends", {"friends": ["B"]})

    async def read_then_change(*arguments):
        monkeypatch.undo()
        result = await original_read(*arguments)
        await api.call("PUT", f"/v1/players/{path}", body)
        return result

    await api.put_board()
    await api.submit_scores([("A", 2), ("B", 1)])
    async with connect_client(api) as client:
        monkeypatch.setattr(api.engine.reader, "read", read_then_change)
        await client.subscribe(view="friends", player="A")
        assert client.pages["s"] == await api.read("players/A/friends")


@pytest.mark.single_process
async def test_equal_subscriptions_share_one_read_and_end_with_their_sockets(api, monkeypatch):
    await api.put_board()
    reads, original_read = [], api.engine.reader.read
    async with connect_client(api) as first_client, connect_client(api) as second_client:
        for index in range(10):
            await (first_client, second_client)[index % 2].subscribe(f"s{index}")
        monkeypatch.setattr(
            api.engine.reader, "read", lambda *arguments: reads.append(1) or original_read(*arguments)
        )
        await api.submit("A", 1)
        for index in range(10):
            await (first_client, second_client)[index % 2].wait_for_rows([(1, "A", 1)], f"s{index}")
        assert len(reads) == 1
    await wait_until(lambda: not api.engine.live._subscriptions_by_board)
    assert api.engine.live._row_count == 0


@pytest.mark.single_process
async def test_watchers_are_notified_in_batches_and_not_after_unsubscribing(api):
    await api.put_board()
    current_batch, notified, batch_sizes = [], [], []

    class Watcher:
        def wake(self):
            if not current_batch:
                asyncio.get_running_loop().call_soon(finish_batch)
            current_batch.append(self)

    def finish_batch():
        notified.extend(current_batch)
        batch_sizes.append(len(current_batch))
        current_batch.clear()
        if len(batch_sizes) == 3:
            for watcher in watchers:
                api.engine.live.unsubscribe(*state_and_topic, watcher)

    watchers = [Watcher() for _ in range(1000)]
    for watcher in watchers:
        state_and_topic = await api.engine.live.subscribe(TopicQuery(board="b"), watcher)
    await wait_until(lambda: len(notified) == 1000)
    await api.submit("A", 1)
    await wait_until(lambda: not api.engine.live._subscriptions_by_board)
    await asyncio.sleep(0.05)
    assert batch_sizes == [1000, 100, 100]


async def test_a_window_that_is_being_filled_blocks_no_other_subscription(api, monkeypatch):
    monkeypatch.setattr(publisher, "_ROWS_PER_BATCH", 1)
    monkeypatch.setattr(api.engine.jobs, "start", lambda _: asyncio.ensure_future(asyncio.sleep(0)))
    await api.put_board()
    await api.put_board(windows=["all", "daily"])
    async with connect_client(api) as client:
        await client.subscribe()
        await client.send("subscribe", id="daily", board="b", window="daily")
        await client.send_request("ping")
        await api.submit("A", 1)
        await client.wait_for_rows([(1, "A", 1)])
        assert "daily" not in client.pages
        api.clock.advance(10)
        await wait_until(lambda: "daily" in client.pages)
        await client.wait_for_rows([(1, "A", 1)], "daily")


async def test_a_stalled_client_gets_a_snapshot_instead_of_queued_updates(api):
    await api.put_board(operator="sum")
    scores = [{"player": f"p{index}", "score": 1, "metadata": {"pad": "x" * 2000}} for index in range(1000)]
    await api.submit_batch(scores)
    small_buffer_socket = socket.socket()
    small_buffer_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    small_buffer_socket.connect(("127.0.0.1", urlsplit(api.live_url).port))
    async with (
        connect_client(api, sock=small_buffer_socket) as slow_client,
        connect_client(api) as fast_client,
    ):
        for client in (slow_client, fast_client):
            await client.subscribe(limit=1000)
        slow_client.connection.transport.pause_reading()
        for total in range(2, 12):
            await api.submit_batch(scores)
            await wait_until(lambda total=total: fast_client.pages["s"]["entries"][-1]["score"] == total)
        slow_client.connection.transport.resume_reading()
        await slow_client.wait_for_rows(to_rows(fast_client.pages["s"]))
        assert slow_client.pushes[-1]["type"] == "snapshot" and len(slow_client.pushes) < 8


async def test_sockets_enforce_the_same_permissions_as_http(api):
    await api.put_board(public=True)
    await api.put_board("private")
    friends = {"id": "f", "board": "b", "view": "friends", "player": "A"}
    async with (
        connect_client(api, None) as anonymous,
        connect_client(api, (await api.create_session("B"))["token"]) as player,
    ):
        await anonymous.subscribe()
        assert (await anonymous.send_request("subscribe", id="p", board="private"))["code"] == "unauthorized"
        assert (await anonymous.send_request("subscribe", **friends))["code"] == "unauthorized"
        assert (await anonymous.send_request("submit", id="r", board="b", body="{}"))[
            "code"
        ] == "unauthorized"
        assert (await player.send_request("subscribe", **friends))["code"] == "forbidden"
        await player.subscribe()
        await api.call("PATCH", "/v1/boards/b", {"public": False})
        assert (await anonymous.receive_response()).items() >= {"id": "s", "code": "unauthorized"}.items()
        await api.call("DELETE", "/v1/boards/b")
        assert (await player.receive_response()).items() >= {"id": "s", "code": "board_not_found"}.items()


@pytest.mark.parametrize("cause", ["expired", "revoked", "invalid", "idle"])
async def test_an_unauthorized_socket_is_closed(api, cause):
    key = await api.create_key("server")
    session = await api.with_key(key["key"]).create_session("A", ttl_seconds=20)
    async with connect_client(api, None if cause == "idle" else session["token"]) as client:
        await client.send_request("ping")
        if cause == "revoked":
            await api.call("DELETE", f"/v1/keys/{key['id']}")
        elif cause == "invalid":
            await client.send("auth", token="nope")
        else:
            api.clock.advance(31)
        assert await client.wait_for_close_code() == 4401

    async def has_no_sockets():
        return await api.get_metric("toprank_sockets") == 0

    await wait_until(has_no_sockets)


async def test_a_player_submits_over_the_socket(api):
    await api.put_board(client_writes=True)
    session, body = await api.create_session("A"), '{"player": "A", "score": 9007199254740993, "id": "é"}'
    async with connect_client(api, session["token"]) as client:
        assert (await client.send_request("submit", id="r1", board="b", body=body))["code"] == "bad_signature"
        response = await client.send_request(
            "submit", id="r2", board="b", body=body, signature=sign_body(session, "b", body.encode())
        )
        assert (response["id"], response["result"]["standings"]["all"]["score"]) == ("r2", 2**53 + 1)


async def test_an_invalid_message_gets_an_error_and_the_socket_stays_open(api):
    await api.put_board()
    async with connect_client(api) as client:
        await client.connection.send("{")
        assert (await client.receive_response())["code"] == "malformed"
        for fields, expected_detail in [
            ({"limit": 0}, "`limit`"),
            ({"view": "around"}, "`player`"),
            ({"window": "x"}, "`window`"),
            ({"x": 1}, "`x`"),
        ]:
            error = await client.send_request("subscribe", id="bad", board="b", **fields)
            assert error["id"] == "bad" and expected_detail in error["detail"]
        for index in range(limits.MAX_SUBSCRIPTIONS_PER_SOCKET):
            await client.subscribe(f"s{index}")
        assert (await client.send_request("subscribe", id="more", board="b"))["code"] == "too_large"
        await client.send("unsubscribe", id="s0")
        await client.subscribe("more")


async def test_an_oversized_message_is_rejected_by_its_frame_header_before_buffering(api):
    async with connect_client(api) as client:
        client.connection.transport.write(b"\x81\xff" + (limits.MAX_MESSAGE_BYTES + 1).to_bytes(8) + b"mask")
        assert await client.wait_for_close_code() == 1009


async def test_sockets_over_max_sockets_are_closed_with_1013(api):
    connections = [await connect(api.live_url, proxy=None) for _ in range(30)]
    async with connect_client(api, None) as client:
        assert await client.wait_for_close_code() == 1013
    await asyncio.gather(*(connection.close() for connection in connections))
