"""Enforces the limit on the number of values that a segment has in one period."""

from collections.abc import Iterable

from toprank.engine.write.pending_score import PendingScore
from toprank.problem import Problem
from toprank.rules import limits
from toprank.store.rows import SegmentKey, SegmentValueKey
from toprank.store.session import StoreSession


class SegmentValues:
    """Valid for one transaction. Partitions that commit concurrently can exceed the limit by one group."""

    def __init__(self, session: StoreSession) -> None:
        self._session = session
        self._requested: set[SegmentValueKey] = set()
        self._existing: set[SegmentValueKey] = set()
        self._value_counts: dict[SegmentKey, int] = {}
        self.added: dict[SegmentValueKey, int] = {}
        """The ordinal of each new value."""

    def queue_reads(self, scores: Iterable[PendingScore]) -> None:
        keys = {
            (pending.board.id, period.id, name, value)
            for pending in scores
            if pending.submission.segments
            for name, value in pending.submission.segments.items()
            for _, period in pending.targets
            if period
        } - self._requested
        self._requested |= keys
        segment_keys = {key[:3] for key in keys} - self._value_counts.keys()
        self._queued_reads = (
            self._session.get_segment_values(list(keys)),
            self._session.get_segment_value_counts(list(segment_keys)),
        )

    async def load_queued(self) -> None:
        existing, value_counts = self._queued_reads
        self._existing |= await existing
        self._value_counts |= await value_counts

    def add(self, board: int, periods: list[int], segments: dict[str, str]) -> None:
        """Adds all values of a submission, or raises and adds none."""
        keys = ((board, period, name, value) for period in periods for name, value in segments.items())
        new_keys = [key for key in keys if key not in self._existing]
        for key in new_keys:
            if self._value_counts[key[:3]] >= limits.MAX_SEGMENT_VALUES:
                detail = f"`segments.{key[2]}` already has {limits.MAX_SEGMENT_VALUES} values in this period"
                raise Problem("too_many_segments", detail)
        for key in new_keys:
            self._existing.add(key)
            self.added[key] = self._value_counts[key[:3]] = self._value_counts[key[:3]] + 1
