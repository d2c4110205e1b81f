"""Reads the stored ranking of a closed period in place.

A view's directory gives the first key and the offset of each block, so a rank is a binary search in the
directory and another in one block. A player's key comes from their standing.

Everything is cached under the period's revision, so a revision needs no invalidation. Each query also reads
the revision, after the data: if that is still the expected one, so is the data.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple, NoReturn, TypeVar, cast

from toprank.engine.read.ranking import Ranking
from toprank.engine.runtime.cache import BatchLoader, GenerationalCache
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.index.interface import LookupResult, SegmentsByPlayer, Slice, StaleReaderError
from toprank.rules.board import Board, get_board_id
from toprank.rules.feed import View
from toprank.rules.fold import Standing
from toprank.store.rows import BlockKey, PartitionView, PeriodRow, StandingKey
from toprank.store.session import StoreSession
from toprank.store.sorted_keys import SortedKeys

K = TypeVar("K")
T = TypeVar("T")

_DIRECTORY_CACHE_BYTES = 12 * 1024 * 1024
_BLOCK_CACHE_BYTES = 20 * 1024 * 1024
_STANDING_CACHE_BYTES = 8 * 1024 * 1024
_ENTRY_OVERHEAD_BYTES = 500
_BLOCKS_PER_READ = 128


class StaleRevisionError(StaleReaderError):
    """The period's stored ranking is no longer at the revision that the caller expected."""


class _Directory(NamedTuple):
    first_keys: SortedKeys
    offsets: Sequence[int]
    """The offset of each block's first key, and then the size of the view."""


class _PlayerEntry(NamedTuple):
    columns: tuple[int, ...] = ()
    at: int = 0
    segments: Sequence[str] = ()


_UNRANKED = _PlayerEntry()


class RankingCache:
    """Keys start with a revision. The value is `()` if the period is no longer at that revision."""

    def __init__(self, open_session: Callable[[], StoreSession], tasks: BackgroundTasks) -> None:
        self._open_session = open_session
        self.directories: BatchLoader[tuple[int, PartitionView], _Directory | tuple[()]] = BatchLoader(
            self._fetch_directories, (), GenerationalCache(_DIRECTORY_CACHE_BYTES, _estimate_bytes), tasks
        )
        self.blocks: BatchLoader[tuple[int, BlockKey], SortedKeys | tuple[()]] = BatchLoader(
            self._fetch_blocks, (), GenerationalCache(_BLOCK_CACHE_BYTES, _estimate_bytes), tasks
        )
        self.players: BatchLoader[tuple[int, StandingKey], _PlayerEntry | tuple[()]] = BatchLoader(
            self._fetch_players, (), GenerationalCache(_STANDING_CACHE_BYTES, _estimate_bytes), tasks
        )

    def build_ranking(self, board: Board, row: PeriodRow, segment: str) -> Ranking:
        shards = [StoredShard(self, board, partition, row.revision) for partition in board.partitions]
        return Ranking(board, (row.id, segment), shards, is_remote=False, is_indexed=False)

    def clear(self) -> None:
        for loader in (self.directories, self.blocks, self.players):
            loader.clear()

    async def _fetch_directories(
        self, keys: list[tuple[int, PartitionView]]
    ) -> dict[tuple[int, PartitionView], _Directory]:
        session = self._open_session()
        reads = {view: session.get_ranking_directory(view) for _, view in keys}
        directories = {}
        for revision, view in await _filter_current(session, keys, lambda view: view[:2]):
            first_keys, key_counts = await reads[view]
            offsets = array("q", accumulate(key_counts, initial=0))
            directories[revision, view] = _Directory(SortedKeys(first_keys), offsets)
        return directories

    async def _fetch_blocks(self, keys: list[tuple[int, BlockKey]]) -> dict[tuple[int, BlockKey], SortedKeys]:
        session = self._open_session()
        read = session.get_ranking_blocks([block_key for _, block_key in keys])
        current_keys = await _filter_current(session, keys, lambda block_key: block_key[0][:2])
        blocks = await read
        return {key: SortedKeys.decode(blocks[key[1]]) for key in current_keys}

    async def _fetch_players(
        self, keys: list[tuple[int, StandingKey]]
    ) -> dict[tuple[int, StandingKey], _PlayerEntry]:
        session = self._open_session()
        read = session.get_standings([standing_key for _, standing_key in keys])
        current_keys = await _filter_current(session, keys, lambda standing_key: standing_key[::2])
        standings = await read
        return {key: _build_player_entry(standings.get(key[1])) for key in current_keys}


class StoredShard:
    """A `ShardReader` for one partition at one revision, and its own `ShardSource`.

    Unlike an index, it suspends on a cache miss. Any call may raise `StaleRevisionError`.
    """

    __slots__ = ("_board", "_cache", "_partition", "_revision")

    min_position = 0

    def __init__(self, cache: RankingCache, board: Board, partition: int, revision: int) -> None:
        self._cache = cache
        self._board = board
        self._partition = partition
        self._revision = revision

    @property
    def shard(self) -> "StoredShard":
        return self

    async def find_players(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        tie_bytes: int,
        known_segments: SegmentsByPlayer | None = None,
    ) -> LookupResult:
        keys = await self._get_player_keys(view, players)
        size, counts = await self.count_keys_before(view, 0, [key[: tie_bytes or None] for key in keys])
        return size, keys, counts

    async def count_keys_before(
        self, view: View, min_position: int, probes: Sequence[bytes]
    ) -> tuple[int, list[int]]:
        directory = await self._get_directory(view)
        if len(probes) == 1:  # A fast path for rank reads.
            return directory.offsets[-1], [await self._count_before(view, directory, probes[0])]
        counts = []
        for start in range(0, len(probes), _BLOCKS_PER_READ):
            chunk = probes[start : start + _BLOCKS_PER_READ]
            indexes = [directory.first_keys.count_before(probe) - 1 for probe in chunk]
            blocks = await self._get_blocks(view, directory, {index for index in indexes if index >= 0})
            counts += [
                directory.offsets[index] + blocks[index].count_before(probe) if index >= 0 else 0
                for index, probe in zip(indexes, chunk, strict=True)
            ]
        return directory.offsets[-1], counts

    async def get_keys_at(
        self, view: View, min_position: int, offsets: Sequence[int]
    ) -> tuple[int, list[bytes]]:
        directory = await self._get_directory(view)
        keys = [b"".join(await self._get_range(view, directory, offset, offset + 1)) for offset in offsets]
        return directory.offsets[-1], keys

    async def get_slice(
        self,
        view: View,
        min_position: int,
        anchor: int | bytes,
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> Slice:
        directory = await self._get_directory(view)
        size = directory.offsets[-1]
        if isinstance(anchor, int):
            offset = min(anchor, size)
        else:
            offset = await self._count_before(view, directory, anchor)
        ahead_count = max(offset - before_count, 0)
        keys = await self._get_range(view, directory, ahead_count, offset + after_count)
        if keys and tie_bytes:
            ahead_count = await self._count_before(view, directory, keys[0][:tie_bytes])
        return size, offset, ahead_count if keys else 0, keys

    async def get_slices_around(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> list[Slice | None]:
        keys = await self._get_player_keys(view, players)
        await self.count_keys_before(view, 0, keys)  # Loads their blocks with one query.
        return [
            await self.get_slice(view, 0, key, before_count, after_count, tie_bytes) if key else None
            for key in keys
        ]

    async def _get_player_keys(self, view: View, players: Sequence[bytes]) -> list[bytes]:
        (period, segment), pack_key = view, self._board.key_format.pack
        entries = await self._cache.players.get(
            [(self._revision, (self._partition, player.decode(), period)) for player in players]
        )
        return [
            pack_key(entry.columns, entry.at, player) if segment in entry.segments else b""
            for player, entry in zip(players, _require_current(entries), strict=True)
        ]

    async def _get_directory(self, view: View) -> _Directory:
        directory = await self._cache.directories.get_one((self._revision, (self._partition, *view)))
        return directory or _raise_stale_revision()

    async def _count_before(self, view: View, directory: _Directory, probe: bytes) -> int:
        index = directory.first_keys.count_before(probe) - 1
        if index < 0:
            return 0
        block_key = ((self._partition, *view), directory.first_keys.array.item(index))
        block = await self._cache.blocks.get_one((self._revision, block_key)) or _raise_stale_revision()
        return directory.offsets[index] + block.count_before(probe)

    async def _get_blocks(
        self, view: View, directory: _Directory, indexes: Collection[int]
    ) -> dict[int, SortedKeys]:
        partition_view, get_first_key = (self._partition, *view), directory.first_keys.array.item
        blocks = await self._cache.blocks.get(
            [(self._revision, (partition_view, get_first_key(index))) for index in indexes]
        )
        return dict(zip(indexes, _require_current(blocks), strict=True))

    async def _get_range(self, view: View, directory: _Directory, start: int, stop: int) -> list[bytes]:
        offsets = directory.offsets
        stop = min(stop, offsets[-1])
        if start >= stop:
            return []
        indexes = range(bisect_right(offsets, start) - 1, bisect_right(offsets, stop - 1))
        keys = []
        for index, block in (await self._get_blocks(view, directory, indexes)).items():
            keys += block.get_range(max(start - offsets[index], 0), stop - offsets[index])
        return keys


async def _filter_current(
    session: StoreSession, keys: list[tuple[int, K]], get_ranking: Callable[[K], tuple[int, int]]
) -> list[tuple[int, K]]:
    """Returns the keys whose revision is current. `get_ranking` returns a key's partition and period."""
    rankings = [get_ranking(key) for _, key in keys]
    period_keys = [(get_board_id(partition), period) for partition, period in rankings]
    revisions = {(row.board, row.id): row.revision for row in await session.get_periods(set(period_keys))}
    return [key for key, period in zip(keys, period_keys, strict=True) if revisions.get(period) == key[0]]


def _raise_stale_revision() -> NoReturn:
    raise StaleRevisionError("the period was revised during the read")


def _require_current(values: list[T | tuple[()]]) -> list[T]:
    return cast(list[T], values) if all(values) else _raise_stale_revision()


def _build_player_entry(standing: Standing | None) -> _PlayerEntry:
    return (
        _PlayerEntry(standing.columns, standing.at, standing.list_view_segments()) if standing else _UNRANKED
    )


def _estimate_bytes(value: object) -> int:
    if isinstance(value, _Directory):
        return _estimate_bytes(value.first_keys) + 8 * len(value.offsets)
    return _ENTRY_OVERHEAD_BYTES + (value.array.nbytes if isinstance(value, SortedKeys) else 0)
