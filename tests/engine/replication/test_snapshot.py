"""The index snapshot avoids a rebuild, and never causes an incorrect result."""

import asyncio
import os
import shutil

import pytest

from tests.harness import Server
from tests.polling import wait_until
from toprank.engine.replication import snapshot
from toprank.engine.replication.snapshot import FILE_NAME
from toprank.index.memory.storage import PartitionFullError

SCORES = [(f"player-{n}", n) for n in range(300)]
EXPECTED_TOP = [(1, "player-299", 299), (2, "player-298", 298)]


@pytest.fixture
async def populated_server(embedded):
    await embedded.put_board(windows=["all", "daily"], segments=["region"])
    await embedded.submit_scores(SCORES)
    await embedded.submit("ana", -1, segments={"region": "DE"})
    return embedded


async def restart_and_count_rebuilds(server, on_stopped):
    await server.__aexit__()
    on_stopped(server.settings["data"])
    await server.__aenter__()
    return server.engine.follower.repairer.rebuild_count


async def test_startup_after_clean_shutdown_needs_no_rebuild(populated_server):
    assert await restart_and_count_rebuilds(populated_server, lambda directory: None) == 0
    assert await populated_server.get_top_rows(limit=2) == EXPECTED_TOP
    assert await populated_server.get_top_rows(segment="region:DE") == [(1, "ana", -1)]
    await populated_server.submit_scores([(f"new-{n}", 1000 + n) for n in range(2000)])
    assert (await populated_server.read("players/player-299", window="daily"))["rank"] == 2001
    populated_server.engine.catalog.get_state("b").partitions[0].shard.check_invariants()


def flip_bit(content, index):
    return content[:index] + bytes([content[index] ^ 0x10]) + content[index + 1 :]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content + b"more",
        lambda content: b"\xff" * len(content),
        lambda content: flip_bit(content, 7),
        lambda content: flip_bit(content, 20),
        lambda content: flip_bit(content, content.index(b"region:DE")),
        lambda content: flip_bit(content, 39),
        lambda content: flip_bit(content, len(content) // 2),
    ],
    ids=[
        "empty",
        "truncated",
        "trailing bytes",
        "overwritten",
        "prefix",
        "digest",
        "view name",
        "length",
        "arena",
    ],
)
async def test_corrupt_snapshot_is_ignored(populated_server, corrupt, caplog):
    def corrupt_snapshot(directory):
        (directory / FILE_NAME).write_bytes(corrupt((directory / FILE_NAME).read_bytes()))

    await restart_and_count_rebuilds(populated_server, corrupt_snapshot)
    assert "building the index from the store" in caplog.text
    assert await populated_server.get_top_rows(limit=2) == EXPECTED_TOP


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshot, "_MIN_COST", 1)
    monkeypatch.setattr(snapshot, "_DELAY_FACTOR", 0)
    monkeypatch.setattr(snapshot, "_INDEX_BYTES_PER_COST", 10**9)


async def start_copy(server, directory):
    """Starts a server on a copy of the running server's files, which is what kill -9 leaves."""
    async with server.engine.store.write():
        # Another process, since closing a file would release this process's SQLite locks on it.
        await (await asyncio.create_subprocess_exec("cp", "-R", server.settings["data"], directory)).wait()
    return Server({**server.settings, "data": directory}, server.clock)


async def test_start_after_a_crash_replays_the_feed_over_the_snapshot(
    populated_server, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "_MIN_COST", 1)
        await populated_server.engine.snapshots.save_if_due()
    await populated_server.submit("bo", 999)
    await populated_server.submit("ana", 5, segments={"region": "FR"})
    await populated_server.engine.pruner.prune_all()
    async with await start_copy(populated_server, tmp_path / "copy") as copy:
        assert copy.engine.follower.repairer.rebuild_count == 0
        assert await copy.get_top_rows(limit=1) == [(1, "bo", 999)]
        assert await copy.get_top_rows(segment="region:FR") == [(1, "ana", 5)]
        assert (await copy.verify())["faults"] == 0


async def test_a_new_snapshot_releases_the_retained_feed(populated_server, frequent_snapshots):
    engine = populated_server.engine
    await engine.snapshots.save_if_due()
    await populated_server.submit("bo", 999)
    await engine.snapshots.save_if_due()
    await engine.pruner.prune_all()
    assert await engine.store.read().list_feed_ranges() == []


async def test_a_snapshot_whose_feed_was_pruned_is_replaced_by_a_rebuild(populated_server, tmp_path):
    await restart_and_count_rebuilds(
        populated_server, lambda directory: shutil.copy(directory / FILE_NAME, tmp_path)
    )
    await populated_server.submit("bo", 999)
    await populated_server.restart()
    await populated_server.engine.pruner.prune_all()
    assert (
        await restart_and_count_rebuilds(
            populated_server, lambda directory: shutil.copy(tmp_path / FILE_NAME, directory)
        )
        == 1
    )
    assert await populated_server.get_top_rows(limit=1) == [(1, "bo", 999)]


async def test_a_snapshot_that_is_ahead_of_a_restored_store_is_not_served(populated_server, tmp_path):
    older_copy = await start_copy(populated_server, tmp_path / "copy")
    await populated_server.submit("bo", 999)
    await restart_and_count_rebuilds(
        populated_server, lambda directory: shutil.copy(directory / FILE_NAME, tmp_path / "copy")
    )
    async with older_copy:
        assert await older_copy.get_top_rows(limit=2) == EXPECTED_TOP


async def test_a_failing_snapshot_does_not_retain_the_feed(populated_server, frequent_snapshots, monkeypatch):
    engine = populated_server.engine
    await engine.snapshots.save_if_due()
    await populated_server.submit("bo", 999)
    monkeypatch.setattr(snapshot, "_open_private_file", lambda path, flags: os.open(os.devnull, os.O_RDONLY))
    await engine.snapshots.save_if_due()
    await engine.pruner.prune_all()
    assert await engine.store.read().list_feed_ranges() == []
    assert list(populated_server.settings["data"].glob("index.*")) == []


async def test_a_stalled_repair_does_not_retain_the_feed(populated_server, frequent_snapshots, monkeypatch):
    async def fail_to_apply(step):
        raise PartitionFullError("the partition is full")

    engine = populated_server.engine
    await populated_server.put_board("full")
    await engine.snapshots.save_if_due()
    (partition,) = engine.catalog.get_state("full").partitions
    monkeypatch.setattr(partition.shard, "apply_step", fail_to_apply)
    monkeypatch.setattr(engine.follower.repairer, "_rebuild_partition", fail_to_apply)
    await populated_server.submit("bo", 999, "full")
    await populated_server.submit("bo", 999)
    await engine.snapshots.save_if_due()
    assert partition.repair_task and engine.snapshots.get_retained_positions()
    monkeypatch.setattr(snapshot, "_STALLED_REPAIR_SECONDS", 0)
    monkeypatch.setattr(snapshot, "_REPLAY_TIMEOUT_SECONDS", 0)
    await engine.snapshots.save_if_due()
    assert engine.snapshots.get_retained_positions() == {}
    assert list(populated_server.settings["data"].glob("index.*")) == []


async def test_an_erasure_while_running_leaves_no_id_in_any_snapshot(populated_server, frequent_snapshots):
    engine, path = populated_server.engine, populated_server.settings["data"] / FILE_NAME
    await populated_server.submit("zzzzyyyyxxxx", 5, segments={"region": "wwwwwwwwwwwww"})
    await engine.snapshots.save_if_due()
    assert b"zzzzyyyyxxxx" in path.read_bytes()
    await populated_server.call("DELETE", "/v1/players/zzzzyyyyxxxx")

    async def is_scrubbed():
        await engine.scrubber.prune_and_scrub()
        return not int((await engine.store.read().get_settings())["needs_scrubbing"])

    await wait_until(is_scrubbed)
    assert not path.exists() or b"zzzz" not in path.read_bytes()
    await engine.snapshots.save_if_due()
    assert b"zzzz" not in path.read_bytes() and b"wwww" not in path.read_bytes()


async def test_snapshot_contains_no_erased_player_id(populated_server):
    """The player id consists of runs of four equal bytes, so the index's byte order does not affect it."""
    player_id, snapshots = b"zzzzyyyyxxxx", []

    def assert_id_is_absent(directory):
        assert [path.name for path in directory.iterdir() if player_id in path.read_bytes()] == []

    await populated_server.submit(player_id.decode(), 5)
    await restart_and_count_rebuilds(
        populated_server, lambda directory: snapshots.append((directory / FILE_NAME).read_bytes())
    )
    assert player_id in snapshots[0]
    await populated_server.call("DELETE", "/v1/players/zzzzyyyyxxxx")
    await restart_and_count_rebuilds(populated_server, assert_id_is_absent)
    await populated_server.read("players/zzzzyyyyxxxx", expect="not_ranked")
    await restart_and_count_rebuilds(populated_server, assert_id_is_absent)
