"""Folds a player's submissions in one period into a standing.

The result does not depend on the order of arrival. If two submissions have the same `at`, the better score is
treated as the later one. Remaining ties go to the greater metadata or segment value, in byte order.
"""

from collections.abc import Callable, Iterable
from itertools import repeat
from operator import add, sub

from msgspec import Struct
from msgspec.structs import replace

from toprank.problem import Problem
from toprank.rules.board import Board
from toprank.rules.key import Columns
from toprank.rules.score import MAX_INT64, MIN_INT64
from toprank.rules.submission import Submission, SubmissionStatus


class Standing(Struct, array_like=True, omit_defaults=True, frozen=True, gc=False):
    """This is a stored format: fields may only be added, at the end."""

    columns: Columns
    at: int
    """The time at which the player reached `columns`."""
    metadata: bytes = b""
    latest_at: int | None = None
    """For `sum`, the `at` of the submission that set `metadata`. For `latest`, the newest `at`."""
    segments: dict[str, tuple[int, str]] | None = None
    """For each segment name, the `at` of the newest submission that set it, and its value."""
    differed_at: int | None = None
    """For `latest`, the `at` of the newest submission whose columns differ from `columns`."""
    has_only_zeros: bool = False
    """For `sum`, whether all columns of all submissions so far were zero."""

    def get_segment_values(self) -> dict[str, str] | None:
        return {name: value for name, (_, value) in self.segments.items()} if self.segments else None

    def list_view_segments(self) -> list[str]:
        """List the segment of each view that contains this standing, including "" for all players."""
        if not self.segments:
            return [""]
        return ["", *(f"{name}:{value}" for name, (_, value) in self.segments.items())]


def fold_submission(board: Board, standing: Standing | None, submission: Submission) -> Standing | None:
    """Return `standing` updated with `submission`, or None if that requires the player's full history."""
    folded = _FOLD_BY_OPERATOR[board.definition.operator](board, standing, submission)
    if folded is None or not submission.segments:
        return folded
    segments = dict(folded.segments or {})
    for name, value in submission.segments.items():
        timed_value = (submission.at, value)
        segments[name] = max(timed_value, segments.get(name, timed_value))
    return replace(folded, segments=segments)


def fold_history(board: Board, history: Iterable[Submission]) -> dict[int, Standing]:
    """Compute one player's standing in every period, from their full history."""
    versions = _list_counted_versions(history)
    versions.sort(key=lambda submission: submission.at)
    standings: dict[int, Standing] = {}
    for submission in versions:
        for period in submission.periods:
            folded = fold_submission(board, standings.get(period), submission)
            assert folded is not None, "a fold in order of `at` never requires the full history"
            standings[period] = folded
    return standings


class OverflowCheck:
    """Checks whether a change to one player's history would overflow a sum, without refolding the history."""

    def __init__(self, board: Board, history: Iterable[Submission]) -> None:
        self._board = board
        self.totals: dict[int, Columns] = {}
        self._accumulate(self.totals, history, add)

    def check_change(self, old: Submission | None, new: Submission) -> dict[int, Columns]:
        """Return the `totals` that change if `new` replaces `old`. Raise `Problem` if one overflows."""
        totals: dict[int, Columns] = {}
        self._accumulate(totals, [old] if old else [], sub)
        self._accumulate(totals, [new], add)
        for period, columns in totals.items():
            check_overflow(self._board, period, columns)
        return totals

    def _accumulate(
        self, totals: dict[int, Columns], rows: Iterable[Submission], operation: Callable[[int, int], int]
    ) -> None:
        for version in _list_counted_versions(rows) if self._board.definition.operator == "sum" else ():
            for period in version.periods:
                columns = totals.get(period) or self.totals.get(period) or repeat(0)
                totals[period] = tuple(map(operation, columns, version.columns))


def check_overflow(board: Board, period: int, columns: Columns) -> None:
    for value in columns:
        if not MIN_INT64 <= value <= MAX_INT64:
            window = board.get_window_by_period(period).name
            raise Problem(
                "overflow", f"the sum of `score` or a tiebreaker in {window!r} would not fit 64 bits"
            )


def _list_counted_versions(rows: Iterable[Submission]) -> list[Submission]:
    return [
        version
        for row in rows
        for version in row.list_versions()
        if version.status == SubmissionStatus.ACCEPTED
    ]


def _fold_best(board: Board, standing: Standing | None, new: Submission) -> Standing:
    if standing is None:
        return Standing(new.columns, new.at, new.metadata)
    if new.columns == standing.columns:
        is_better = (new.at, standing.metadata) < (standing.at, new.metadata)
    else:
        is_better = board.key_format.is_better(new.columns, standing.columns)
    return Standing(new.columns, new.at, new.metadata, None, standing.segments) if is_better else standing


def _fold_sum(board: Board, standing: Standing | None, new: Submission) -> Standing:
    is_zero = not any(new.columns)
    if standing is None:
        return Standing(
            new.columns, new.at, new.metadata, new.at if new.metadata else None, has_only_zeros=is_zero
        )
    # `at` is that of the last non-zero submission, or of the first submission if all are zero.
    if is_zero:
        at = min(standing.at, new.at) if standing.has_only_zeros else standing.at
    else:
        at = new.at if standing.has_only_zeros or new.at > standing.at else standing.at
    metadata, metadata_at = standing.metadata, standing.latest_at
    if new.metadata and (metadata_at is None or (new.at, new.metadata) > (metadata_at, metadata)):
        metadata, metadata_at = new.metadata, new.at
    columns = tuple(map(add, standing.columns, new.columns))
    return Standing(
        columns, at, metadata, metadata_at, standing.segments, None, is_zero and standing.has_only_zeros
    )


def _fold_latest(board: Board, standing: Standing | None, new: Submission) -> Standing | None:
    """Repeating a score must not lower the rank, so `at` is the start of the last run of equal scores."""
    if standing is None:
        return Standing(new.columns, new.at, new.metadata, new.at)
    latest_at, differed_at = standing.latest_at, standing.differed_at
    assert latest_at is not None
    if new.columns == standing.columns:
        if (new.at, new.metadata) >= (latest_at, standing.metadata):
            return replace(standing, metadata=new.metadata, latest_at=new.at)
        if differed_at is None or new.at > differed_at:
            return replace(standing, at=min(standing.at, new.at))
        return None if new.at == differed_at < standing.at else standing
    if new.at > latest_at or (
        new.at == latest_at and board.key_format.is_better(new.columns, standing.columns)
    ):
        return Standing(new.columns, new.at, new.metadata, new.at, standing.segments, latest_at)
    if new.at == latest_at:
        return replace(standing, at=latest_at, differed_at=latest_at)
    if new.at >= standing.at:
        # `new` splits the run of equal scores; only the history has the start of the second part.
        return None
    return replace(standing, differed_at=new.at if differed_at is None else max(differed_at, new.at))


_FOLD_BY_OPERATOR = {"best": _fold_best, "sum": _fold_sum, "latest": _fold_latest}
