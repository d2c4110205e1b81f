"""Parses durations such as 1:23.456, 1M 59.96S, PT1H2M and 4h 32' 10"."""

import re
from decimal import Decimal

_CLOCK_FORMAT = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
_UNIT_FORMAT = re.compile(
    r"""(?:pt?)?
    (?:(?P<days>\d+)\s*d(?:ays?)?\s*t?)?
    (?:(?P<hours>\d+)\s*h(?:ours?|rs?)?\s*)?
    (?:(?P<minutes>\d+)\s*(?P<minute_unit>m|mins?|minutes?|['\u2032\u2019])\s*)?
    (?:(?P<seconds>\d+(?:[.,]\d+)?)\s*(?:s|secs?|seconds?|(?:["\u2033\u201d]|'')(?P<fraction>\d+)?)\s*)?
    (?:(?P<milliseconds>\d+)\s*ms)?""",
    re.IGNORECASE | re.VERBOSE,
)
_SECONDS_BY_UNIT: dict[str, int | Decimal] = {
    "days": 86_400,
    "hours": 3600,
    "minutes": 60,
    "seconds": 1,
    "milliseconds": Decimal("0.001"),
}


def parse_duration(text: str, is_time_column: bool) -> Decimal | None:
    """Returns the duration in seconds, or None if the unsigned `text` is not a duration.

    5m can also mean metres or millions, and 5'11" feet and inches, so both require `is_time_column`.
    """
    if clock_match := _CLOCK_FORMAT.fullmatch(text):
        hours, minutes, seconds = clock_match.groups("0")
        return int(hours) * 3600 + int(minutes) * 60 + Decimal(seconds.replace(",", "."))
    match = _UNIT_FORMAT.fullmatch(text)
    if not match or not (parts := {unit: match[unit] for unit in _SECONDS_BY_UNIT if match[unit]}):
        return None
    if match["fraction"]:
        if not parts["seconds"].isdigit():
            return None
        parts["seconds"] += "." + match["fraction"]
    is_length = text.endswith(("'", '"', "\u2032", "\u2033", "\u2019", "\u201d")) and "hours" not in parts
    is_metres = list(parts) == ["minutes"] and match["minute_unit"] in "mM" and text[0].isdigit()
    if (is_length or is_metres) and not is_time_column:
        return None
    return sum(
        (Decimal(part.replace(",", ".")) * _SECONDS_BY_UNIT[unit] for unit, part in parts.items()), Decimal()
    )
