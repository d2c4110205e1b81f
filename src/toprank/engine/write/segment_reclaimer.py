"""Deletes segment values that no standing uses, so that a full segment accepts new values.

Counting the players of each value would slow every write. Instead, a value is flagged when a player leaves
it, and flagged values are checked against the index only when the segment is full.
"""

import asyncio

from toprank.engine.catalog import BoardState
from toprank.engine.read.ranking import await_all
from toprank.engine.read.reader import Reader
from toprank.engine.transaction_manager import TransactionManager
from toprank.rules.period import Period
from toprank.store import Store

_VALUES_PER_CHECK = 200


class SegmentReclaimer:
    def __init__(self, store: Store, transactions: TransactionManager, reader: Reader) -> None:
        self._store = store
        self._transactions = transactions
        self._reader = reader
        self._lock = asyncio.Lock()

    async def reclaim(self, state: BoardState, period: Period, segment: str, required_count: int) -> None:
        """Stops when `required_count` values are deleted or no flagged value remains."""
        async with self._lock:  # Concurrent requests would each check the same values.
            await self._reclaim(state, period, segment, required_count)

    async def _reclaim(self, state: BoardState, period: Period, segment: str, required_count: int) -> None:
        key, window = (state.board.id, period.id, segment), state.board.get_window_by_period(period.id)

        async def count_players(value: str) -> int:
            total, _ = await self._reader.read_period(
                state, window, period, f"{segment}:{value}", lambda view: view.ranking.count_keys_before([])
            )
            return total

        after = ""
        while required_count > 0 and (
            values := await self._store.read().list_maybe_unused_segment_values(key, after, _VALUES_PER_CHECK)
        ):
            await self._transactions.catch_up()
            counts = await await_all(list(map(count_players, values)), self._reader.is_index_remote)
            used = [(*key, value) for value, count in zip(values, counts, strict=True) if count]
            unused = [(*key, value) for value, count in zip(values, counts, strict=True) if not count]
            async with self._transactions.begin() as transaction:
                if await transaction.lock_board(state.board) is None:
                    return
                transaction.session.flag_segment_values(used, maybe_unused=False)
                transaction.session.delete_and_recount_segment_values(unused)
            after, required_count = values[-1], required_count - len(unused)
