"""The rate limit state of one player on one board: recent submission counts and recent refusals."""

from msgspec import Struct

from toprank.problem import Problem
from toprank.rules import limits
from toprank.rules.times import SECOND

_MINUTE_SECONDS = 60
_REDELIVERY_SECONDS = 3600
_MAX_COUNTED_SECONDS = 3 * _MINUTE_SECONDS

OUT_OF_BOUNDS_DETAIL = "`score` is outside this board's `min_score` and `max_score`"
"""The message for players. It omits the bounds, which are hidden from them."""


class Refusal(Struct, array_like=True, gc=False):
    at: int
    id: str
    score: int
    code: str
    detail: str


class RateLimitState(Struct, array_like=True, gc=False):
    """This is a stored format: fields may only be added, at the end."""

    counts_by_second: dict[int, int] = {}
    """Accepted submissions per second of receipt. Counting by second bounds the size at any rate."""
    refusals: list[Refusal] = []

    def check_rate(self, received_at: int, max_per_minute: int, unit_description: str) -> None:
        """A queued score may be older than counted ones, so check every minute that contains it."""
        now = received_at // SECOND
        nearby_counts = {
            second: count
            for second, count in self.counts_by_second.items()
            if abs(now - second) <= _MINUTE_SECONDS
        }
        if sum(nearby_counts.values()) < max_per_minute:
            return
        for start in sorted({min(second, now) for second in nearby_counts}):
            if (
                sum(
                    count for second, count in nearby_counts.items() if 0 <= second - start <= _MINUTE_SECONDS
                )
                >= max_per_minute
            ):
                detail = f"the limit is {max_per_minute} {unit_description}"
                raise Problem("rate_limited", detail, start + _MINUTE_SECONDS + 1 - now)

    def record_request(self, received_at: int, *, is_queued: bool = False) -> None:
        """Count one submission. Later seconds are kept, so a delayed score cannot reset the current rate.

        With `is_queued`, earlier seconds are kept for longer, because Kafka may redeliver an older score that
        was refused.
        """
        now = received_at // SECOND
        self.counts_by_second[now] = self.counts_by_second.get(now, 0) + 1
        min_second = now - (_REDELIVERY_SECONDS if is_queued else _MINUTE_SECONDS)
        seconds = sorted(second for second in self.counts_by_second if second >= min_second)
        self.counts_by_second = {
            second: self.counts_by_second[second] for second in seconds[-_MAX_COUNTED_SECONDS:]
        }

    def record_rename(self, received_at: int) -> None:
        self.check_rate(
            received_at, limits.MAX_RENAMES_PER_MINUTE, "changes of `name` a minute by one player"
        )
        self.record_request(received_at)

    def record_refusal(self, refusal: Refusal) -> bool:
        """Return False if `refusal` repeats the previous one, so that repeats cause no store writes."""
        last = self.refusals[-1] if self.refusals else None
        is_repeat = last and (last.code, last.at // SECOND) == (refusal.code, refusal.at // SECOND)
        if last and is_repeat and (last.id == refusal.id or refusal.code in ("rate_limited", "banned")):
            return False
        self.refusals = [*self.refusals, refusal][-limits.MAX_STORED_REFUSALS :]
        return True
