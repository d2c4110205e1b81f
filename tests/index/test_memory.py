"""The in-memory index: its structure under stress, its memory, and its background work."""

import asyncio
import os
import random
import shutil
import struct
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.index.memory_helpers import (
    VIEW,
    apply_changes,
    build_change,
    create_empty_shard,
    generate_keys,
    wait_for_sweeper,
)
from toprank.index.interface import IndexUnavailableError, StaleIndexError
from toprank.index.memory import MemoryIndex, arena, compiler
from toprank.index.memory import storage as storage_module
from toprank.index.memory.generation import Generation
from toprank.index.memory.nodes import get_children_address, get_counts_address, get_record, get_slot
from toprank.index.memory.primitives import build_arena
from toprank.index.memory.storage import PartitionFullError, Storage
from toprank.rules.feed import Change, LogPosition, View

SCORE_GENERATORS: dict[str, Callable[[random.Random, int], int]] = {
    "random": lambda rng, sequence_number: rng.getrandbits(64),
    "rising": lambda rng, sequence_number: sequence_number,
    "falling": lambda rng, sequence_number: 2**64 - 1 - sequence_number,
    "tied": lambda rng, sequence_number: 7,
}


@pytest.mark.parametrize("score_pattern", SCORE_GENERATORS)
@pytest.mark.parametrize("head_bytes", [16, 24, 32, 40, 48])
async def test_trees_stay_valid_through_inserts_updates_and_removals(
    index: MemoryIndex, head_bytes: int, score_pattern: str
) -> None:
    rng = random.Random(f"{head_bytes} {score_pattern}")
    players = sorted({bytes(rng.choices(b" !\xff", k=1 + number % 128)) for number in range(2000)})
    shard = await create_empty_shard(index, head_bytes)
    keys_by_player: dict[bytes, bytes] = {}
    sequence_number = 0
    for put_count, removal_count in [
        (30, 0),
        (1900, 0),
        (900, 300),
        (300, 1400),
        (0, 1800),
        (0, len(players)),
    ]:
        sampled_players = rng.sample(players, put_count + removal_count)
        for player in sampled_players[:put_count]:
            sequence_number += 1
            keys_by_player[player] = (
                SCORE_GENERATORS[score_pattern](rng, sequence_number).to_bytes(head_bytes) + player
            )
        for player in sampled_players[put_count:]:
            keys_by_player.pop(player, None)
        min_position = await apply_changes(
            shard,
            Change(
                *VIEW,
                [keys_by_player[player] for player in sampled_players[:put_count]],
                sampled_players[put_count:],
            ),
        )
        shard.check_invariants()
        keys = sorted(keys_by_player.values())
        result = await shard.find_players(VIEW, min_position, [key[head_bytes:] for key in keys], 0)
        assert result == (len(keys), keys, list(range(len(keys))))
    assert shard.published.storage.words[arena.RECORD_COUNT] == 0


async def test_deep_tree_stays_valid_after_removals_at_both_ends(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    keys = generate_keys(36_000)
    await apply_changes(shard, build_change(keys))
    words = shard.published.storage.words
    assert words[words[shard.published.periods[1].views[""] + arena.ROOT] + arena.LEVEL] == 3
    shard.check_invariants()
    keys.sort()
    min_position = await apply_changes(
        shard, Change(*VIEW, [], [key[16:] for key in keys[:17_000] + keys[:18_999:-1]])
    )
    shard.check_invariants()
    assert (await shard.get_slice(VIEW, min_position, 0, 0, 2**70, 0))[3] == keys[17_000:19_000]


@pytest.mark.parametrize("seed", range(3))
async def test_views_match_a_model_while_dropped_periods_are_swept(index: MemoryIndex, seed: int) -> None:
    rng = random.Random(seed)
    players = [b"%d" % number for number in range(300)]
    shard = await create_empty_shard(index)
    model: dict[View, dict[bytes, bytes]] = {}
    for iteration in range(60):
        changes = []
        for _ in range(6):
            view, sampled_players = (
                (rng.randrange(3), rng.choice("abcdef")),
                rng.sample(players, rng.randrange(300)),
            )
            split_index = rng.randint(0, len(sampled_players))
            added, removed = (
                {player: rng.randbytes(16) + player for player in sampled_players[:split_index]},
                set(sampled_players[split_index:]),
            )
            changes.append(Change(*view, list(added.values()), sampled_players[split_index:]))
            model[view] = {
                player: key for player, key in (model.get(view, {}) | added).items() if player not in removed
            }
        dropped = [rng.randrange(3)] if rng.random() < 0.2 else []
        min_position = await apply_changes(shard, *changes, dropped=dropped)
        model = {
            view: keys_by_player
            for view, keys_by_player in model.items()
            if keys_by_player and view[0] not in dropped
        }
        if rng.random() < 0.3:
            await asyncio.sleep(0)
        if iteration % 6 == 0:
            shard.check_invariants()
        assert await shard.get_view_sizes() == {
            view: len(keys_by_player) for view, keys_by_player in model.items()
        }
        for view, keys_by_player in model.items():
            assert (await shard.get_slice(view, min_position, 0, 0, 300, 0))[3] == sorted(
                keys_by_player.values()
            )
    await apply_changes(shard, dropped=[0, 1, 2])
    await wait_for_sweeper(index)
    shard.check_invariants()
    assert shard.published.storage.words[arena.RECORD_COUNT] == 0


@pytest.mark.parametrize(
    ("corrupted_field", "expected_message"),
    [
        ("count", "a count is wrong"),
        ("separator", "a separator"),
        ("order", "out of order"),
        ("parent", "parent"),
        ("cell", "cells are wrong"),
        ("size", "size is wrong"),
        ("top", "neither in use nor free"),
        ("seed", "wrong bucket"),
    ],
)
async def test_invariant_checker_detects_corruption(
    index: MemoryIndex, corrupted_field: str, expected_message: str
) -> None:
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(200)))
    shard.check_invariants()
    words, view = shard.published.storage.words, shard.published.periods[1].views[""]
    root, layout = words.item(view + arena.ROOT), build_arena(words, words)
    leaf = words.item(get_children_address(layout, root))
    address = {
        "count": get_counts_address(layout, root),
        "separator": get_slot(layout, root, 1),
        "order": get_slot(layout, leaf, 1),
        "parent": leaf + arena.PARENT,
        "cell": get_record(layout, leaf, 0) + arena.FIRST_CELL,
        "size": view + arena.SIZE,
        "top": arena.HEAP_TOP,
        "seed": arena.SEED,
    }[corrupted_field]
    words[address] = (words.item(address) + (2**31 if corrupted_field == "order" else 1)) % 2**32
    with pytest.raises(AssertionError, match=expected_message):
        shard.check_invariants()


@pytest.mark.parametrize("score_pattern", SCORE_GENERATORS)
async def test_an_entry_stays_within_64_bytes_under_churn(index: MemoryIndex, score_pattern: str) -> None:
    rng, key_count = random.Random(0), 10_000
    shard = await create_empty_shard(index)
    for iteration in range(6):
        numbers = enumerate(rng.sample(range(key_count), key_count), iteration * key_count)
        keys = [
            SCORE_GENERATORS[score_pattern](rng, sequence_number).to_bytes(16) + b"%016d" % number
            for sequence_number, number in numbers
        ]
        await apply_changes(shard, *(build_change(keys, (period, "")) for period in range(3)))
    assert shard.memory_bytes <= 64 * 3 * key_count


async def test_small_partition_uses_a_few_kilobytes(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(30)))
    assert index.memory_bytes == shard.memory_bytes < 5000


async def test_dropped_period_is_freed_in_batches_and_its_memory_reused(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(20_000)))
    memory_bytes_before = shard.memory_bytes
    await apply_changes(shard, dropped=[1])
    assert await wait_for_sweeper(index) >= 20
    await apply_changes(
        shard, build_change([key[:16] + b"x" + key[17:] for key in generate_keys(20_000)], (2, ""))
    )
    assert shard.memory_bytes < 1.02 * memory_bytes_before


async def test_dropped_partition_is_freed_in_batches(
    index: MemoryIndex, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(storage_module, "_WORDS_PER_RELEASE", 1 << 14)
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(10_000)))
    await apply_changes(shard, dropped=[1])
    await shard.drop()
    assert index.memory_bytes > shard.memory_bytes == 0
    assert await wait_for_sweeper(index) >= 9
    assert index.memory_bytes == 0


async def test_calls_on_a_published_partition_never_suspend(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    for call in (
        apply_changes(shard, build_change(generate_keys(100)), dropped=[2]),
        shard.get_view_sizes(),
        shard.find_players(VIEW, 1, [b"a"], 0),
        shard.count_keys_before(VIEW, 1, [b""]),
        shard.get_keys_at(VIEW, 1, [0]),
        shard.get_slice(VIEW, 1, 0, 0, 5, 0),
        shard.get_slices_around(VIEW, 1, [b"a"], 5, 5, 0),
        shard.drop(),
    ):
        with pytest.raises(StopIteration):
            call.send(None)


@pytest.mark.parametrize("bad_key", [b"", bytes(16), bytes(16) + b"a" * 129, "text"])
async def test_a_malformed_key_changes_nothing(index: MemoryIndex, bad_key: bytes) -> None:
    shard = await create_empty_shard(index)
    with pytest.raises(ValueError, match="expected"):
        await apply_changes(shard, build_change(generate_keys(5)), build_change([bad_key], (2, "")))
    assert (await shard.get_log_position(), await shard.get_view_sizes()) == (LogPosition(0, 0), {})
    shard.check_invariants()


async def test_overlong_player_id_is_not_found(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    await apply_changes(
        shard, build_change([bytes(16) + b"a" * 128]), Change(*VIEW, [], [b"a" * 70_000, b""])
    )
    assert await shard.find_players(VIEW, 1, [b"a" * 129, b"a" * 70_000, b""], 0) == (1, [b""] * 3, [0] * 3)
    shard.check_invariants()


async def test_full_partition_rejects_a_step_atomically(
    index: MemoryIndex, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(storage_module, "ADDRESS_LIMIT", 20_000)
    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(10)))
    with pytest.raises(PartitionFullError, match="more shards"):
        await apply_changes(shard, build_change(generate_keys(2000)))
    assert (await shard.get_log_position(), await shard.get_view_sizes()) == (LogPosition(1, 0), {VIEW: 10})
    shard.check_invariants()


async def test_memory_error_during_a_step_discards_the_partition(
    index: MemoryIndex, monkeypatch: pytest.MonkeyPatch
) -> None:
    reserve = Storage.reserve

    def reserve_with_limit(storage, word_count=0, new_record_count=0) -> None:
        if word_count > 5000:
            raise MemoryError
        reserve(storage, word_count, new_record_count)

    monkeypatch.setattr(Storage, "reserve", reserve_with_limit)
    shard = await create_empty_shard(index)
    with pytest.raises(MemoryError):
        await apply_changes(shard, build_change(generate_keys(2000)))
    assert await shard.get_log_position() is None


async def test_staging_index_cannot_be_published_after_a_failed_load(index: MemoryIndex) -> None:
    staging_index = await index.get_shard(1, 16).create_staging_index(LogPosition(0, 0))
    with pytest.raises(ValueError, match="expected"):
        await staging_index.load_changes([build_change([b"short"])])
    with pytest.raises(StaleIndexError):
        await staging_index.publish()


async def test_staging_index_is_not_freed_while_its_load_thread_runs(
    index: MemoryIndex, monkeypatch: pytest.MonkeyPatch
) -> None:
    may_finish = threading.Event()
    monkeypatch.setattr(Generation, "load_changes", lambda self, changes: may_finish.wait(10))
    staging_index = await index.get_shard(1, 16).create_staging_index(LogPosition(0, 0))
    generation = staging_index.generation
    load_task = asyncio.create_task(staging_index.load_changes([]))
    await asyncio.sleep(0)
    load_task.cancel()
    await asyncio.wait([load_task])
    await staging_index.discard()
    assert not generation.is_retired
    may_finish.set()
    await staging_index.wait_for_thread()
    assert generation.is_retired


async def test_an_index_must_be_opened_first() -> None:
    with pytest.raises(IndexUnavailableError):
        MemoryIndex().get_shard(1, 16)


@pytest.mark.parametrize(("partition", "head_bytes"), [(1, 24), (2, 8), (2, 20), (2, 56)])
async def test_invalid_head_bytes_is_rejected(index: MemoryIndex, partition: int, head_bytes: int) -> None:
    index.get_shard(1, 16)
    with pytest.raises(ValueError, match="head_bytes"):
        index.get_shard(partition, head_bytes)


def test_editing_any_compiled_file_invalidates_the_kernel_cache(tmp_path: Path) -> None:
    directory = shutil.copytree(
        Path(compiler.__file__).parent, tmp_path / "memory", ignore=shutil.ignore_patterns("__pycache__")
    )
    compiled_paths = [path for path in directory.glob("*.py") if "jitable" in path.read_text()]
    assert compiled_paths
    for path in compiled_paths:
        original_digest = compiler.digest_sources(directory)
        path.write_text(path.read_text() + "\n")
        assert compiler.digest_sources(directory) != original_digest


async def test_a_large_arena_grows_without_being_copied(index: MemoryIndex) -> None:
    storage = (await create_empty_shard(index)).published.storage
    storage.reserve(1 << 23)
    address = storage.words.ctypes.data
    storage.reserve(1 << 31)
    assert (storage.words.ctypes.data, len(storage.words)) == (address, 1 << 32)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux frees part of a shared mapping")
async def test_dropping_a_partition_returns_its_memory_to_the_system(index: MemoryIndex) -> None:
    def get_allocated_bytes():
        return os.fstat(index.heap.memory.file_descriptor).st_blocks * 512

    shard = await create_empty_shard(index)
    await apply_changes(shard, build_change(generate_keys(100_000)))
    assert get_allocated_bytes() > 5_000_000
    await shard.drop()
    await wait_for_sweeper(index)
    assert get_allocated_bytes() < 100_000


async def test_a_removed_shard_cannot_read_or_write_the_partition_that_reuses_its_descriptor(index) -> None:
    removed_shard = await create_empty_shard(index)
    await index.remove_shard(1, 16)
    new_shard = index.get_shard(2, 16)
    await (await new_shard.create_staging_index(LogPosition(0, 0))).publish()
    assert new_shard.descriptor.address == removed_shard.descriptor.address
    assert await removed_shard.create_staging_index(LogPosition(0, 0)) is None
    with pytest.raises(StaleIndexError):
        await removed_shard.count_keys_before(VIEW, 0, [])


async def test_the_id_of_a_view_record_is_not_a_player(index: MemoryIndex) -> None:
    shard = await create_empty_shard(index)
    record_ids = [struct.pack(">Iq", arena.PERIOD_TAG, 1), struct.pack(">II", arena.VIEW_TAG, 1)]
    await apply_changes(shard, build_change(generate_keys(3)), Change(*VIEW, [], record_ids))
    assert await shard.find_players(VIEW, 1, record_ids, 0) == (3, [b"", b""], [0, 0])
    shard.check_invariants()
