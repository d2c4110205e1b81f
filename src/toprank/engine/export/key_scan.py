"""Reads the keys of a view as of one point in time, from an index that has no snapshots.

Each shard is scanned in key order into a file, under concurrent writes. A player whose key does not change is
read exactly once. A player whose key changes may be read twice or never, but the latest key is in the feed.
So replaying the feed from before the scan to log positions after it, and substituting those players' keys,
gives the view at those log positions. A partial scan is valid up to the minimum key at which a shard stopped.

A stored ranking is scanned in a store snapshot, and needs no replay.
"""

import asyncio
import heapq
import os
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice
from typing import IO

from msgspec import msgpack

from toprank.engine.catalog import BoardState
from toprank.engine.read.ranking import Ranking
from toprank.engine.replication.replay import replay_feed
from toprank.index.interface import StaleIndexError
from toprank.problem import Problem
from toprank.rules.feed import Commit, LogPosition
from toprank.rules.key import build_successor_probe
from toprank.store import Store

_MIN_KEYS_PER_READ, _KEYS_PER_READ = 256, 4096
_READS_PER_REPLAY = 16
_KEYS_PER_SORT = 16_384
_MAX_CHANGED_PLAYERS = 1_000_000
_decode_keys = msgpack.Decoder(list[bytes]).decode

Block = tuple[int, int]
"""The size and the offset, in bytes, of a list of keys in the file."""


class KeyScan:
    """Create it before `Reader` locates the view, so that the view is not older than its log positions."""

    def __init__(self, store: Store, state: BoardState, file: IO[bytes]) -> None:
        self._store = store
        self._partitions = state.partitions
        self._head_bytes = state.board.key_format.head_bytes
        self._file = file
        self._log_positions = {partition.id: partition.log_position for partition in state.partitions}
        self._blocks_by_shard: list[list[Block]] = []
        self._changed_keys: dict[bytes, bytes] = {}
        """Maps a player to their latest key, or to b"" if they were removed from the view."""
        self._stop_probe = state.board.key_format.end_probe
        """Every key before this probe was scanned."""
        self._is_complete = True

    async def scan_shards(self, ranking: Ranking, last_rank: int | None) -> None:
        """Scans each shard to one block past `last_rank`, as a margin for keys that move down meanwhile."""
        self._view, read_numbers, tie_bytes = ranking.view, count(1), ranking.board.tie_bytes
        for source in ranking.sources:
            self._blocks_by_shard.append(blocks := [])
            anchor: int | bytes = 0
            key_count = max(last_rank or _KEYS_PER_READ, _MIN_KEYS_PER_READ)
            while True:
                _, _, ahead_count, keys = await source.shard.get_slice(
                    self._view, source.min_position, anchor, 0, min(key_count, _KEYS_PER_READ), tie_bytes
                )
                if not keys:
                    break
                offset = self._file.tell()
                blocks.append((self._file.write(msgpack.encode(keys)), offset))
                anchor = build_successor_probe(keys[-1])
                # Replay the feed before it is pruned.
                if ranking.is_indexed and next(read_numbers) % _READS_PER_REPLAY == 0:
                    await self.replay_feed(
                        {partition.id: partition.log_position for partition in self._partitions}
                    )
                await asyncio.sleep(0)
                if last_rank and ahead_count >= last_rank:
                    self._stop_probe = min(self._stop_probe, keys[-1][: tie_bytes or None])
                    self._is_complete = False
                    break
                if len(blocks) > 1:  # Only a long tie extends a short scan.
                    key_count = _KEYS_PER_READ
        self._file.flush()

    async def replay_feed(self, log_positions: Mapping[int, LogPosition]) -> None:
        for partition, log_position in log_positions.items():
            if log_position != self._log_positions[partition]:
                if (
                    await replay_feed(
                        self._store,
                        partition,
                        self._log_positions[partition],
                        self._record_commit,
                        log_position,
                    )
                    is None
                ):
                    raise StaleIndexError("the feed was pruned during an export")
                self._log_positions[partition] = log_position

    async def covers_rank(self, rank: int | None) -> bool:
        """Whether the scan includes every player up to `rank`. None requires a complete scan."""
        return self._is_complete or (rank is not None and await self.count_keys() >= rank)

    async def count_keys(self) -> int:
        """Counts the keys before `_stop_probe`, as of the last replayed log positions."""
        total = sum(b"" < key < self._stop_probe for key in self._changed_keys.values())
        for block in chain.from_iterable(self._blocks_by_shard):
            total += bisect_left(self._read_unchanged_keys(block), self._stop_probe)
            await asyncio.sleep(0)
        return total

    async def merge_keys(self) -> Iterator[bytes]:
        """Returns the keys in order, as of the last replayed log positions."""
        runs: list[Iterator[bytes]] = [
            chain.from_iterable(map(self._read_unchanged_keys, blocks)) for blocks in self._blocks_by_shard
        ]
        changed_keys = filter(None, self._changed_keys.values())
        while run := sorted(islice(changed_keys, _KEYS_PER_SORT)):
            runs.append(iter(run))
            await asyncio.sleep(0)
        return heapq.merge(*runs)

    def _read_unchanged_keys(self, block: Block) -> list[bytes]:
        keys = _decode_keys(os.pread(self._file.fileno(), *block))
        changed_keys, head_bytes = self._changed_keys, self._head_bytes
        return [key for key in keys if key[head_bytes:] not in changed_keys] if changed_keys else keys

    async def _record_commit(self, commit: Commit) -> None:
        if self._view[0] in commit.step.dropped_periods:
            raise StaleIndexError("the period left the index during an export")
        for change in commit.step.changes:
            if (change.period, change.segment) == self._view:
                self._changed_keys.update({key[self._head_bytes :]: key for key in change.keys})
                self._changed_keys.update(dict.fromkeys(change.removed_players, b""))
                await asyncio.sleep(0)
        if len(self._changed_keys) > _MAX_CHANGED_PLAYERS:
            raise Problem(
                "overloaded", f"more than {_MAX_CHANGED_PLAYERS:,} players moved while the view was read"
            )
