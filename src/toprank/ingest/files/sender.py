"""Sends the valid rows to the server, in file order."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

from toprank.client import BatchReceipt, Client, Score
from toprank.ingest.files.rows import ParsedRows, RowReader
from toprank.ingest.files.submission_ids import IdFormat

_SEND_WAIT_SECONDS = 0.03
"""Parsing the next batch waits this long, so that it does not hold the GIL while a batch is being sent.

The server is idle until it has received that batch.
"""


@dataclass
class ImportCounts:
    accepted: int = 0
    duplicates: int = 0
    held: int = 0
    voided: int = 0
    skipped: int = 0
    rejected: int = 0
    replaced: int = 0
    restored: int = 0
    """`replaced` and `restored` count the earlier submissions that `--repeats replace` voids and approves."""
    missed: Counter[str] = field(default_factory=Counter)
    """For each window, the number of rows for whose time it had no open period."""


def send_rows(
    client: Client,
    reader: RowReader,
    chunks: Iterable[ParsedRows],
    id_format: IdFormat,
    backfill: bool,
    counts: ImportCounts,
    on_row_error: Callable[[str], None],
) -> None:
    """Updates `counts`. Only one batch is in flight, or the server could timestamp them out of order."""
    table = reader.table

    def record_receipt(rows: ParsedRows, future: Future[BatchReceipt]) -> None:
        receipt = future.result()
        counts.accepted += receipt.accepted
        counts.duplicates += receipt.duplicates
        counts.held += receipt.held
        counts.voided += receipt.voided
        counts.skipped += len(rows.errors)
        counts.rejected += len(receipt.rejected)
        counts.missed.update(window for item in receipt.missed for window in item.windows)
        for line, message in sorted(rows.errors.items()):
            on_row_error(f"skipped {table.line_label} {line}: {message}")
        for item in receipt.rejected:
            on_row_error(f"the server refused {table.line_label} {rows.lines[item.index]}: {item.detail}")

    with ThreadPoolExecutor(1) as executor:
        in_flight = None
        for rows in chunks:
            has_explicit_ids = reader.id_column or table.version
            ids = (
                rows.get_values(reader.id_column, table.fingerprint)
                if has_explicit_ids
                else id_format.build_ids(rows)
            )
            scores = list(build_scores(reader, rows, ids))
            if in_flight:
                record_receipt(*in_flight)
            in_flight = rows, executor.submit(client.submit_batch, scores, backfill=backfill)
            wait([in_flight[1]], _SEND_WAIT_SECONDS)
        if in_flight:
            record_receipt(*in_flight)


def build_scores(reader: RowReader, rows: ParsedRows, ids: Iterable[str | None]) -> Iterator[Score]:
    tiebreakers = zip(*(rows.get_values(column, 0) for column in reader.tiebreaker_columns), strict=True)
    segments = (
        {name: value for name, value in zip(reader.segment_columns, values, strict=True) if value} or None
        for values in zip(*map(rows.get_values, reader.segment_columns.values()), strict=True)
    )
    fields: list[Iterable[Any]] = [
        repeat(reader.source.board_name),
        rows.values[reader.player_column],
        rows.values[reader.score_column],
        ids,
        tiebreakers if reader.tiebreaker_columns else repeat(None),
        segments if reader.segment_columns else repeat(None),
        rows.get_values(reader.at_column),
        rows.get_values(reader.metadata_column),
        rows.get_values(reader.name_column),
        repeat(list(reader.windows) or None),
        repeat(reader.table.version),
    ]
    return map(Score, *fields)
