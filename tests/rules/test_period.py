from datetime import datetime
from itertools import pairwise

import pytest

from toprank.rules.definition import CRON_BY_NAME
from toprank.rules.period import SLOT_COUNT, Schedule, Window
from toprank.rules.times import MAX_TIME, MIN_TIME, SECOND, to_microseconds

HOUR = 3600 * SECOND
DAILY, HOURLY = CRON_BY_NAME["daily"], CRON_BY_NAME["hourly"]
OFFSET_TRANSITIONS = [
    ("America/New_York", "2026-03-08T07:00Z"),
    ("America/New_York", "2026-11-01T06:00Z"),
    ("Australia/Lord_Howe", "2026-04-04T15:00Z"),
    ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
    ("America/Sao_Paulo", "2018-02-18T02:00Z"),
    ("America/Sao_Paulo", "2018-11-04T03:00Z"),
    ("America/Havana", "2026-03-08T05:00Z"),
    ("America/Havana", "2026-11-01T05:00Z"),
    ("Pacific/Apia", "2011-12-30T10:00Z"),
    ("Pacific/Chatham", "2026-04-04T14:00Z"),
    ("Pacific/Chatham", "2026-09-26T14:00Z"),
    ("Antarctica/Troll", "2026-10-25T01:00Z"),
    ("Pacific/Kwajalein", "1969-09-30T13:00Z"),
    ("Africa/Monrovia", "1972-01-07T00:44:30Z"),
    ("Asia/Kathmandu", "1985-12-31T18:30Z"),
]
CRONS = [
    *filter(None, CRON_BY_NAME.values()),
    "30 1 * * *",
    "30 2 * * *",
    "0,30 1-3 * * *",
    "0 */2 * * *",
    "*/20 * * * *",
    "*/5 3 * * *",
]


def parse_time(text):
    return to_microseconds(datetime.fromisoformat(text))


def build_window(cron, zone="UTC", **bounds):
    return Window("w", 3, Schedule(cron, zone) if cron else None, 60, **bounds)


@pytest.mark.parametrize("cron", CRONS)
@pytest.mark.parametrize(("zone", "transition"), OFFSET_TRANSITIONS)
def test_periods_are_contiguous_across_an_offset_transition(zone, transition, cron):
    window = build_window(cron, zone)
    periods = [window.get_period_at(parse_time(transition) - 26 * HOUR)]
    while periods[-1].start < parse_time(transition) + 26 * HOUR:
        periods.append(window.get_period_at(periods[-1].end))
    for earlier, later in pairwise(periods):
        assert earlier.start < earlier.end == later.start
    assert [period.id for period in periods] == sorted({period.id for period in periods})
    # A window with an empty cache must return the same period for any time within it.
    for period in periods:
        assert period.id % SLOT_COUNT == 3
        for at in (period.start, (period.start + period.end) // 2, period.end - 1):
            assert build_window(cron, zone).get_period_at(at) == period


@pytest.mark.parametrize(
    ("zone", "cron", "start", "hours"),
    [
        ("America/New_York", DAILY, "2026-03-08T05:00Z", 23),
        ("America/New_York", DAILY, "2026-11-01T04:00Z", 25),
        ("America/New_York", HOURLY, "2026-11-01T05:00Z", 1),
        ("America/New_York", HOURLY, "2026-11-01T06:00Z", 1),
        ("America/New_York", "30 1 * * *", "2026-11-01T05:30Z", 25),
        ("America/New_York", "30 2 * * *", "2026-03-08T07:00Z", 23.5),
        ("America/New_York", "0 */2 * * *", "2026-03-08T07:00Z", 1),
        ("Australia/Lord_Howe", DAILY, "2026-04-04T13:00Z", 24.5),
        ("America/Sao_Paulo", DAILY, "2018-11-04T03:00Z", 23),
        ("America/Havana", DAILY, "2026-11-01T04:00Z", 25),
        ("Pacific/Apia", DAILY, "2011-12-30T10:00Z", 24),
        ("UTC", CRON_BY_NAME["weekly"], "2027-01-04T00:00Z", 7 * 24),
        ("Europe/Berlin", CRON_BY_NAME["monthly"], "2028-01-31T23:00Z", 29 * 24),
    ],
)
def test_a_period_follows_the_wall_clock(zone, cron, start, hours):
    period = build_window(cron, zone).get_period_at(parse_time(start) + HOUR // 2)
    assert (period.start, period.end) == (parse_time(start), parse_time(start) + int(hours * HOUR))


def test_period_ids_are_stable():
    assert (
        build_window(DAILY).get_period_at(parse_time("2027-01-04T12:00Z")).id
        == 739_985 * 1440 * 2048 * SLOT_COUNT + 3
    )


def test_a_window_with_no_schedule_is_one_period():
    assert build_window(None).get_current_period(0) == (3, MIN_TIME, MAX_TIME)
    assert build_window(None).get_previous_period(0) is None


def test_start_and_end_clip_the_first_and_last_periods():
    start, end = parse_time("2027-01-04T12:00Z"), parse_time("2027-01-06T06:00Z")
    window = build_window(DAILY, start=start, end=end)
    assert (
        window.get_period_at(start - 1),
        window.get_period_at(end),
        window.get_previous_period(start),
    ) == (None, None, None)
    assert window.get_current_period(0)[1:] == (start, start + 12 * HOUR)
    assert window.get_current_period(end + 99 * HOUR)[1:] == (end - 6 * HOUR, end)
    assert window.get_previous_period(end - 1)[1:] == (start + 12 * HOUR, end - 6 * HOUR)
