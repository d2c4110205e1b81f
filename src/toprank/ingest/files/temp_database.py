"""A temporary SQLite database of the valid rows, for the checks that compare rows with each other."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import repeat
from operator import mul
from typing import Any

import apsw

from toprank.ingest.files.rows import ParsedRows, RowReader
from toprank.rules import limits
from toprank.rules.score import Number
from toprank.rules.text import encode_metadata

_SEGMENT_COLUMNS = ", ".join(f"segment{index}" for index in range(limits.MAX_SEGMENTS))
_SCHEMA = f"""
    -- `content` is from `hash_contents`, and `context` from `ParsedRows.context_hashes`.
    CREATE TABLE rows (
        board, line, player, name, {_SEGMENT_COLUMNS}, content, context, id, id_content,
        PRIMARY KEY (board, line)
    ) WITHOUT ROWID;
    -- Invalid rows that repeat the id of an earlier row with different content.
    CREATE TABLE id_conflicts (board, line, first_line, PRIMARY KEY (board, line)) WITHOUT ROWID;
    -- Rows that an earlier import has already submitted.
    CREATE TABLE repeats (line INTEGER PRIMARY KEY, board, is_voided);
    -- Submissions of an earlier import that this one voids or restores.
    CREATE TABLE corrections (board, player, id, is_restored);
"""


class TempDatabase(apsw.Connection):
    def __init__(self) -> None:
        super().__init__("")
        self.execute(_SCHEMA)

    def query(self, sql: str, *parameters: Any) -> Iterator[Any]:
        return self.execute(sql, parameters)

    def query_one(self, sql: str, *parameters: Any) -> Any:
        """Returns the only row of the result, or its value if the row has one column."""
        return self.execute(sql, parameters).get

    def insert(self, table: str, columns: dict[str, Iterable[Any]]) -> None:
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        with self:
            self.executemany(sql, zip(*columns.values(), strict=False))

    def clear_board(self, board_index: int) -> None:
        for table in ("rows", "id_conflicts"):
            self.query(f"DELETE FROM {table} WHERE board = ?", board_index)

    def add_rows(self, reader: RowReader, rows: ParsedRows, needs_content: bool) -> None:
        values = rows.values
        columns: dict[str, Iterable[Any]] = {
            "board": repeat(reader.source.board_index),
            "line": rows.lines,
            "player": values[reader.player_column],
            **{
                f"segment{index}": values[column]
                for index, column in enumerate(reader.segment_columns.values())
            },
        }
        if reader.name_column:
            columns["name"] = values[reader.name_column]
        if needs_content or reader.id_column:
            segments = [
                rows.get_values(reader.segment_columns.get(name)) for name in reader.board.definition.segments
            ]
            numbers = [
                rows.get_values(column, 0) for column in (reader.score_column, *reader.tiebreaker_columns)
            ]
            contents = hash_contents(
                reader, values[reader.player_column], numbers, segments, rows.get_values(reader.at_column)
            )
            columns |= {"content": contents, "context": rows.context_hashes}
            if reader.id_column:
                metadata = map(encode_metadata, rows.get_values(reader.metadata_column))
                columns |= {
                    "id": values[reader.id_column],
                    "id_content": map(
                        hash, zip(contents, rows.get_values(reader.at_column), metadata, strict=True)
                    ),
                }
        self.insert("rows", columns)

    def remove_id_conflicts(self, board_index: int) -> None:
        self.query(
            """
            INSERT INTO id_conflicts SELECT ?1, line, first_line FROM (
                SELECT line, id_content != first_value(id_content) OVER same_id AS differs,
                    first_value(line) OVER same_id AS first_line
                FROM rows WHERE board = ?1 WINDOW same_id AS (PARTITION BY player, id ORDER BY line)
            ) WHERE differs
            """,
            board_index,
        )
        self.query(
            "DELETE FROM rows WHERE board = ?1 AND line IN (SELECT line FROM id_conflicts WHERE board = ?1)",
            board_index,
        )

    def list_id_conflicts(
        self, reader: RowReader, min_line: int = 0, max_line: int = 2**62
    ) -> Iterator[tuple[int, str]]:
        """Yields the line and the error message of each id conflict from `min_line` to `max_line`."""
        sql = "SELECT line, first_line FROM id_conflicts WHERE board = ? AND line BETWEEN ? AND ?"
        column, line_label = reader.mapping.id, reader.table.line_label
        for line, first_line in self.query(sql, reader.source.board_index, min_line, max_line):
            location = f"{line_label} {first_line}"
            yield line, f"column `{column}` repeats this player's id of {location}, with other content"


def hash_contents(
    reader: RowReader,
    players: Iterable[str],
    numbers: Sequence[Iterable[Number]],
    segments: Sequence[Iterable[str | None]],
    times: Iterable[datetime | None],
) -> list[int]:
    """Hashes the fields that history stores for each submission. Hashes are valid only in this process."""
    decimal_counts = [
        0 if column is None else limits.MAX_DECIMALS if column.infers_decimals else column.decimals
        for column in (reader.score_column, *reader.tiebreaker_columns)
    ]
    # Numbers are hashed as strings, since Python gives -1 and -2 the same hash.
    scaled = [
        map(str, map(round, map(mul, values, repeat(10**decimal_count))))
        for values, decimal_count in zip(numbers, decimal_counts, strict=True)
    ]
    # Times are truncated to the minute, since a spreadsheet drops the seconds when it saves.
    minutes = [(time and time.timestamp() // 60 for time in times)] if reader.at_column else []
    return list(
        map(hash, zip(players, repeat(reader.source.board_index), *scaled, *segments, *minutes, strict=False))
    )
