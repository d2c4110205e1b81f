"""What other processes see of the in-memory index while it changes, and its snapshot under writes."""

import asyncio
import multiprocessing
import os
import random
import time
from multiprocessing.reduction import DupFd

import numpy as np
import pytest
from msgspec import msgpack

from tests.index.memory_helpers import VIEW, apply_changes, build_change, create_empty_shard, generate_keys
from toprank.index.interface import IndexUnavailableError, StaleIndexError
from toprank.index.memory import MemoryIndex, descriptor, generation, ring, snapshot, undo_log
from toprank.index.memory.descriptor import Descriptor
from toprank.index.memory.heap import Heap
from toprank.index.memory.primitives import WritableArena
from toprank.index.memory.ring import Ring, RingOverrunError
from toprank.index.memory.shared_memory import SharedMemory
from toprank.index.memory.table import ABSENT, UNKNOWN, SharedTable, TableReader
from toprank.rules.feed import Change, LogPosition, build_revision_marker

PLAYERS = [b"%05d" % number for number in range(3000)]


async def attach_reader(heap_descriptor, descriptor_address, leases=None):
    reader = MemoryIndex(Heap(SharedMemory(heap_descriptor, is_writable=False)), leases)
    await reader.open("")
    reader.attach_shard(1, 16, descriptor_address)
    return reader.get_shard(1, 16)


async def attach_in_process(index, shard):
    return await attach_reader(os.dup(index.heap.memory.file_descriptor), shard.descriptor.address)


def build_moves(rng, players):
    """Gives each player a new score, and puts them in the one segment that the score's parity names."""
    keys = [rng.randbytes(16) + player for player in players]
    even, odd = ([key for key in keys if key[0] % 2 == parity] for parity in (0, 1))
    return [
        Change(1, "", keys, []),
        Change(1, "parity:0", even, [key[16:] for key in odd]),
        Change(1, "parity:1", odd, [key[16:] for key in even]),
    ]


def read_until_stopped(heap_handle, leases_handle, descriptor_address, counters):
    async def read_and_check():
        leases = SharedMemory(leases_handle.detach(), is_writable=True).bytes.cast("q")
        shard = await attach_reader(heap_handle.detach(), descriptor_address, leases)
        while not counters[1]:
            size, _, _, keys = await shard.get_slice(VIEW, 1, 0, 0, 5000, 0)
            assert size == len(PLAYERS) and keys == sorted(keys)
            assert sorted(key[16:] for key in keys) == PLAYERS
            _, keys, counts = await shard.find_players(VIEW, 1, PLAYERS, 0)
            assert [count for _, count in sorted(zip(keys, counts, strict=True))] == list(range(size))
            assert set(await shard.get_segments(1, 1, PLAYERS)) == {"parity:0", "parity:1"}
            counters[0] += 1

    asyncio.run(read_and_check())


async def test_another_process_reads_consistent_states_under_continuous_writes(index):
    rng, leases = random.Random(0), SharedMemory.create(8)
    index.context.leases = leases.bytes.cast("q")
    shard = await create_empty_shard(index)
    await apply_changes(shard, *build_moves(rng, PLAYERS))
    context = multiprocessing.get_context("spawn")
    counters = context.RawArray("q", 2)
    handles = DupFd(index.heap.memory.file_descriptor), DupFd(leases.file_descriptor)
    reader = context.Process(target=read_until_stopped, args=(*handles, shard.descriptor.address, counters))
    reader.start()
    try:
        while counters[0] < 100 and reader.is_alive():
            # Other views grow, and are dropped, so that the arena moves and its blocks are reused.
            extra_keys = generate_keys(rng.randrange(300), rng.randrange(10**6))
            await apply_changes(
                shard,
                *build_moves(rng, rng.sample(PLAYERS, rng.choice([1, 50, 1000]))),
                build_change(extra_keys, (2, f"extra:{counters[0]}")),
            )
    finally:
        counters[1] = 1
        reader.join()
    assert reader.exitcode == 0
    shard.check_invariants()


async def test_every_slice_of_a_step_keeps_each_player_whole_and_starts_with_the_marker(index, monkeypatch):
    rng, shard = random.Random(1), await create_empty_shard(index)
    await apply_changes(shard, *build_moves(rng, PLAYERS))
    reader, exit_section, states = await attach_in_process(index, shard), Descriptor.__exit__, []

    def run_read(call):
        with pytest.raises(StopIteration) as stop:
            call.send(None)
        return stop.value.value

    def exit_and_read(self, *_):
        exit_section(self)
        _, keys, _ = run_read(reader.find_players(VIEW, 1, PLAYERS, 0))
        assert run_read(reader.get_segments(1, 1, PLAYERS)) == [f"parity:{key[0] % 2}" for key in keys]
        states.append((tuple(keys), run_read(reader.count_keys_before((1, marker.segment), 1, []))[0]))

    marker = build_revision_marker(1, 2, 16)
    with monkeypatch.context() as patch:
        patch.setattr(Descriptor, "__exit__", exit_and_read)
        await apply_changes(shard, marker, *build_moves(rng, PLAYERS))
    assert len(set(states)) > 2 * len(PLAYERS) // generation._KEYS_PER_SLICE
    assert all(marker_count for keys, marker_count in states if keys != states[0][0])


async def test_a_read_waits_for_a_write_in_progress_and_then_times_out(index, monkeypatch):
    monkeypatch.setattr(descriptor, "_READ_TIMEOUT_NANOSECONDS", 200_000_000)
    shard = await create_empty_shard(index)
    reader = await attach_in_process(index, shard)
    with shard.descriptor:
        with pytest.raises(IndexUnavailableError):
            await reader.count_keys_before(VIEW, 0, [])
        read_task = asyncio.create_task(reader.count_keys_before(VIEW, 0, []))
        await asyncio.sleep(0.01)
        assert not read_task.done()
    assert await read_task == (0, [])


async def test_the_writer_waits_for_a_lease_only_until_it_ends(index):
    shard = await create_empty_shard(index)
    lease_end = index.context.leases[0] = time.monotonic_ns() + 50_000_000
    await apply_changes(shard, build_change(generate_keys(1)))
    assert time.monotonic_ns() >= lease_end


async def test_a_reader_follows_a_rebuild_and_a_drop(index):
    shard = await create_empty_shard(index)
    reader = await attach_in_process(index, shard)
    staging_index = await shard.create_staging_index(LogPosition(7, 0))
    await staging_index.load_changes([build_change(generate_keys(40))])
    assert await reader.count_keys_before(VIEW, 0, []) == (0, [])
    await staging_index.publish()
    assert await reader.count_keys_before(VIEW, 7, []) == (40, [])
    await shard.drop()
    with pytest.raises(StaleIndexError):
        await reader.count_keys_before(VIEW, 7, [])


async def read_all_views(shard):
    position = (await shard.get_log_position()).position
    return {
        view: await shard.get_slice(view, position, 0, 0, 10**6, 0) for view in await shard.get_view_sizes()
    }


@pytest.mark.parametrize("seed", range(3))
def test_the_undo_log_restores_a_copy_under_writes_across_chunk_boundaries(seed):
    rng, stop = random.Random(seed), 16 * undo_log.LINE_WORDS
    words, log, copy = (
        np.arange(stop, dtype=np.uint32),
        np.zeros(2 * stop, np.uint32),
        np.empty(stop, np.uint32),
    )
    for start in range(0, stop, undo_log.LINE_WORDS):
        end = start + undo_log.LINE_WORDS
        copy[start:end] = words[start:end]
        arena = WritableArena(words, words[:0], words[:0], log, end, stop)
        for _ in range(10):
            address, word_count = min(end + rng.randrange(-20, 20), stop - 20), rng.randrange(1, 20)
            undo_log.write_words(arena, address, np.zeros(word_count, np.uint32), 0, word_count)
    entries = log[undo_log.get_entries_address(stop) :][: log[undo_log.ENTRY_COUNT] * undo_log.ENTRY_WORDS]
    for line, *old_words in entries.reshape(-1, undo_log.ENTRY_WORDS):
        copy.reshape(-1, undo_log.LINE_WORDS)[line] = old_words
    assert copy.tolist() == list(range(stop))


@pytest.mark.parametrize("seed", range(3))
async def test_a_snapshot_under_writes_holds_the_state_at_its_start(index, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(snapshot, "_CHUNK_WORDS", 4096)
    rng, shard = random.Random(seed), await create_empty_shard(index)
    await apply_changes(shard, *build_moves(rng, PLAYERS))
    expected_views, step_count = await read_all_views(shard), 0
    with (tmp_path / "snapshot").open("wb") as file:
        task = asyncio.create_task(snapshot.write_snapshot(index, file, "", lambda *_: None))
        await asyncio.sleep(0)
        while not task.done():
            removal = Change(1, "", [], rng.sample(PLAYERS, 20))
            growth = build_change(generate_keys(100 * (step_count := step_count + 1) % 5000), (2, ""))
            await apply_changes(shard, *build_moves(rng, rng.sample(PLAYERS, 30)), removal, growth)
            await asyncio.sleep(0)
        await task
    assert step_count > 10
    restored = MemoryIndex()
    await restored.open("")
    await snapshot.load_snapshot(restored, tmp_path / "snapshot", "", {1})
    restored.get_shard(1, 16).check_invariants()
    assert await restored.get_shard(1, 16).get_log_position() == LogPosition(1, 0)
    assert await read_all_views(restored.get_shard(1, 16)) == expected_views


async def test_a_snapshot_fails_if_its_partition_is_dropped_meanwhile(index, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_CHUNK_WORDS", 4096)
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(5000)))
    with (tmp_path / "snapshot").open("wb") as file:
        task = asyncio.create_task(snapshot.write_snapshot(index, file, "", lambda *_: None))
        await asyncio.sleep(0)
        await shard.drop()
        with pytest.raises(StaleIndexError):
            await task


async def test_the_table_matches_a_dict(index):
    rng, table, model = random.Random(0), SharedTable(index.context), {}
    reader = TableReader(index.context, table.descriptor.address)
    keys = sorted({rng.randbytes(rng.randint(1, 128)) for _ in range(700)})
    for iteration in range(12):
        if iteration == 6:
            table.mark_complete()
        values = {
            key: rng.choice([ABSENT, UNKNOWN, msgpack.encode("x" * rng.choice([0, 9, 224, 225, 226, 5000]))])
            for key in rng.sample(keys, 400)
        }
        table.put_values(list(values), list(values.values()))
        model |= values
        missing_value = None if iteration >= 6 else False
        expected = [msgpack.decode(model[key]) if model.get(key) else missing_value for key in keys]
        assert msgpack.decode(await reader.get_values(keys)) == expected
    table.clear()
    assert msgpack.decode(await reader.get_values(keys[:2])) == [False, False]


def test_the_ring_delivers_messages_across_its_end_and_reports_an_overrun():
    rng, writer, offset = random.Random(0), Ring(), 0
    reader = Ring(SharedMemory(os.dup(writer.memory.file_descriptor), is_writable=False))
    while offset < 3 * ring._CAPACITY_BYTES:
        messages = [rng.randbytes(rng.choice([0, 7, 333_333])) for _ in range(rng.randrange(6))]
        for message in messages:
            writer.append_message(message)
        received, offset = reader.read_messages(offset)
        assert received == messages
    for _ in range(7):
        writer.append_message(bytes(ring.MAX_MESSAGE_BYTES))
    with pytest.raises(RingOverrunError):
        reader.read_messages(offset)
