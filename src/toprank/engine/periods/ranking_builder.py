"""Moves the rankings of closed periods through `RankingState`, from the index to the store.

Each step is one bounded transaction. The progress is in the period's row and in the blocks already written,
so any server can continue, also after a crash. It is not a `Job`, because the many small periods that close
together must share transactions.

A missing ranking is first loaded into the index through the feed, since the index does the sorting.
"""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from toprank.engine.catalog import UNREACHABLE_POSITION, BoardState, Catalog, Partition
from toprank.engine.replication.follower import Follower
from toprank.engine.replication.replay import build_changes
from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.engine.transaction import Transaction
from toprank.engine.transaction_manager import TransactionManager
from toprank.index.interface import IndexOperationError, StaleIndexError
from toprank.problem import Problem
from toprank.rules.board import Board
from toprank.rules.feed import REVISION_SEGMENT
from toprank.rules.key import build_successor_probe
from toprank.rules.times import MAX_TIME, SECOND
from toprank.store import Store
from toprank.store.ranking_blocks import KEYS_PER_BLOCK, append_keys, get_last_entries, purge_blocks
from toprank.store.rows import PeriodKey, PeriodRow, PeriodState, RankingState

_MAX_INDEX_RETENTION = 3600 * SECOND
_BACKFILL_INDEX_RETENTION = 60 * SECOND
_BACKFILL_IDLE_TIME = 5 * SECOND
"""A backfilled period is stored only after this long without a revision, as updating blocks is slow."""

_PERIODS_PER_STEP = 50
_KEYS_PER_STEP = 4096
_STEPS_PER_BATCH = 32
_VIEW_COST_IN_KEYS = 32
_MAX_REQUESTED_RANKINGS = 250

_MISSING_STATES = (RankingState.MISSING, RankingState.LOADING)

_get_progress = attrgetter("state", "ranking_state", "next_shard")

_ShardStep = Callable[
    [Transaction, Board, Partition, PeriodRow, int], Awaitable[tuple[PeriodRow, int | None]]
]
"""Processes about the given number of keys of one period in a locked partition.

Returns the new row, and the number of keys processed or None if the shard is unfinished.
"""


class _ViewListing(NamedTuple):
    """The sorted segments of each period in a partition's index at `position`."""

    partition: Partition
    position: int
    revision: tuple[int, int]
    """A period and its revision. Its segments are also valid at later positions."""
    segments: dict[int, list[str]]


def _is_old_backfill(row: PeriodRow, now: int) -> bool:
    """An import can create hundreds of these. A window's previous period is excluded, as it is read most."""
    return bool(row.backfilled) and now - row.end >= row.end - row.start


def get_index_retention(row: PeriodRow, now: int) -> int:
    """Returns how long a period stays in the index after it closes, in microseconds."""
    if _is_old_backfill(row, now):
        return _BACKFILL_INDEX_RETENTION
    return min((row.end - row.start) // 4, _MAX_INDEX_RETENTION)


class RankingBuilder:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        transactions: TransactionManager,
        follower: Follower,
        clock: Clock,
        tasks: BackgroundTasks,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._transactions = transactions
        self._follower = follower
        self._clock = clock
        self._tasks = tasks
        self._build_lock = asyncio.Lock()
        self._request_semaphore = asyncio.Semaphore(2)
        self._requests: dict[PeriodKey, asyncio.Task[None]] = {}
        self._listing: _ViewListing | None = None

    async def build_due_rankings(self) -> None:
        async with self._build_lock:
            while await self._advance_due_rankings():
                pass
            self._listing = None

    async def request_ranking(self, board_name: str, period: int) -> None:
        """Loads a missing ranking ahead of the others. The load continues if the caller is cancelled."""
        key = (self._catalog.get_state(board_name).board.id, period)
        if key not in self._requests:
            if len(self._requests) >= _MAX_REQUESTED_RANKINGS:
                raise Problem("overloaded", f"{len(self._requests)} closed periods are waiting to be loaded")
            self._requests[key] = self._tasks.start(self._load_requested_ranking(board_name, key))
        await asyncio.shield(self._requests[key])

    async def _load_requested_ranking(self, board_name: str, key: PeriodKey) -> None:
        try:
            async with self._request_semaphore:
                while rows := [
                    row
                    for row in await self._store.read().get_periods([key])
                    if row.state == PeriodState.CLOSED and row.ranking_state in _MISSING_STATES
                ]:
                    states = {key[0]: self._catalog.get_state(board_name)}
                    if states[key[0]].board.id != key[0]:
                        return
                    await self._run_step(states, rows, _load_shard)
        finally:
            del self._requests[key]

    async def _advance_due_rankings(self) -> bool:
        """Advances one batch of periods, preferring work that frees memory. Returns whether any advanced."""
        now, list_pending = self._clock.now(), self._store.read().list_pending_rankings
        idle_since = now - _BACKFILL_IDLE_TIME
        reads = [
            list_pending(RankingState.RETAINED, _PERIODS_PER_STEP, indexed_until=now),
            list_pending(RankingState.STORING, _PERIODS_PER_STEP, indexed_until=MAX_TIME),
            list_pending(
                RankingState.INDEXED, _PERIODS_PER_STEP, backfilled_by=idle_since, indexed_until=now
            ),
            list_pending(RankingState.LOADING, _PERIODS_PER_STEP, indexed_until=MAX_TIME),
            list_pending(RankingState.MISSING, _PERIODS_PER_STEP, backfilled_by=idle_since),
        ]
        batches = [await read for read in reads]
        if not any(batches):
            return False
        board_ids = {row.board for rows in batches for row in rows}
        states = {
            state.board.id: state for state in self._catalog.boards.values() if state.board.id in board_ids
        }
        retained, storing, indexed, loading, missing = (
            [row for row in rows if row.board in states] for rows in batches
        )
        # A long import must not hold its periods in memory, nor be slowed by updates to their blocks.
        backfilling = [row for row in indexed if row.backfilled and row.revised_at > idle_since]
        if retained or backfilling:
            await self._drop_periods(states, retained + backfilling)
            return True
        for rows in (storing, indexed):
            if readable_rows := [row for row in rows if not states[row.board].is_repairing]:
                return await self._run_throttled_steps(states, readable_rows, self._store_shard)
        if storing or indexed:
            return False  # Loading more periods would only add to those that wait in memory.
        if (loading or missing) and not self._requests:
            return await self._run_throttled_steps(states, loading or missing, _load_shard)
        return False

    async def _drop_periods(self, states: dict[int, BoardState], rows: Sequence[PeriodRow]) -> None:
        async with self._transactions.begin() as transaction:
            partitions = {partition for row in rows for partition in states[row.board].board.partitions}
            for row in sorted(await _lock_unchanged_periods(transaction, partitions, rows)):
                new_state = RankingState.STORED if row.is_stored else RankingState.MISSING
                transaction.drop_ranking(states[row.board].board, row, new_state)

    async def _run_throttled_steps(
        self, states: dict[int, BoardState], rows: Sequence[PeriodRow], step: _ShardStep
    ) -> bool:
        """Runs a step, and continues alone with a shard that it left unfinished. Returns False on failure."""
        for _ in range(_STEPS_PER_BATCH):
            started_at = time.monotonic()
            try:
                rows = await self._run_step(states, rows, step)
            except IndexOperationError:
                for state in {states[row.board] for row in rows}:
                    await self._follower.repairer.wait_for_repair(state)
                return False
            await asyncio.sleep(time.monotonic() - started_at)  # Writers get the locks half of the time.
            if not rows:
                break
        return True

    async def _run_step(
        self, states: dict[int, BoardState], rows: Sequence[PeriodRow], step: _ShardStep
    ) -> list[PeriodRow]:
        """Advances the next shard of as many `rows` as fit. Returns the row of a shard left unfinished."""
        partitions = {row[:2]: states[row.board].partitions[row.next_shard] for row in rows}
        capacity, new_rows, unfinished_rows = _KEYS_PER_STEP, [], []
        async with self._transactions.begin() as transaction:
            partition_ids = {partition.id for partition in partitions.values()}
            for row in await _lock_unchanged_periods(transaction, partition_ids, rows):
                partition = partitions[row[:2]]
                board = await transaction.load_current_board(partition.state.board)
                assert board is not None, "deleting a board also deletes its periods"
                new_row, cost = await step(transaction, board, partition, row, capacity)
                if cost is None:
                    unfinished_rows.append(new_row)
                    break
                new_rows.append(_finish_shard(transaction, partition, new_row))
                if (capacity := capacity - cost) <= 0:
                    break
            for row in sorted(new_rows + unfinished_rows):  # Writers lock period rows in this order too.
                transaction.session.save_ranking_state(row)
        return unfinished_rows

    async def _store_shard(
        self, transaction: Transaction, board: Board, partition: Partition, row: PeriodRow, capacity: int
    ) -> tuple[PeriodRow, int | None]:
        # The lock blocks writes, so the index at `position` matches the standings.
        position = transaction.partitions[partition.id].position
        if partition.log_position.position < position:
            await self._follower.catch_up_feed(partition)
        if partition.min_position == UNREACHABLE_POSITION:
            raise StaleIndexError(f"the index of partition {partition.id} has not been validated")
        last_segment, last_key = "", b""
        if row.ranking_state == RankingState.STORING:
            ((last_segment, last_key),) = (
                await get_last_entries(transaction.session, [(partition.id, row.id)])
            ).values()
        row, cost = row._replace(ranking_state=RankingState.STORING), 0
        segments = [""]
        if board.definition.segments:
            segments = await self._list_segments(partition, row, position)
        for segment in islice(segments, bisect_left(segments, last_segment), None):
            anchor = build_successor_probe(last_key) if segment == last_segment and last_key else 0
            limit = max(capacity - cost, KEYS_PER_BLOCK)
            *_, keys = await partition.shard.get_slice((row.id, segment), position, anchor, 0, limit, 0)
            append_keys(transaction.session, (partition.id, row.id, segment), keys)
            cost += len(keys) + _VIEW_COST_IN_KEYS
            if len(keys) == limit or (keys and cost >= capacity):
                return row, None
        return row, cost

    async def _list_segments(self, partition: Partition, row: PeriodRow, position: int) -> list[str]:
        """Listing a partition's views is slow, so the last listing is reused while it is valid for `row`."""
        listing = self._listing
        if not (
            listing
            and listing.partition is partition
            and (listing.position == position or listing.revision == (row.id, row.revision))
        ):
            view_sizes = await partition.shard.get_view_sizes()
            # `get_view_sizes` does not fail if the partition is missing, but a read does.
            size, _ = await partition.shard.count_keys_before((row.id, ""), position, [])
            if size != view_sizes.get((row.id, ""), 0):
                raise StaleIndexError(f"partition {partition.id} was missing while its views were listed")
            segments = defaultdict(list)
            for period, segment in sorted(view_sizes):
                if segment != REVISION_SEGMENT:
                    segments[period].append(segment)
            listing = _ViewListing(partition, position, (row.id, row.revision), segments)
        self._listing = listing._replace(revision=(row.id, row.revision))
        return listing.segments.get(row.id, [])


async def _load_shard(
    transaction: Transaction, board: Board, partition: Partition, row: PeriodRow, capacity: int
) -> tuple[PeriodRow, int | None]:
    session, row = transaction.session, row._replace(ranking_state=RankingState.LOADING)
    if not await purge_blocks(session, partition.id, range(row.id, row.id + 1)):  # Left by a repair.
        return row, None
    after = (row.next_entered, row.next_player)
    entered, players, standings = await session.scan_standings(partition.id, row.id, after, capacity)
    transaction.get_commit(partition.id).step.changes.extend(build_changes(board, row.id, players, standings))
    if len(players) == capacity:
        return row._replace(next_entered=entered[-1], next_player=players[-1]), None
    return row, len(players) + _VIEW_COST_IN_KEYS


def _finish_shard(transaction: Transaction, partition: Partition, row: PeriodRow) -> PeriodRow:
    if partition is not partition.state.partitions[-1]:
        return row.move_to(row.ranking_state, row.next_shard + 1)
    if row.ranking_state == RankingState.LOADING:
        transaction.get_commit(partition.id).periods.append(row.id)
        return row.move_to(RankingState.STORING)._replace(indexed_until=0)
    indexed_until = 0 if _is_old_backfill(row, transaction.now) else row.indexed_until
    return row.move_to(RankingState.RETAINED)._replace(indexed_until=indexed_until)


async def _lock_unchanged_periods(
    transaction: Transaction, partitions: Collection[int], rows: Sequence[PeriodRow]
) -> list[PeriodRow]:
    """Returns the current version of `rows`, except those that moved to another state or shard meanwhile."""
    await transaction.lock(partitions)
    current_rows = {row[:2]: row for row in await transaction.session.get_periods([row[:2] for row in rows])}
    return [
        current
        for row in rows
        if (current := current_rows.get(row[:2])) and _get_progress(current) == _get_progress(row)
    ]
