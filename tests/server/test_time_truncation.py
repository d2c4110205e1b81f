"""Times are truncated to microseconds, so that .NET's 23:59:59.9999999 is not rounded into the next day."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest

from toprank.ingest.files.dates import DateColumn, TimeValidator
from toprank.ingest.kafka.messages import decode_score
from toprank.rules.times import to_microseconds

END_OF_DAY = "2026-03-03T23:59:59.9999999Z"
TRUNCATED = "2026-03-03T23:59:59.999999Z"


async def test_the_end_of_a_day_counts_in_that_day(embedded):
    await embedded.put_board(windows=["daily"], grace_seconds=86_400)
    await embedded.submit("single", 2, at=END_OF_DAY)
    await embedded.submit_batch([{"player": "batched", "score": 1, "at": END_OF_DAY}])
    assert await embedded.get_top_rows() == []
    page = await embedded.read("top", period=END_OF_DAY)
    assert page["period"]["start"] == "2026-03-03T00:00:00Z"
    assert [entry["at"] for entry in page["entries"]] == [TRUNCATED, TRUNCATED]


async def test_timestamps_in_ids_and_metadata_are_unchanged(embedded):
    await embedded.put_board()
    metadata = {"at": END_OF_DAY}
    receipt = await embedded.submit(END_OF_DAY, 1, id=END_OF_DAY, at=END_OF_DAY, metadata=metadata)
    (entry,) = (await embedded.read("top"))["entries"]
    assert (receipt["id"], entry["player"], entry["metadata"]) == (END_OF_DAY, END_OF_DAY, metadata)
    assert entry["at"] == TRUNCATED


@pytest.mark.parametrize("method", ["PUT", "PATCH"])
async def test_window_bounds_are_truncated(embedded, method):
    await embedded.put_board()
    window = {"name": "event", "start": END_OF_DAY, "end": "2026-03-09T23:59:59.9999999Z"}
    board = await embedded.call(method, "/v1/boards/b", {"windows": ["all", window]})
    assert board["windows"][1] == {"name": "event", "start": TRUNCATED, "end": "2026-03-09T23:59:59.999999Z"}


async def test_the_bounds_of_a_bulk_void_are_truncated(embedded):
    await embedded.put_board()
    await embedded.submit("a", 1, at=TRUNCATED)
    response = await embedded.call("POST", "/v1/boards/b/void", {"from": END_OF_DAY, "dry_run": True})
    assert response["voided"] == 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (END_OF_DAY, TRUNCATED),
        ("2026-03-03 23:59:59.999999999999z", TRUNCATED),
        (r"2026-03-04T00:59:59.9999995\u002B01:00", TRUNCATED),
        (r"2026-03-03T23:59:59.999999\u0039Z", TRUNCATED),
        ("2026-03-03T23:59:59.9999994Z", TRUNCATED),
        ("2026-03-03T10:00:00.1234567Z", "2026-03-03T10:00:00.123456Z"),
        ("2026-03-03T10:00:00.123456+05:30", "2026-03-03T04:30:00.123456Z"),
        ("2026-03-03T10:00:00.5Z", "2026-03-03T10:00:00.5Z"),
    ],
)
def test_the_time_in_a_kafka_message_is_truncated(text, expected):
    message = f'{{"board": "b", "player": "a", "score": 1, "id": "1", "at": "{text}"}}'
    assert decode_score(SimpleNamespace(value=message.encode(), headers=())).at == datetime.fromisoformat(
        expected
    )


@pytest.mark.parametrize(
    "cell",
    [
        END_OF_DAY,
        "March 3, 2026 11:59:59.9999999 PM",
        "1772582399.9999999",
        "1772582399." + "9" * 40,
        "1772582399999.9999",
        "1772582399999999,9",
    ],
)
def test_an_imported_time_is_truncated(cell):
    calendar = TimeValidator([], to_microseconds(datetime(2026, 6, 1, tzinfo=UTC)), False)
    calendar.accepts_any_time = True
    column = DateColumn("at", ZoneInfo("UTC"), None, calendar)
    (value,) = column.read_fast_path([cell]) or [column.read_cell(cell, 2)]
    assert value == datetime.fromisoformat(TRUNCATED)


async def test_openapi_describes_a_time_as_a_date_time_string(embedded):
    document = json.loads((await embedded.send("GET", "/openapi.json")).content)
    schema = document["components"]["schemas"]["Score"]["properties"]["at"]
    assert {"type": "string", "format": "date-time"} in schema["anyOf"]
