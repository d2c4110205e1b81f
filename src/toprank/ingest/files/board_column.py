"""`--board-column`: splits a table into the rows of each board."""

import pickle
import re
import unicodedata
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.rows import BoardSource
from toprank.ingest.files.table import FileImportError, Record, RereadRequiredError, Table
from toprank.ingest.files.temp_database import TempDatabase
from toprank.ingest.files.text import TextColumn
from toprank.problem import quote_value
from toprank.rules.text import check_name

MAX_BOARDS = 1000


def split_by_board(
    table: Table,
    base_name: str,
    options: ImportOptions,
    temp_db: TempDatabase,
    on_progress: Callable[[float], None],
) -> list[BoardSource]:
    if options.board_column is None:
        return [BoardSource(0, base_name, table, table.read_records, table.get_progress)]
    column = TextColumn(
        table.require_column(options.board_column),
        use_heuristics=not table.is_verbatim,
        unescape_formulas=table.delimiter is not None,
    )
    while True:
        try:
            values = _store_records(table, column, temp_db, on_progress)
            break
        except RereadRequiredError:
            continue

    def read_records(board_index: int) -> Iterator[Record]:
        for line, row in temp_db.query("SELECT line, row FROM records WHERE board = ?", board_index):
            yield line, pickle.loads(row)

    return [
        BoardSource(
            board_index,
            board_name,
            table,
            partial(read_records, board_index),
            partial(float, board_index / len(values or [0])),
        )
        for board_index, board_name in enumerate(_build_board_names(base_name, values) or [base_name])
    ]


def _store_records(
    table: Table, column: TextColumn, temp_db: TempDatabase, on_progress: Callable[[float], None]
) -> list[str]:
    """Returns the column's distinct values, in order of board index. Invalid rows go to board 0."""
    temp_db.execute(
        "DROP TABLE IF EXISTS records; "
        "CREATE TABLE records (board, line, row, PRIMARY KEY (board, line)) WITHOUT ROWID"
    )
    indexes_by_value: dict[str, int] = {}
    for chunk in table.split_into_chunks(table.read_records()):
        values = column.read_cells(chunk.lines, table.get_cells(chunk, column.name), chunk.errors)
        records = [
            (indexes_by_value.setdefault(value, len(indexes_by_value)), line, pickle.dumps(row))
            for line, row, value in zip(chunk.lines, chunk.rows, values, strict=True)
            if line not in chunk.errors
        ]
        records += zip(repeat(0), chunk.errors, map(pickle.dumps, chunk.errors.values()))
        if len(indexes_by_value) > MAX_BOARDS:
            raise FileImportError(
                f"column `{column.name}` has more than {MAX_BOARDS:,} values, the limit for boards"
            )
        with temp_db:
            temp_db.executemany("INSERT INTO records VALUES (?, ?, ?)", records)
        on_progress(table.get_progress())
    return list(indexes_by_value)


def _build_board_names(prefix: str, values: list[str]) -> list[str]:
    """For example, the value `Côte d'Azur` gives the name PREFIX-Cote-d-Azur."""
    names, values_by_key = [], dict[str, str]()
    for value in values:
        unaccented = "".join(
            char for char in unicodedata.normalize("NFKD", value) if not unicodedata.combining(char)
        )
        suffix = "-".join(re.findall(r"[A-Za-z0-9_.-]+", unaccented))
        if not suffix:
            raise FileImportError(
                f"{quote_value(value)} has no Latin letter or digit, so it cannot name a board"
            )
        if (other_value := values_by_key.setdefault(suffix.lower(), value)) != value:
            raise FileImportError(
                f"{quote_value(other_value)} and {quote_value(value)} differ only in case or in "
                "characters that a "
                "board's name cannot have; spell them alike if they are one board, or else rename one"
            )
        names.append(check_name(f"{prefix}-{suffix}", "the board's name"))
    return names
