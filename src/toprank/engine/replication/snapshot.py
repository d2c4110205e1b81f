"""Keeps a snapshot of the in-memory index in a file, so that a start replays only recent commits."""

import asyncio
import os
import time
from pathlib import Path
from weakref import ref

from toprank.engine.catalog import Catalog
from toprank.engine.runtime.tasks import log
from toprank.index.interface import StaleIndexError
from toprank.index.memory import MemoryIndex
from toprank.index.memory.generation import Generation
from toprank.index.memory.snapshot import load_snapshot, write_snapshot
from toprank.store import Store
from toprank.store.sqlite import FILE_MODE

FILE_NAME = "index.snapshot"
CHECK_INTERVAL_SECONDS = 1

# Costs are in the time that replaying one sort key takes, which is about a microsecond.
_COMMIT_COST = 30
_REBUILD_COST_PER_KEY = 5
_MIN_COST = 500_000
_INDEX_BYTES_PER_COST = 200
"""A snapshot is due once the replay would take about twice as long as loading the file."""
_DELAY_FACTOR = 4
"""The minimum delay after a snapshot, as a multiple of its duration."""
_RETRY_DELAY_SECONDS = 60
_REPLAY_TIMEOUT_SECONDS = 60
_STALLED_REPAIR_SECONDS = 1800


class _SavedPartition:
    def __init__(self, generation: Generation) -> None:
        self.generation = ref(generation)
        self.position = generation.log_position.position
        self.applied_key_count = generation.applied_key_count


class IndexSnapshots:
    def __init__(self, index: MemoryIndex, store: Store, catalog: Catalog, directory: Path) -> None:
        self._catalog = catalog
        self._index = index
        self._store = store
        self._path = directory / FILE_NAME
        self._temporary_path = directory / f"{FILE_NAME}.tmp"
        self._saved: dict[int, _SavedPartition] = {}
        self._being_saved: dict[int, _SavedPartition] = {}
        self._next_save_at = 0.0
        self._lock = asyncio.Lock()

    def get_retained_positions(self) -> dict[int, int]:
        """The feed of each of these partitions is needed from the commit after this position."""
        return {partition: saved.position for partition, saved in (self._being_saved | self._saved).items()}

    async def load(self) -> None:
        """The follower then checks each partition against the feed, and catches it up or rebuilds it."""
        self._temporary_path.unlink(missing_ok=True)
        if not self._path.exists():
            return
        try:
            partitions = await self._store.read().get_partitions_since(0)
            await load_snapshot(self._index, self._path, self._store.epoch, partitions)
        except (OSError, ValueError) as error:
            log.warning("building the index from the store, since %s cannot be used: %s", FILE_NAME, error)
            await self.discard()
        else:
            self._saved = {
                partition: _SavedPartition(shard.published)
                for partition, shard in self._index.shards.items()
                if shard.published
            }

    async def save_if_due(self) -> None:
        started_at = time.monotonic()
        if self._saved and self._has_stalled_repair(started_at):
            await self.discard()  # No snapshot can replace this one, so the feed would grow without bound.
        if started_at < self._next_save_at or (cost := self._compute_replay_cost()) < _MIN_COST:
            return
        if cost > self._index.memory_bytes // _INDEX_BYTES_PER_COST:
            await self._save()
            delay_seconds = (time.monotonic() - started_at) * _DELAY_FACTOR
            self._next_save_at = max(self._next_save_at, time.monotonic() + delay_seconds)

    async def save_at_shutdown(self) -> None:
        """Does not wait for a dropped period to be freed: the next start uses the previous snapshot."""
        if self._compute_replay_cost() and not any(
            shard.published and shard.published.dropped_views for shard in self._index.shards.values()
        ):
            await self._save()

    async def discard(self) -> None:
        """Delete the snapshot, including one that is being written, and stop retaining the feed for it."""
        repair_tasks = [
            partition.repair_task
            for partition in self._catalog.list_partitions()
            if partition.repair_task and partition.id in self._saved
        ]
        if repair_tasks:  # After a start, they are still replaying the retained feed.
            await asyncio.wait(repair_tasks, timeout=_REPLAY_TIMEOUT_SECONDS)
        async with self._lock:
            self._saved = {}
            await asyncio.to_thread(self._path.unlink, missing_ok=True)

    def _has_stalled_repair(self, now: float) -> bool:
        return any(
            partition.repair_task and now > partition.repair_started_at + _STALLED_REPAIR_SECONDS
            for partition in self._catalog.list_partitions()
        )

    def _compute_replay_cost(self) -> float:
        """Estimates the work that a start with the current snapshot would have to do."""
        cost = 0.0
        for partition, shard in self._index.shards.items():
            if generation := shard.published:
                if not (saved := self._saved.get(partition)):
                    cost += _COMMIT_COST + _REBUILD_COST_PER_KEY * generation.applied_key_count
                elif saved.generation() is not generation:
                    return float("inf")  # It was rebuilt, so the saved one may be faulty.
                else:
                    cost += _COMMIT_COST * (generation.log_position.position - saved.position)
                    cost += generation.applied_key_count - saved.applied_key_count
        return cost

    async def _save(self) -> None:
        def record_partition(partition: int, generation: Generation) -> None:
            self._being_saved[partition] = _SavedPartition(generation)

        if any(state.is_repairing for state in self._catalog.boards.values()):
            return  # An index that is behind the feed may still hold an erased player.
        async with self._lock:
            try:
                with open(self._temporary_path, "wb", opener=_open_private_file) as file:
                    await write_snapshot(self._index, file, self._store.epoch, record_partition)
                # Deleting a large file takes long enough to stall the event loop.
                await asyncio.to_thread(self._temporary_path.replace, self._path)
                self._saved = self._being_saved
            except StaleIndexError:
                pass  # The next check starts another snapshot.
            except OSError as error:
                log.warning(
                    "the next start will be slower, since %s could not be written: %s", FILE_NAME, error
                )
                # Otherwise the feed would grow for as long as snapshots fail.
                self._saved, self._next_save_at = {}, time.monotonic() + _RETRY_DELAY_SECONDS
                self._path.unlink(missing_ok=True)
            finally:
                self._being_saved = {}
                self._temporary_path.unlink(missing_ok=True)


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, FILE_MODE)
