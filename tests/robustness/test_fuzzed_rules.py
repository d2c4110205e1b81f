"""For any input, the parsers that need no server return a result or raise a well-formed 4xx error."""

from decimal import Decimal
from fractions import Fraction
from zoneinfo import available_timezones

import msgspec
from aiokafka import ConsumerRecord
from hypothesis import example
from hypothesis import strategies as st

from tests.robustness.boards import ARCADE, NOW, parse_board
from tests.robustness.fuzzing import (
    check_rejection,
    corrupted_messages,
    fuzz,
    mutated_json,
    numbers,
    parse_or_reject,
    texts,
    times,
    to_json,
)
from toprank.engine.read.reader import build_period_info
from toprank.engine.read.selector import Selector, resolve_selector
from toprank.engine.write.pending_score import Origin, validate_score
from toprank.ingest.kafka.messages import (
    RECEIVED_HEADER,
    compute_received_times,
    decode_score,
    encode_rejection,
)
from toprank.problem import Problem
from toprank.rules import limits
from toprank.rules.decoding import decode_json, encode_json
from toprank.rules.score import Number, scale_number
from toprank.rules.submission import Score, Submission
from toprank.rules.times import SECOND

SCORE = {
    "player": "ana",
    "score": 12.5,
    "id": "match-7",
    "tiebreakers": [41.2],
    "segments": {"region": "DE"},
    "at": "2026-06-01T10:00:00Z",
    "metadata": {"level": 3},
    "name": "Ana",
    "windows": ["daily", "cup"],
    "version": 2,
}


BOARD = parse_board(to_json(ARCADE))


def check_storable(pending_score):
    stored = msgspec.msgpack.encode(pending_score.submission)
    assert msgspec.msgpack.decode(stored, type=Submission) == pending_score.submission
    assert len(pending_score.submission.metadata) <= limits.MAX_METADATA_BYTES
    assert 0 < len(pending_score.player.encode()) <= limits.MAX_ID_BYTES
    assert all(
        period.start <= pending_score.submission.at < period.end
        for _, period in pending_score.targets
        if period
    )


@fuzz(300, numbers, st.booleans(), st.integers(0, limits.MAX_DECIMALS))
def test_number_is_scaled_exactly_or_rejected(text, is_quoted, decimals):
    json_text = to_json(text) if is_quoted else text
    scaled = parse_or_reject(lambda: scale_number(decode_json(json_text.encode(), Number), decimals, "score"))
    if scaled is not None:
        exact = Decimal(text)
        assert scaled == (round(Fraction(exact) * 10**decimals) if exact and exact.adjusted() > -99 else 0)


@fuzz(400, corrupted_messages(SCORE))
def test_score_is_storable_or_rejected(body):
    if pending_score := parse_or_reject(
        lambda: validate_score(BOARD, decode_json(body, Score), NOW, Origin())
    ):
        check_storable(pending_score)


@fuzz(
    300,
    st.none() | st.just(to_json({"board": "b", "player": 7, "score": 1, "tiebreakers": [1]}).encode()),
    corrupted_messages({"board": "b", **SCORE}) | st.none(),
    st.integers(-1, 2**63 - 1),
    st.none() | st.binary(max_size=9) | st.integers(0, 2**64 - 1).map(lambda time: time.to_bytes(8)),
)
def test_kafka_message_is_storable_or_rejected(valid_value, value, timestamp, received_header):
    record = ConsumerRecord(
        "t", 0, 5, timestamp, 0, None, valid_value or value, 0, 0, 0, [(RECEIVED_HEADER, received_header)]
    )
    (received_at,) = compute_received_times([record], 0, NOW)
    assert 0 <= received_at <= NOW + limits.MAX_CLOCK_SKEW_SECONDS * SECOND
    try:
        check_storable(validate_score(BOARD, decode_score(record), received_at, Origin(queued=True)))
    except Problem as problem:
        check_rejection(problem.status, msgspec.json.decode(encode_rejection(record, problem))["detail"])


def check_periods(board, period):
    for name, window in board.windows.items():
        # Every read and write of the board needs the current period, so `current` must not raise.
        assert window.get_current_period(NOW).start < window.get_current_period(NOW).end
        for text in ("current", "previous", period):
            if selected := parse_or_reject(resolve_selector, board, Selector(window=name, period=text), NOW):
                selected_period = selected[1]
                assert (
                    window.get_period_at(selected_period.start)
                    == window.get_period_at(selected_period.end - 1)
                    == selected_period
                )
                assert 0 <= selected_period.id < 2**53 and encode_json(
                    build_period_info(selected_period.start, selected_period.end, None)
                )


@fuzz(300, mutated_json({**ARCADE, "title": "Arcade", "min_score": 0, "keep_periods": 3}))
def test_definition_yields_a_usable_board_or_is_rejected(text):
    if board := parse_or_reject(parse_board, text):
        check_periods(board, "2026-01-01")


def cron_fields(max_value, *special_values):
    number = st.integers(0, max_value).map(str)
    return st.one_of(
        st.just("*"),
        number,
        st.sampled_from(["*", *special_values]),
        st.builds("{}-{}/{}".format, number, number, number) | st.builds("*/{}".format, number),
    )


crons = st.tuples(
    cron_fields(59, "0,30"),
    cron_fields(23, "2", "0-3"),
    cron_fields(31, "L", "LW", "29", "*/28", "*/30"),
    cron_fields(12, "2", "FEB", "jan-dec"),
    cron_fields(7, "1#5", "5L", "MON", "0#0"),
).map(" ".join)
malformed_crons = st.builds("{} {} * * *".format, numbers, st.just("0") | texts)
zones = st.sampled_from(
    ["Pacific/Apia", "Pacific/Kwajalein", "Australia/Lord_Howe", "America/Sitka", "Africa/Monrovia"]
) | st.sampled_from(sorted(available_timezones()))
bounds = st.fixed_dictionaries({}, optional={"start": times, "end": times})


@fuzz(300, st.one_of(crons, crons, malformed_crons), zones, st.just({}) | bounds, times | texts)
@example("* * * * *", "Pacific/Apia", {}, "2011-12-30T12:00")
@example("* * * * *", "America/Sitka", {}, "1867-10-19T12:00")
@example("0 0 * * *", "Africa/Monrovia", {}, "1972-01-07")
@example("0 0 */28 2 1#5", "UTC", {"start": "2099-01-01T00:00:00Z"}, "1000-01-01")
def test_cron_schedule_yields_consistent_periods_or_is_rejected(cron, timezone, window_bounds, period):
    definition = {"windows": [{"name": "w", "cron": cron, **window_bounds}], "timezone": timezone}
    if board := parse_or_reject(parse_board, to_json(definition)):
        check_periods(board, period)
