import re
from datetime import UTC, datetime

import msgspec
import pytest

from toprank.problem import Problem
from toprank.rules.definition import Definition, check_definition, list_breaking_changes
from toprank.rules.times import to_microseconds

NOW = to_microseconds(datetime(2027, 1, 4, tzinfo=UTC))
EARLY, LATE = "2027-01-01T00:00:00Z", "2027-02-01T00:00:00Z"


def parse_definition(fields):
    definition = msgspec.convert(fields, Definition)
    check_definition(definition, NOW)
    return definition


def build_cron_fields(expression):
    return {"windows": [{"name": "season", "cron": expression}]}


def test_defaults_match_the_documentation():
    set_fields = {name: value for name, value in msgspec.to_builtins(parse_definition({})).items() if value}
    assert set_fields == {
        "operator": "best",
        "order": "desc",
        "format": "number",
        "ties": "earliest",
        "windows": ["all"],
        "timezone": "UTC",
        "grace_seconds": 60,
        "shards": 1,
    }


@pytest.mark.parametrize("expression", ["0 0 1 */3 *", "0 0 29 2 *", "* * * * *", "0 18 * * FRI"])
def test_valid_cron_expression_is_accepted(expression):
    assert parse_definition(build_cron_fields(expression)).windows[0].effective_cron == expression


@pytest.mark.parametrize(
    ("fields", "expected_field"),
    [
        ({"title": "a\nb"}, "title"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"timezone": "localtime"}, "timezone"),
        ({"windows": ["fortnightly"]}, "windows[0]"),
        ({"windows": ["all", "all"]}, "windows"),
        ({"windows": [{"name": "cup", "start": LATE, "end": EARLY}]}, "windows[0].end"),
        ({"windows": [{"name": "cup", "end": "9999-01-01T00:00:00Z"}]}, "windows[0].end"),
        *(
            (build_cron_fields(expression), "windows[0].cron")
            for expression in ("", "* * * * * *", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "² * * * *")
        ),
        ({"segments": ["a:b"]}, "segments[0]"),
        ({"segments": ["region\n"]}, "segments[0]"),
        ({"tiebreakers": [{"name": "t"}, {"name": "t"}]}, "tiebreakers"),
        ({"min_score": 2, "max_score": 1}, "min_score"),
        ({"max_score": "1.5"}, "max_score"),
        ({"review_beyond": "1e30"}, "review_beyond"),
        *(
            ({"webhook": {"url": url}}, "webhook.url")
            for url in ("ftp://a.test", "http://", "http://a.test:x")
        ),
    ],
)
def test_invalid_definition_error_names_the_field(fields, expected_field):
    with pytest.raises(Problem, match=re.escape(f"`{expected_field}` ")):
        parse_definition(fields)


@pytest.mark.parametrize(
    "fields",
    [{"colour": 1}, {"windows": []}, {"shards": 257}, {"decimals": 19}, {"segments": list("abcde")}],
)
def test_decoding_rejects_exceeded_limits_and_unknown_fields(fields):
    with pytest.raises(msgspec.ValidationError, match=next(iter(fields))):
        parse_definition(fields)


OLD_FIELDS = {"windows": ["all", "daily"], "segments": ["region"]}


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        ({"operator": "sum"}, "operator"),
        ({"order": "asc"}, "order"),
        ({"decimals": 1}, "decimals"),
        ({"tiebreakers": [{"name": "time"}]}, "tiebreakers"),
        ({"timezone": "Europe/Berlin"}, "timezone"),
        ({"shards": 2}, "shards"),
        ({"windows": ["all"]}, "leaves out the window 'daily'"),
        ({"windows": ["all", {"name": "daily", "cron": "0 6 * * *"}]}, "schedule of the window 'daily'"),
        ({"segments": []}, "leaves out the segment 'region'"),
    ],
)
def test_breaking_change_is_described(change, expected_text):
    (description,) = list_breaking_changes(
        parse_definition(OLD_FIELDS), parse_definition(OLD_FIELDS | change)
    )
    assert expected_text in description


@pytest.mark.parametrize(
    "change",
    [
        {"title": "Arcade", "ties": "shared", "public": True, "max_score": 9},
        {"windows": ["weekly", {"name": "daily", "cron": "0 0 * * *", "grace_seconds": 5}, "all"]},
        {"segments": ["mode", "region"]},
    ],
)
def test_compatible_change_is_allowed(change):
    assert list_breaking_changes(parse_definition(OLD_FIELDS), parse_definition(OLD_FIELDS | change)) == []
