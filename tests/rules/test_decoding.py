"""A validation error names the field, the limit and the value, without msgspec's wording."""

import pytest

from toprank.problem import Problem
from toprank.rules.decoding import decode_json, encode_json
from toprank.rules.definition import Definition
from toprank.rules.submission import Score
from toprank.server.http import parse_query
from toprank.server.messages import Message
from toprank.server.routes.queries import RankQuery, TopQuery

SCORE = {"player": "a", "score": 1}
TIME_DESCRIPTION = "an RFC 3339 time with a zone, like 2027-01-04T10:30:00Z"


def get_detail(parse, data, kind):
    with pytest.raises(Problem) as raised:
        parse(data, kind)
    assert raised.value.code == "invalid"
    return raised.value.detail


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        (Definition, {"windows": list("abcdefghi")}, "`windows` may have at most 8 items, got 9"),
        (Definition, {"windows": []}, "`windows` must have at least 1 item, got 0"),
        (Definition, {"decimals": 19}, "`decimals` must be at most 18, got 19"),
        (Definition, {"shards": 0}, "`shards` must be at least 1, got 0"),
        (Definition, {"public": "yes"}, "`public` must be true or false, got 'yes'"),
        (Definition, {"windows": "all"}, "`windows` must be an array, got 'all'"),
        (Definition, {"windows": ["all", None]}, "`windows[1]` must be a string or an object, got null"),
        (Definition, {"windows": [{}]}, "`windows[0].name` is required"),
        (Definition, {"order": "up"}, "`order` has an unknown value, 'up'; allowed: asc, desc"),
        (Definition, {"webhook": {"uri": ""}}, "unknown field `webhook.uri`; allowed: url, secret"),
        (
            Definition,
            {"webhook": {"url": "", "secret": "s" * 201}},
            "`webhook.secret` may have at most 200 characters, got 201",
        ),
        (Score, [], "the JSON value must be an object, got an array"),
        (Score, {"player": "a"}, "`score` is required"),
        (Score, {**SCORE, "score": True}, "`score` must be a number, got true"),
        (Score, {**SCORE, "player": 1.5}, "`player` must be an integer or a string, got 1.5"),
        (
            Score,
            {**SCORE, "segments": {"tier": 1}},
            "each value of `segments` must be a string, got an integer",
        ),
        (Score, {**SCORE, "at": 1772582399}, f"`at` must be {TIME_DESCRIPTION}, got 1772582399"),
        (Score, {**SCORE, "at": "today"}, f"`at` must be {TIME_DESCRIPTION}, got 'today'"),
        (
            Score,
            {**SCORE, "at": "2026-03-04T10:00:00"},
            f"`at` must be {TIME_DESCRIPTION}, got '2026-03-04T10:00:00'",
        ),
        (
            Score,
            {**SCORE, "tiebreakers": [1, "1:23"]},
            "`tiebreakers[1]` must be a number, got '1:23'; send a time as seconds: 83.456 for 1:23.456",
        ),
        (
            Message,
            {"type": "pong"},
            "`type` has an unknown value, 'pong'; allowed: auth, subscribe, unsubscribe, submit, ping",
        ),
        (Message, {"type": 1}, "`type` must be a string, got 1"),
        (Message, {}, "`type` is required"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_error_names_the_field_the_limit_and_the_value(kind, body, expected):
    assert get_detail(decode_json, encode_json(body), kind) == expected


@pytest.mark.parametrize(
    ("kind", "query", "expected"),
    [
        (TopQuery, b"limit=1001", "`limit` must be at most 1000, got '1001'"),
        (TopQuery, b"limit=ten", "`limit` must be an integer, got 'ten'"),
        (TopQuery, b"approximate=yes", "`approximate` must be true or false, got 'yes'"),
        (RankQuery, b"", "`score` is required"),
    ],
)
def test_a_query_error_names_the_parameter_and_the_limit(kind, query, expected):
    assert get_detail(parse_query, query, kind) == expected


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b'{"version": 0, "player": ', "`version` must be at least 1"),
        (b'{"version": 0, "score": 1e99999999999999999999}', "`version` must be at least 1"),
        (b'{"version": 0, "name": "%s"}' % (b"x" * 100_000), "`version` must be at least 1"),
        (b'{"version": %s}' % (b"9" * 5000), "`version` is out of range"),
    ],
    ids=["truncated", "exponent", "large", "digits"],
)
def test_the_value_is_omitted_if_it_cannot_be_read(data, expected):
    assert get_detail(decode_json, data, Score) == expected


@pytest.mark.parametrize("text", ["x" * 50_000, "x` - at `$.a[9].b", "a\nb - at `$" + "[0]" * 9000])
def test_message_length_is_bounded_for_unusual_input(text):
    for body in ({text: 1}, {"order": text}, {"shards": text}, {"windows": [], "title": text}):
        assert len(get_detail(decode_json, encode_json(body), Definition)) < 600
