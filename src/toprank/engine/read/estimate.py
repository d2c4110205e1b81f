"""Approximate ranks on a sharded board, from an exact count in one shard and sketches of the other shards.

A shard's sketch is its keys at offsets that grow by 2%, so it gives the offset of any key to within 1%. Each
shard's offsets are shifted by a different fraction of a step, which makes those errors cancel.
"""

import asyncio
import time
from bisect import bisect_left
from dataclasses import dataclass
from math import log

from toprank.engine.catalog import BoardState
from toprank.engine.read.ranking import Ranking, ShardSource
from toprank.engine.runtime.cache import GenerationalCache
from toprank.rules.feed import View

MAX_EXACT_RANK = 1000

_OFFSET_GROWTH_FACTOR = 1.02
_MAX_DRIFT_RATIO = 0.003
"""The maximum fraction by which writes may have changed a rank since the sketch was built."""
_MIN_SAMPLE_KEYS = 2000
"""With this many keys before the probe in one shard, that shard's drift represents the whole board's."""
_REFRESH_SECONDS = 1


@dataclass(slots=True)
class ShardSketch:
    total: int
    offsets: list[int]
    keys: list[bytes]

    def estimate_keys_before(self, probe: bytes) -> float:
        index = bisect_left(self.keys, probe)
        if index == 0:
            return 0
        return (
            self.offsets[index - 1] + 1 + (self.offsets[index] if index < len(self.keys) else self.total)
        ) / 2


@dataclass(slots=True)
class ViewSketch:
    shard_sketches: list[ShardSketch]
    changed_key_count: int


class RankEstimator:
    def __init__(self) -> None:
        self._sketches: GenerationalCache[tuple[int, View], ViewSketch] = GenerationalCache(
            64 * 1024 * 1024, _estimate_sketch_bytes
        )
        self._refreshed_at: GenerationalCache[tuple[int, View], float] = GenerationalCache(
            10_000, lambda _: 1
        )
        self._refresh_lock = asyncio.Lock()

    async def estimate_counts(
        self, state: BoardState, ranking: Ranking, home_shard: int, probe: bytes, ahead_count: int, total: int
    ) -> tuple[int, int] | None:
        """Estimates the number of keys before `probe`, and the view's size.

        `ahead_count` and `total` are those values for `home_shard`. Returns None if the caller must count in
        every shard.
        """
        key = (state.board.id, ranking.view)
        for may_refresh in (True, False):
            if view_sketch := self._sketches.get(key):
                other_sketches = [
                    sketch for shard, sketch in enumerate(view_sketch.shard_sketches) if shard != home_shard
                ]
                estimated_count = ahead_count + round(
                    sum(sketch.estimate_keys_before(probe) for sketch in other_sketches)
                )
                if (
                    state.changed_key_count - view_sketch.changed_key_count
                    <= _MAX_DRIFT_RATIO * estimated_count
                    or (
                        ahead_count >= _MIN_SAMPLE_KEYS
                        and await _is_sketch_accurate(
                            ranking, home_shard, view_sketch.shard_sketches[home_shard], probe
                        )
                    )
                ):
                    # The factor is a margin, so that a true rank of `MAX_EXACT_RANK` is never estimated.
                    is_beyond_exact_ranks = estimated_count > MAX_EXACT_RANK * _OFFSET_GROWTH_FACTOR
                    return (
                        (estimated_count, total + sum(sketch.total for sketch in other_sketches))
                        if is_beyond_exact_ranks
                        else None
                    )
            is_recent = time.monotonic() - (self._refreshed_at.get(key) or 0) < _REFRESH_SECONDS
            if not may_refresh or is_recent or self._refresh_lock.locked():
                break
            async with self._refresh_lock:
                self._refreshed_at.put(key, time.monotonic())
                changed_key_count, shard_count = state.changed_key_count, len(ranking.sources)
                shard_sketches = [
                    _build_shard_sketch(source, ranking.view, shard_index / shard_count)
                    for shard_index, source in enumerate(ranking.sources)
                ]
                self._sketches.put(
                    key, ViewSketch(await ranking.await_calls(shard_sketches), changed_key_count)
                )
        return None


async def _build_shard_sketch(source: ShardSource, view: View, shift: float) -> ShardSketch:
    total, _ = await source.shard.count_keys_before(view, source.min_position, [])
    step_count = int(log(total + 1, _OFFSET_GROWTH_FACTOR)) + 1
    offsets = sorted({int(_OFFSET_GROWTH_FACTOR ** (step + shift)) - 1 for step in range(step_count)})
    total, keys = await source.shard.get_keys_at(view, source.min_position, offsets)
    return ShardSketch(total, offsets, [key for key in keys if key])


async def _is_sketch_accurate(ranking: Ranking, home_shard: int, sketch: ShardSketch, probe: bytes) -> bool:
    """Whether the shard's size and the offsets of the sketch's keys next to `probe` are about unchanged."""
    index, source = bisect_left(sketch.keys, probe), ranking.sources[home_shard]
    neighbors = slice(max(index - 1, 0), index + 1)
    total, counts = await source.shard.count_keys_before(
        ranking.view, source.min_position, sketch.keys[neighbors]
    )
    pairs = [(total, sketch.total), *zip(counts, sketch.offsets[neighbors], strict=False)]
    return all(abs(actual - expected) <= _MAX_DRIFT_RATIO * expected for actual, expected in pairs)


def _estimate_sketch_bytes(view_sketch: ViewSketch) -> int:
    return sum(200 + 120 * len(sketch.keys) for sketch in view_sketch.shard_sketches)
