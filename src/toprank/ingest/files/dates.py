"""Parses the `at` column's dates, and checks that the board accepts them."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import lru_cache
from itertools import repeat

from dateutil import parser

from toprank.ingest.files.column import Column, FormatDetector
from toprank.problem import Problem, build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.period import Window
from toprank.rules.times import MAX_TIME, MIN_TIME, SECOND, check_datetime, to_datetime

_DATE_PART_INDEXES = {"day-first": (2, 1, 0), "month-first": (2, 0, 1), "year-first": (0, 1, 2)}
"""The indexes of the year, the month and the day in each date order."""
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d{1,4})([./-]) ?(\d{1,2})\2 ?(\d{1,4})(?![\d:])\.?,?")
_TIMESTAMP = re.compile(r"(\d+)(?:[.,](\d+))?")
_UNPADDED_HOUR = re.compile(r" (?=\d:)")
_ZONE_BEFORE_OFFSET = re.compile(r"(?:GMT|UTC) ?(?=[+-])")
_SERIAL_EPOCH = datetime(1899, 12, 30, tzinfo=UTC).replace(tzinfo=None)
# Both defaults are in a leap year and in a month of 31 days, so no parsed day is out of range.
_DISTINCT_DEFAULTS = _SERIAL_EPOCH.replace(2000, 1, 1), _SERIAL_EPOCH.replace(2004, 3, 2)


class TimeValidator:
    """Checks whether the selected windows accept a score with a given time."""

    def __init__(self, windows: Sequence[Window], now: int, backfill: bool) -> None:
        self.now = now
        self._windows = windows
        self._backfill = backfill
        self.window_names = ", ".join(window.name for window in windows)
        self.accepts_any_time = any(
            window.get_current_period(now)[1:] == (MIN_TIME, MAX_TIME) for window in windows
        )

    def get_rejection_reason(self, at: int) -> str | None:
        if at > self.now + limits.MAX_CLOCK_SKEW_SECONDS * SECOND:
            return "is more than 5 minutes ahead"
        if self.accepts_any_time:
            return None
        periods = [(window, period) for window in self._windows if (period := window.get_period_at(at))]
        if not periods:
            return f"is outside {self.window_names}"
        if self._backfill or any(self.now < window.get_deadline(period.end) for window, period in periods):
            return None
        return f"is in a closed period of {self.window_names}; --backfill writes into those"


class DateColumn(Column):
    def __init__(
        self, name: str, zone: tzinfo, format_detector: FormatDetector, time_validator: TimeValidator
    ) -> None:
        super().__init__(name)
        self.format_detector = format_detector
        self._zone = zone
        self._time_validator = time_validator

    def read_fast_path(self, cells: Sequence[str]) -> Sequence[datetime] | None:
        try:
            # `fromisoformat` would also accept some Unix timestamps as dates.
            if {cell[4] for cell in cells} != {"-"}:
                return None
            values = list(map(datetime.fromisoformat, cells))
            if all(value.tzinfo is None for value in values):
                dates, clock_times = map(datetime.date, values), map(datetime.time, values)
                values = list(map(datetime.combine, dates, clock_times, repeat(self._zone)))
            for value in (min(values), max(values)) if self._time_validator.accepts_any_time else values:
                self._validate_time(value)
        except (IndexError, ValueError, TypeError, Problem):
            return None
        return values

    def read_cell(self, cell: str, line: int) -> datetime:
        text = " ".join(cell.split())
        if not text:
            raise build_field_error(self.name, "is empty")
        try:
            value = _parse_timestamp(text) or _parse_datetime(
                _NUMERIC_DATE.sub(lambda match: self._format_iso_date(match, line), text, 1)
            )
            return self._validate_time(value if value.tzinfo else value.replace(tzinfo=self._zone))
        except (ValueError, ArithmeticError) as error:
            cause = f" ({error})" if isinstance(error, _DateParseError) else ""
            expected = "a date like 2026-03-14 or 2026-03-14 10:30:00"
            raise build_field_error(
                self.name, f"must be {expected}, got {quote_value(cell)}{cause}"
            ) from None

    def _validate_time(self, value: datetime) -> datetime:
        if reason := self._time_validator.get_rejection_reason(check_datetime(value, self.name)):
            raise build_field_error(self.name, f"has {value.isoformat()}, which {reason}")
        return value

    def _format_iso_date(self, match: re.Match[str], line: int) -> str:
        parts = match[1], match[3], match[4]
        if len(parts[0]) == 4:
            return date(*map(int, parts)).isoformat()
        if len(parts[2]) != 4 and not self.format_detector.is_explicit:
            raise _DateParseError("with a short year, --date-order must say which part is which")
        values_by_format = {}
        for order, indexes in _DATE_PART_INDEXES.items():
            year, month, day = (int(parts[index]) for index in indexes)
            if len(parts[indexes[0]]) == 2 and len(parts[2]) != 4:
                year += 2000 if 2000 + year <= to_datetime(self._time_validator.now).year + 1 else 1900
            try:
                values_by_format[order] = date(year, month, day)
            except ValueError:
                continue
        if not values_by_format:
            raise _DateParseError("there is no such day")
        return self.format_detector.select_value(values_by_format, match[0], line).isoformat()


class _DateParseError(ValueError):
    pass


def _parse_timestamp(text: str) -> datetime | None:
    """Parses a spreadsheet serial date or a Unix timestamp. Returns None if `text` has another format.

    The digit count determines the unit, since a number is a plausible date in only one unit.
    """
    match = _TIMESTAMP.fullmatch(text)
    if match is None or len(match[1]) in (8, 14):  # 20260314 and 20260314103000 are ISO 8601 dates.
        return None
    integer_part, fraction = match[1], match[2] or "0"
    if len(integer_part) == 5:
        # A serial date only approximates its time, so it is rounded: 0.6458333333 is 15:30:00.
        return _SERIAL_EPOCH + timedelta(
            milliseconds=round(Decimal(f"{integer_part}.{fraction}") * 86_400_000)
        )
    if len(integer_part) in (10, 13, 16):
        # In each unit the first 16 digits are microseconds, and the rest is truncated.
        return to_datetime(int((integer_part + fraction).ljust(16, "0")[:16]))
    raise _DateParseError("it is neither a spreadsheet's day number nor a Unix time")


@lru_cache(maxsize=4096)
def _parse_datetime(text: str) -> datetime:
    try:
        return datetime.fromisoformat(_UNPADDED_HOUR.sub(" 0", text))
    except ValueError:
        # dateutil reads GMT+2 the POSIX way, as two hours behind.
        text = _ZONE_BEFORE_OFFSET.sub("", text)
    first_result, second_result = (
        parser.parse(text, default=default, tzinfos=_resolve_timezone) for default in _DISTINCT_DEFAULTS
    )
    if first_result != second_result:
        raise _DateParseError("it lacks the year, the month or the day")
    return first_result


def _resolve_timezone(name: str | None, offset: int | None) -> tzinfo | None:
    if offset is None and name:
        raise _DateParseError(f"{name} is not the same everywhere; write an offset like +01:00")
    return None if offset is None else timezone(timedelta(seconds=offset))
