"""Decides which periods accept a score."""

from collections.abc import Sequence

from msgspec import Struct

from toprank.engine.transaction import Transaction
from toprank.engine.write.pending_score import PendingScore
from toprank.problem import Problem
from toprank.rules.board import Target
from toprank.rules.period import Period
from toprank.rules.submission import Submission
from toprank.rules.times import format_time
from toprank.store.rows import PeriodState


class _Decision(Struct, gc=False):
    targets: Sequence[Target]
    deadline: int
    periods: list[int]


class OpenPeriods:
    """Valid for one transaction, which must have loaded the periods that its scores target."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._used: set[tuple[int, Period]] = set()
        self._last_decisions: dict[int, _Decision] = {}
        """By partition. Nearly all scores have the same targets as the previous one, and skip the checks."""

    def assign(self, pending: PendingScore) -> list[Period]:
        """Sets the periods of the submission. Returns those to pass to `use` if the score is admitted."""
        last = self._last_decisions.get(pending.partition)
        if last and last.targets is pending.targets and pending.received_at < last.deadline:
            pending.submission.periods = last.periods
            return []
        periods, missed_windows = [], []
        for window, period in pending.targets:
            if period and self._is_open(pending, period.id, window.get_deadline(period.end)):
                periods.append(period)
            else:
                missed_windows.append(window.name)
        if not periods:
            at, names = format_time(pending.submission.at), ", ".join(missed_windows)
            raise Problem("period_closed", f"`at` is {at}, and no period of {names} is open for that time")
        pending.missed_windows = missed_windows or None
        pending.submission.periods = [period.id for period in periods]
        return periods

    def use(self, pending: PendingScore, periods: list[Period]) -> None:
        partition = pending.partition
        deadlines = [
            pending.board.get_window_by_period(period.id).get_deadline(period.end) for period in periods
        ]
        for period, deadline in zip(periods, deadlines, strict=True):
            if (partition, period) not in self._used:
                self._used.add((partition, period))
                self._transaction.use_period(partition, period, is_backfilled=pending.received_at >= deadline)
        if not pending.missed_windows and not pending.origin.backfill:
            self._last_decisions[partition] = _Decision(
                pending.targets, min(deadlines), pending.submission.periods
            )

    def find_replaceable(self, pending: PendingScore, earlier: Submission) -> set[int]:
        """Returns the periods in which `pending` replaces `earlier`. A closed period keeps its version."""
        board, rows = pending.board, self._transaction.periods
        return {
            period
            for period in earlier.get_periods()
            if self._is_open(
                pending, period, board.get_window_by_period(period).get_deadline(rows[board.id, period].end)
            )
        }

    def _is_open(self, pending: PendingScore, period: int, deadline: int) -> bool:
        row = self._transaction.periods.get((pending.board.id, period))
        if pending.origin.backfill:
            return row is None or row.state != PeriodState.EXPIRED
        return pending.received_at < deadline and (row is None or row.state == PeriodState.OPEN)
