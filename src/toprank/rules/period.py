"""Windows and their periods, in a board's time zone."""

from bisect import bisect_right
from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim

from toprank.problem import build_field_error
from toprank.rules.times import (
    CALENDAR_RANGE,
    MAX_TIME,
    MIN_TIME,
    SECOND,
    format_time,
    to_datetime,
    to_microseconds,
)

SLOT_COUNT = 64
"""A period id is `number * SLOT_COUNT + slot`, where `slot` identifies the window within its board."""

_MAX_CACHED_INTERVALS = 4096
_DAY = 86_400 * SECOND
_NUMBERS_PER_MINUTE = 2048
"""Large enough to number every repeated minute when a clock is set back by a full day."""


class Period(NamedTuple):
    id: int
    start: int
    end: int


class Schedule:
    """A cron expression in a time zone. Evaluating it takes about 100 µs, so intervals are cached."""

    def __init__(self, cron: str, timezone: str) -> None:
        self._cron = cron
        self._zone = ZoneInfo(timezone)
        # As in cron, a repeated time fires twice only if the minute or the hour is a wildcard.
        self._fires_on_repeated_times = any(field.startswith("*") for field in cron.split()[:2])
        self._interval_starts: list[int] = []
        self._intervals: list[tuple[int, int, int]] = []

    def get_interval(self, at: int) -> tuple[int, int, int]:
        """Return the number, start and end of the interval between two firings that contains `at`."""
        index = bisect_right(self._interval_starts, at)
        if index and at < self._intervals[index - 1][2]:
            return self._intervals[index - 1]
        try:
            start, end = self._find_adjacent_firings(at)
        except StopIteration:
            raise build_field_error(
                "cron", f"{self._cron!r} does not fire within 50 years of {format_time(at)}"
            ) from None
        interval = (self._get_interval_number(start), start, end)
        if len(self._interval_starts) >= _MAX_CACHED_INTERVALS:
            self._interval_starts, self._intervals, index = [], [], 0
        self._interval_starts.insert(index, interval[1])
        self._intervals.insert(index, interval)
        return interval

    def _find_adjacent_firings(self, at: int) -> tuple[int, int]:
        # With a time zone, cronsim can loop forever at a UTC offset transition. It therefore iterates over
        # naive wall times, with a margin on both sides for firings that a nearby transition reorders.
        offsets = [self._get_utc_offset(at + days * _DAY) for days in (-1, 0, 1)]
        margin = max(offsets) - min(offsets)
        local_time = self._to_local_time(at).replace(tzinfo=None, microsecond=0)
        wall_time = next(CronSim(self._cron, local_time - margin, reverse=True))
        wall_times = CronSim(self._cron, wall_time)
        firings = self._list_firings(wall_time)
        while wall_time <= local_time + margin:
            wall_time = next(wall_times)
            firings += self._list_firings(wall_time)
        return max(firing for firing in firings if firing <= at), min(
            firing for firing in firings if firing > at
        )

    def _list_firings(self, wall_time: datetime) -> list[int]:
        first, second = self._resolve_wall_time(wall_time)
        if first > second:  # A transition skips `wall_time`, so the schedule fires at the transition.
            return [self._find_transition(second, first)]
        return [first, second] if self._fires_on_repeated_times else [first]

    def _get_interval_number(self, start: int) -> int:
        """Numbers derive from wall time, so period ids are stable when a time zone's rules change."""
        wall_time, repeat_index = self._to_local_time(start), 0
        if wall_time.fold:  # Repeated minutes are numbered after the last minute before the transition.
            transition = self._find_transition(*self._resolve_wall_time(wall_time))
            wall_time, repeat_index = (
                self._to_local_time(transition - 1),
                1 + (start - transition) // (60 * SECOND),
            )
        return (
            wall_time.toordinal() * 1440 + wall_time.hour * 60 + wall_time.minute
        ) * _NUMBERS_PER_MINUTE + repeat_index

    def _resolve_wall_time(self, wall_time: datetime) -> tuple[int, int]:
        """Convert `wall_time` with the UTC offsets before and after a transition, which usually are equal."""
        before, after = (to_microseconds(wall_time.replace(tzinfo=self._zone, fold=fold)) for fold in (0, 1))
        return before, after

    def _find_transition(self, before: int, after: int) -> int:
        seconds, old_offset = range(before, after + SECOND, SECOND), self._get_utc_offset(before)
        return seconds[bisect_right(seconds, False, key=lambda at: self._get_utc_offset(at) != old_offset)]

    def _get_utc_offset(self, at: int) -> timedelta:
        return self._to_local_time(at).utcoffset() or timedelta()

    def _to_local_time(self, at: int) -> datetime:
        return to_datetime(at).astimezone(self._zone)


get_schedule = lru_cache(maxsize=256)(Schedule)


class Window:
    """A schedule clipped to `[start, end)`. Without a schedule, that range is the only period."""

    def __init__(
        self,
        name: str,
        slot: int,
        schedule: Schedule | None,
        grace_seconds: int,
        start: int = MIN_TIME,
        end: int = MAX_TIME,
    ) -> None:
        self.name = name
        self.slot = slot
        self._grace_microseconds = grace_seconds * SECOND
        self.start = start
        self.end = end
        self._schedule = schedule
        self._cached_period = Period(slot, start, start if schedule else end)

    def get_deadline(self, period_end: int) -> int:
        """The end of the grace period. A score received at this time or later is late."""
        return period_end + self._grace_microseconds

    def get_period_at(self, at: int) -> Period | None:
        cached = self._cached_period
        if cached.start <= at < cached.end:
            return cached
        if self._schedule is None or not self.start <= at < self.end:
            return None
        number, start, end = self._schedule.get_interval(at)
        self._cached_period = Period(
            number * SLOT_COUNT + self.slot, max(start, self.start), min(end, self.end)
        )
        return self._cached_period

    def get_period_by_start(self, start: int) -> Period | None:
        """Return the period that starts at `start`, which is unvalidated and may be out of range."""
        period = None if self._schedule and start not in CALENDAR_RANGE else self.get_period_at(start)
        return period if period and period.start == start else None

    def get_current_period(self, now: int) -> Period:
        """Return the period that contains `now`, or the nearest period if `now` is outside the window."""
        period = self.get_period_at(now) or self.get_period_at(
            self.start if now < self.start else self.end - 1
        )
        assert period is not None
        return period

    def get_previous_period(self, now: int) -> Period | None:
        return self.get_period_at(self.get_current_period(now).start - 1)
