"""Internally, times are integer microseconds since 1970. Only input and output use `datetime`."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from msgspec import Meta

from toprank.problem import build_field_error

AwareDatetime = Annotated[datetime, Meta(tz=True)]

SECOND = 1_000_000
MIN_TIME = -(2**62)
MAX_TIME = 2**62

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def to_microseconds(value: datetime) -> int:
    return (value - EPOCH) // _MICROSECOND


CALENDAR_RANGE = range(*(to_microseconds(datetime(year, 1, 1, tzinfo=UTC)) for year in (500, 9500)))
"""Contains the periods of all times that `check_datetime` accepts, well within the range of `datetime`."""


def to_datetime(microseconds: int) -> datetime:
    return EPOCH + _MICROSECOND * microseconds


def check_datetime(value: datetime, field: str) -> int:
    # The margin to the limits of `datetime` allows computing the adjacent periods.
    if not 1000 <= value.year < 9000:
        raise build_field_error(field, f"must be in the years 1000 to 8999, got {value.isoformat()}")
    return to_microseconds(value)


def format_time(microseconds: int) -> str:
    return to_datetime(microseconds).isoformat().replace("+00:00", "Z")
