"""Presents the shards of one view as a single ordered list. An unsharded board is the case of one shard.

A player is in exactly one shard, and each call to a shard is atomic. So a page that is merged from one result
per shard has no duplicates and no gaps, even under concurrent writes.
"""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Coroutine, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar, cast

from msgspec import Struct

from toprank.index.interface import LookupResult, SegmentsByPlayer, Shard, ShardReader, Slice
from toprank.rules.board import Board
from toprank.rules.feed import View

T = TypeVar("T")

_OFFSET_MARGIN = 64


class ShardSource(Protocol):
    @property
    def shard(self) -> ShardReader: ...

    @property
    def min_position(self) -> int: ...


class RankedKeys(NamedTuple):
    total: int
    offset: int
    """The offset of the first key in the view."""
    keys: list[bytes]
    ranks: Sequence[int]

    def slice_rows(self, start: int, stop: int) -> "RankedKeys":
        start = max(start, 0)
        return RankedKeys(self.total, self.offset + start, self.keys[start:stop], self.ranks[start:stop])


KeysAround = tuple[RankedKeys, int]
"""The keys around a player, and the player's index in them."""


def compute_ranks(keys: Sequence[bytes], offset: int, tie_bytes: int, first_rank: int) -> Sequence[int]:
    """Computes the ranks of consecutive keys. `first_rank` is needed since a tie may begin before `keys`."""
    if not tie_bytes:
        return range(offset + 1, offset + 1 + len(keys))
    ranks, rank = [], first_rank
    for index, key in enumerate(keys):
        if index and key[:tie_bytes] != keys[index - 1][:tie_bytes]:
            rank = offset + index + 1
        ranks.append(rank)
    return ranks


class Ranking(Struct, eq=False):
    board: Board
    view: View
    sources: Sequence[ShardSource]
    is_remote: bool
    is_indexed: bool = True
    """Whether the view is read from the index, and not from a stored ranking."""
    known_segments: SegmentsByPlayer = {}
    """The segments that the index read together with keys, which `get_segments` need not read again."""

    def select_shard(self, shard_index: int) -> "Ranking":
        return Ranking(self.board, self.view, [self.sources[shard_index]], self.is_remote, self.is_indexed)

    async def await_calls(self, calls: Sequence[Awaitable[T]]) -> list[T]:
        return await await_all(calls, self.is_remote)

    async def count_keys_before(self, probes: Sequence[bytes]) -> tuple[int, list[int]]:
        """Returns the view's size, and the number of keys before each probe."""
        results = await self.await_calls(
            [
                source.shard.count_keys_before(self.view, source.min_position, probes)
                for source in self.sources
            ]
        )
        counts = zip(*(counts for _, counts in results), strict=True)
        return sum(total for total, _ in results), list(map(sum, counts))

    def find_players(self, players: Sequence[str]) -> Coroutine[Any, Any, LookupResult]:
        """Returns the view's size, each player's key (or b""), and the number of players ahead of each."""
        if len(self.sources) > 1:
            return self._find_players_in_shards(players)
        source, ids = self.sources[0], [*map(str.encode, players)]
        return source.shard.find_players(
            self.view, source.min_position, ids, self.board.tie_bytes, self.known_segments
        )

    async def _find_players_in_shards(self, players: Sequence[str]) -> LookupResult:
        view, tie_bytes = self.view, self.board.tie_bytes
        indexes_by_shard: dict[int, list[int]] = defaultdict(list)
        for index, player in enumerate(players):
            indexes_by_shard[self.board.get_shard_index(player)].append(index)
        home_lookups = [(self.sources[shard], indexes) for shard, indexes in indexes_by_shard.items()]
        results = await self.await_calls(
            [
                home_source.shard.find_players(
                    view,
                    home_source.min_position,
                    [players[index].encode() for index in indexes],
                    tie_bytes,
                    self.known_segments,
                )
                for home_source, indexes in home_lookups
            ]
        )
        keys, ahead_counts = [b""] * len(players), [0] * len(players)
        totals = {}
        for shard, (total, shard_keys, counts) in zip(indexes_by_shard, results, strict=True):
            totals[shard] = total
            for index, key, count in zip(indexes_by_shard[shard], shard_keys, counts, strict=True):
                keys[index], ahead_counts[index] = key, count
        # Skip each player's home shard: after a concurrent update, the new key could precede the probe.
        indexes_to_count = {}
        for shard in range(len(self.sources)):
            home_indexes = set(indexes_by_shard.get(shard, ()))
            indexes = [index for index, key in enumerate(keys) if key and index not in home_indexes]
            if indexes or not home_indexes:
                indexes_to_count[shard] = indexes
        probes = [key[: tie_bytes or None] for key in keys]
        count_results = await self.await_calls(
            [
                self.sources[shard].shard.count_keys_before(
                    view, self.sources[shard].min_position, [probes[index] for index in indexes]
                )
                for shard, indexes in indexes_to_count.items()
            ]
        )
        for (shard, indexes), (total, counts) in zip(indexes_to_count.items(), count_results, strict=True):
            totals[shard] = max(total, totals.get(shard, 0))
            for index, count in zip(indexes, counts, strict=True):
                ahead_counts[index] += count
        return sum(totals.values()), keys, ahead_counts

    async def get_segments(self, players: Sequence[bytes]) -> list[str | None]:
        """Returns `Shard.get_segments` for each player. The view must be in the index."""
        if self.known_segments and all(map(self.known_segments.__contains__, players)):
            return [*map(self.known_segments.__getitem__, players)]
        if len(self.sources) > 1:
            return await self._get_segments_in_shards(players)
        source = self.sources[0]
        return await cast(Shard, source.shard).get_segments(self.view[0], source.min_position, players)

    async def _get_segments_in_shards(self, players: Sequence[bytes]) -> list[str | None]:
        period, sources = self.view[0], self.sources
        players_by_shard: dict[int, list[bytes]] = defaultdict(list)
        for player in players:
            players_by_shard[self.board.get_shard_index(player.decode())].append(player)
        results = await self.await_calls(
            [
                cast(Shard, sources[shard].shard).get_segments(
                    period, sources[shard].min_position, shard_players
                )
                for shard, shard_players in players_by_shard.items()
            ]
        )
        segments = dict(zip(chain(*players_by_shard.values()), chain(*results), strict=True))
        return [segments[player] for player in players]

    async def get_keys_at_probe(self, probe: bytes, before: int, after: int) -> RankedKeys:
        return await self._merge_slices(
            await self._get_slices(self.sources, probe, before, after), before, after
        )

    async def get_keys_at_offset(self, offset: int, limit: int) -> RankedKeys:
        if offset == 0 or len(self.sources) == 1:
            return await self._merge_slices(await self._get_slices(self.sources, offset, 0, limit), 0, limit)
        probe, margin = await self._find_probe_near(offset), _OFFSET_MARGIN
        while True:
            rows = await self.get_keys_at_probe(probe, margin, margin + limit)
            end = rows.offset + len(rows.keys)
            if rows.offset <= offset and end >= min(offset + limit, rows.total):
                return rows.slice_rows(offset - rows.offset, offset - rows.offset + limit)
            # Concurrent writes changed the probe's offset during the search; retry with a wider margin.
            probe, margin = await self._find_probe_near(offset), margin * 2

    async def get_keys_around(self, players: Sequence[str], radius: int) -> list[KeysAround | None]:
        """The result for an unranked player is None.

        Near either end of the view, a range is shifted so that it still has `2 * radius + 1` keys.
        """
        row_count, results = 2 * radius + 1, await self._fetch_keys_around(players, radius)
        short_indexes = [
            index
            for index, result in enumerate(results)
            if result and len(result[0].keys) < row_count and len(result[0].keys) < result[0].total
        ]
        if short_indexes:
            wide_results = await self._fetch_keys_around(
                [players[index] for index in short_indexes], 2 * radius
            )
            for index, result in zip(short_indexes, wide_results, strict=True):
                results[index] = result and _trim_keys_around(*result, radius)
        return results

    async def _fetch_keys_around(self, players: Sequence[str], radius: int) -> list[KeysAround | None]:
        if len(self.sources) > 1:
            calls = [self._fetch_keys_around_in_shards(player, radius) for player in players]
            return await await_all(calls, self.is_remote or not self.is_indexed)
        return [
            shard_slice and (self._rank_slice(shard_slice, radius), min(shard_slice[1], radius))
            for shard_slice in await self._get_slices_around(self.sources[0], players, radius)
        ]

    async def _fetch_keys_around_in_shards(self, player: str, radius: int) -> KeysAround | None:
        home_source = self.sources[self.board.get_shard_index(player)]
        (home_slice,) = await self._get_slices_around(home_source, [player], radius)
        if home_slice is None:
            return None
        key = home_slice[3][min(home_slice[1], radius)]
        other_sources = [source for source in self.sources if source is not home_source]
        slices = [home_slice, *await self._get_slices(other_sources, key, radius, radius + 1)]
        rows = await self._merge_slices(slices, radius, radius + 1)
        return rows, bisect_left(rows.keys, key)

    def _get_slices_around(
        self, source: ShardSource, players: Sequence[str], radius: int
    ) -> Awaitable[list[Slice | None]]:
        ids = [*map(str.encode, players)]
        return source.shard.get_slices_around(
            self.view, source.min_position, ids, radius, radius + 1, self.board.tie_bytes
        )

    async def _get_slices(
        self, sources: Sequence[ShardSource], anchor: int | bytes, before: int, after: int
    ) -> list[Slice]:
        view, tie_bytes = self.view, self.board.tie_bytes
        return await self.await_calls(
            [
                source.shard.get_slice(view, source.min_position, anchor, before, after, tie_bytes)
                for source in sources
            ]
        )

    def _rank_slice(self, view_slice: Slice, before: int) -> RankedKeys:
        total, anchor, ahead_count, keys = view_slice
        offset = anchor - before if anchor > before else 0
        return RankedKeys(
            total, offset, keys, compute_ranks(keys, offset, self.board.tie_bytes, ahead_count + 1)
        )

    async def _merge_slices(self, slices: list[Slice], before: int, after: int) -> RankedKeys:
        if len(slices) == 1:
            return self._rank_slice(slices[0], before)
        total = sum(shard_slice[0] for shard_slice in slices)
        anchor = sum(shard_slice[1] for shard_slice in slices)
        merged_keys = sorted(chain.from_iterable(shard_slice[3] for shard_slice in slices))
        anchor_index = sum(min(shard_slice[1], before) for shard_slice in slices)
        keys = merged_keys[max(anchor_index - before, 0) : anchor_index + after]
        ahead_count, tie_bytes = max(anchor - before, 0), self.board.tie_bytes
        if tie_bytes and keys and ahead_count:
            ahead_count = min((await self.count_keys_before([keys[0][:tie_bytes]]))[1][0], ahead_count)
        return self._rank_slice((total, anchor, ahead_count, keys), before)

    async def _find_probe_near(self, offset: int) -> bytes:
        """Finds a key near `offset` by a search on keys, which takes a few iterations at any offset."""
        view, sources = self.view, self.sources
        sizes = await self.await_calls(
            [source.shard.count_keys_before(view, source.min_position, []) for source in sources]
        )
        low_offsets, high_offsets = [0] * len(sources), [total for total, _ in sizes]
        probe = self.board.key_format.end_probe
        while sum(low_offsets) <= offset < sum(high_offsets):
            # The hash distributes players evenly, so interpolation gives a good estimate. Probing
            # the midpoint as well guarantees that the range narrows even if the estimate is bad.
            widest_shard = max(
                range(len(sources)), key=lambda shard: high_offsets[shard] - low_offsets[shard]
            )
            source, width = sources[widest_shard], high_offsets[widest_shard] - low_offsets[widest_shard]
            estimate = width * (offset - sum(low_offsets)) // (sum(high_offsets) - sum(low_offsets))
            spread = int(width**0.5) + 1
            relative_offsets = {estimate - spread, estimate, estimate + spread, width // 2}
            offsets = sorted(
                low_offsets[widest_shard] + relative_offset
                for relative_offset in relative_offsets
                if 0 <= relative_offset < width
            )
            probes = [
                key for key in (await source.shard.get_keys_at(view, source.min_position, offsets))[1] if key
            ]
            results = await self.await_calls(
                [source.shard.count_keys_before(view, source.min_position, probes) for source in sources]
            )
            previous_span = sum(high_offsets) - sum(low_offsets)
            for index, probe in enumerate(probes):
                counts = [counts[index] for _, counts in results]
                if abs(sum(counts) - offset) <= _OFFSET_MARGIN // 2:
                    return probe
                if sum(counts) > offset:
                    high_offsets = counts
                    break
                low_offsets = counts
            if sum(high_offsets) - sum(low_offsets) >= previous_span:
                break
        return probe


def _trim_keys_around(rows: RankedKeys, player_index: int, radius: int) -> KeysAround:
    row_count = 2 * radius + 1
    start = max(0, min(player_index - radius, len(rows.keys) - row_count))
    return rows.slice_rows(start, start + row_count), player_index - start


async def await_all(calls: Sequence[Awaitable[T]], is_concurrent: bool) -> list[T]:
    """Awaits `calls` concurrently, so that they share a round trip, or else in sequence.

    Calls to a local index do not wait for anything, and tasks would cost more than they do.
    """
    if is_concurrent and len(calls) > 1:
        return await asyncio.gather(*calls)
    pending = iter(calls)
    try:
        return [await call for call in pending]
    finally:
        for call in pending:
            call.close()  # type: ignore[attr-defined]
