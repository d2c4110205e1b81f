"""Board definitions for the fuzz tests."""

from datetime import UTC, datetime

from toprank.rules.board import Board, BoardRecord
from toprank.rules.decoding import decode_json, encode_json
from toprank.rules.definition import Definition, check_definition
from toprank.rules.times import to_microseconds

NOW = to_microseconds(datetime(2026, 6, 1, 12, tzinfo=UTC))
ARCADE = {
    "decimals": 2,
    "tiebreakers": [{"name": "time", "order": "asc", "decimals": 3}],
    "windows": ["all", "daily", {"name": "cup", "cron": "0 0 1 */3 *", "start": "2020-02-03T00:00:00Z"}],
    "timezone": "Europe/Berlin",
    "segments": ["region"],
    "review_beyond": 1000,
    "shards": 2,
    "public": True,
}


def parse_board(text):
    definition = decode_json(text.encode(), Definition)
    check_definition(definition, NOW)
    # Round-trip the definition, because the server compiles boards from the stored form.
    definition = decode_json(encode_json(definition), Definition)
    return Board(
        BoardRecord(1, "b", 1, definition, [window.name for window in definition.list_window_definitions()])
    )
