"""The read path: locates a view, and reads it only if it is complete."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

from toprank.engine.catalog import BoardState
from toprank.engine.pagination import PageCursor
from toprank.engine.read.closed_periods import MISSING_PERIOD_ROW, ClosedPeriodCache
from toprank.engine.read.details import DetailsCache
from toprank.engine.read.estimate import RankEstimator
from toprank.engine.read.ranking import Ranking
from toprank.engine.read.selector import Selector, resolve_selector
from toprank.engine.read.stored_ranking import StaleRevisionError
from toprank.engine.read.view import ViewReader
from toprank.engine.responses import PeriodInfo
from toprank.engine.runtime.clock import Clock
from toprank.index.interface import IndexOperationError
from toprank.problem import Problem
from toprank.rules.period import Period, Window
from toprank.rules.times import MAX_TIME, MIN_TIME, to_datetime
from toprank.store.driver import StoreUnavailableError
from toprank.store.rows import PeriodRow, PeriodState

T = TypeVar("T")
ReadView = Callable[[ViewReader], Awaitable[T]]

_RETRIES_LEFT = (2, 1, 0)
_CLOSED_PERIOD_TIMEOUT_SECONDS = 5
_CATCH_UP_TIMEOUT_SECONDS = 0.2
"""How long the index may lag behind a closed period's revision before a read starts a repair."""
_RETRY_DELAY_SECONDS = 0.002


class Reader:
    def __init__(
        self,
        closed_periods: ClosedPeriodCache,
        details: DetailsCache,
        wait_for_repair: Callable[[BoardState], Awaitable[bool]],
        get_watermark: Callable[[], int],
        clock: Clock,
        is_index_remote: bool,
    ) -> None:
        self._closed_periods = closed_periods
        self._details = details
        self._wait_for_repair = wait_for_repair
        self._get_watermark = get_watermark
        self._clock = clock
        self._estimator = RankEstimator()
        self.is_index_remote = is_index_remote
        """Whether a call to the index is a network round trip."""

    def read(
        self,
        state: BoardState,
        selector: Selector,
        read_view: ReadView[T],
        cursor: PageCursor | None = None,
    ) -> Awaitable[T]:
        """Calls `read_view` on the selected view, more than once if the read must be retried."""
        window, period, segment = resolve_selector(state.board, selector, now := self._clock.now(), cursor)
        return self.read_period(
            state, window, period, segment, read_view, selector.revision, selector.approximate, now
        )

    async def read_period(
        self,
        state: BoardState,
        window: Window,
        period: Period,
        segment: str,
        read_view: ReadView[T],
        revision: int | None = None,
        approximate: bool = False,
        now: int | None = None,
    ) -> T:
        if window.name in state.board.record.filling_windows:
            raise Problem("index_unavailable", f"the window {window.name!r} is being filled from history")
        has_ended = (now or self._clock.now()) >= period.end
        for retries_left in _RETRIES_LEFT:
            closed_period_count = state.closed_period_count
            try:
                if is_current := not has_ended and not _may_be_closed(state, window, period):
                    view = self._build_open_view(state, window, period, segment)
                    if approximate and len(state.partitions) > 1:
                        view.estimator = self._estimator
                    outcome = await self._call_read_view(view, read_view, revision)
                # The period may have left the index during the read, and so appeared empty.
                if not is_current or (
                    state.closed_period_count != closed_period_count and _may_be_closed(state, window, period)
                ):
                    view, outcome = await self._read_ended_period(
                        state, window, period, segment, read_view, revision
                    )
            except IndexOperationError:
                if await self._wait_for_repair(state):
                    continue
                break
            if isinstance(outcome, Problem):
                # A copy, because its traceback would form a reference cycle with this frame.
                raise Problem(outcome.code, outcome.detail, outcome.retry_after_seconds)
            if view.has_all_details:
                return outcome
            if not retries_left or not view.is_store_available:
                state.version += 1  # Prevents any cache from reusing the incomplete result.
                return outcome
        raise Problem(
            "index_unavailable", f"the index of board {state.board.name!r} is being rebuilt or is unreachable"
        )

    def _build_open_view(self, state: BoardState, window: Window, period: Period, segment: str) -> ViewReader:
        ranking = Ranking(state.board, (period.id, segment), state.partitions, self.is_index_remote)
        return ViewReader(
            state, state.board, window, period, build_period_info(period.start, period.end, None), ranking
        )

    async def _call_read_view(
        self, view: ViewReader, read_view: ReadView[T], revision: int | None
    ) -> T | Problem:
        """Returns a `Problem` such as `not_ranked`, since it is valid only if the view was consistent."""
        try:
            if revision is not None:
                check_revision(revision, view.info.revision)
            result = await read_view(view)
        except Problem as problem:
            return problem.with_traceback(None)
        try:
            if view.entries:
                view.has_all_details = await self._details.populate_entries(
                    view.state, view.ranking, view.entries, view.keys
                )
        except StoreUnavailableError:
            view.has_all_details = view.is_store_available = False  # Serve the ranks without their details.
        return result

    async def _read_ended_period(
        self,
        state: BoardState,
        window: Window,
        period: Period,
        segment: str,
        read_view: ReadView[T],
        revision: int | None,
    ) -> tuple[ViewReader, T | Problem]:
        """Retries until a read sees one revision of the period throughout."""
        closed_periods, board, started_at = self._closed_periods, state.board, time.monotonic()

        async def read_ranking(row: PeriodRow, ranking: Ranking) -> tuple[ViewReader, T | Problem]:
            view = ViewReader(
                state, board, window, period, build_period_info(row.start, row.end, row.revision), ranking
            )
            return view, await self._call_read_view(view, read_view, revision)

        while (elapsed_seconds := time.monotonic() - started_at) < _CLOSED_PERIOD_TIMEOUT_SECONDS:
            # Read the watermark first, because a score that is still in flight would create the period's row.
            watermark, closed_period_count = self._get_watermark(), state.closed_period_count
            version = await closed_periods.get_version(board, period.id)
            row = version.row
            if row.state == PeriodState.EXPIRED:
                raise Problem("period_expired", "this period's standings are past the board's `keep_periods`")
            if row.state == PeriodState.OPEN:
                if state.closed_period_count == closed_period_count:
                    view = self._build_open_view(state, window, period, segment)
                    if row is MISSING_PERIOD_ROW and watermark >= window.get_deadline(period.end):
                        view.info = build_period_info(period.start, period.end, 0)  # It has no submissions.
                    outcome = await self._call_read_view(view, read_view, revision)
                    if state.closed_period_count == closed_period_count:
                        return view, outcome
                continue
            is_read_from_store = not row.is_indexed
            if row.is_indexed:
                ranking = version.build_indexed_ranking(state, segment, self.is_index_remote)
                try:
                    view, outcome = await read_ranking(row, ranking)
                    if await closed_periods.is_index_at_version(version, ranking):
                        return view, outcome
                except IndexOperationError:
                    is_catching_up = elapsed_seconds < _CATCH_UP_TIMEOUT_SECONDS and version.is_ahead_of(
                        state
                    )
                    if not (is_catching_up or row.is_stored):
                        raise
                    is_read_from_store = not is_catching_up
            if is_read_from_store and row.is_stored:
                with suppress(StaleRevisionError):
                    view, outcome = await closed_periods.read_stored_ranking(
                        board, row, segment, read_ranking
                    )
                    return view, outcome
            elif is_read_from_store:
                timeout_seconds = _CLOSED_PERIOD_TIMEOUT_SECONDS - elapsed_seconds
                await closed_periods.wait_for_ranking(board, period.id, timeout_seconds)
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
        raise Problem("index_unavailable", "this closed period is being loaded or revised")


def _may_be_closed(state: BoardState, window: Window, period: Period) -> bool:
    return period.id <= state.last_closed_periods.get(window.slot, -1)


def check_revision(expected: int | None, actual: int | None) -> None:
    if expected is not None and expected != actual:
        status = "is still open" if actual is None else f"is now at revision {actual}"
        raise Problem("revision_changed", f"`revision` is {expected}, but the period {status}")


@lru_cache(maxsize=1024)
def build_period_info(start: int, end: int, revision: int | None) -> PeriodInfo:
    """`revision` is None for an open period."""
    return PeriodInfo(
        None if start == MIN_TIME else to_datetime(start),
        None if end == MAX_TIME else to_datetime(end),
        revision is not None,
        revision,
    )
