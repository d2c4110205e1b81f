"""The interface of every import source: named columns of text cells, read in chunks."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice
from operator import itemgetter
from typing import Any

from toprank.problem import quote_value
from toprank.rules.limits import MAX_BATCH_SCORES

CHUNK_ROWS = MAX_BATCH_SCORES
FINGERPRINT_DIGITS = 12
_MAX_CELLS_PER_CHUNK = 500_000

Record = tuple[int, Any]
"""A line number, and either the row in its source's representation or an error message as a `str`."""


class FileImportError(Exception):
    """The source or the options are invalid. The message is shown to the user."""


class RereadRequiredError(FileImportError):
    """A row has changed how earlier rows must be parsed, so the caller must restart from the first row.

    Validation catches this error. It reaches the user only if the file changes after validation.
    """

    def __init__(self) -> None:
        super().__init__("the file changed while it was being imported")


class NumericCell(str):
    """The text of a cell that the source stores as a number, in which a point is always a decimal point."""


@dataclass
class CellChunk:
    lines: Sequence[int]
    rows: Sequence[Any]
    errors: dict[int, str]
    """Error messages by line number."""


class Table(ABC):
    columns: list[str]
    fingerprint: str
    """A hash of the content, from which default submission ids are derived."""
    line_label = "line"
    """The word that precedes a record's number in messages."""
    is_verbatim = True
    """Whether spreadsheet heuristics are disabled, because a program wrote the source or by `--verbatim`."""
    has_metadata = False
    """Whether a `metadata` column holds JSON objects."""
    delimiter: str | None = None
    version: int | None = None
    """Set for a mutable source, whose rows replace those of an earlier import."""

    @abstractmethod
    def read_records(self) -> Iterator[Record]: ...

    @abstractmethod
    def get_progress(self) -> float:
        """Returns the fraction of the source that the current `read_records` call has consumed."""

    def get_cells(self, chunk: CellChunk, column: str) -> Sequence[str]:
        """Returns the cells of `column`. A subclass with nested values reports them in `chunk.errors`."""
        return list(map(itemgetter(self.columns.index(column)), chunk.rows))

    def join_cells(self, chunk: CellChunk, columns: Sequence[str]) -> Iterator[str]:
        """Returns the concatenated text of `columns` for each row."""
        return map("".join, zip(*(self.get_cells(chunk, column) for column in columns), strict=True))

    def split_into_chunks(self, records: Iterator[Record]) -> Iterator[CellChunk]:
        while batch := list(islice(records, min(CHUNK_ROWS, _MAX_CELLS_PER_CHUNK // len(self.columns) + 1))):
            errors = {line: row for line, row in batch if type(row) is str}
            if errors:
                batch = [record for record in batch if record[0] not in errors]
            yield CellChunk([line for line, _ in batch], [row for _, row in batch], errors)

    def find_column(self, name: str) -> str | None:
        """Returns the column named exactly `name`, or else the one with the same normalized name."""
        matches = [column for column in self.columns if column == name] or [
            column for column in self.columns if normalize_column_name(column) == normalize_column_name(name)
        ]
        if len(matches) > 1:
            raise FileImportError(f"{len(matches)} columns are named {quote_value(name)}; rename all but one")
        return matches[0] if matches else None

    def require_column(self, name: str) -> str:
        if column := self.find_column(name):
            return column
        raise FileImportError(
            f"no column is named {quote_value(name)}; there are {format_names(self.columns)}"
        )


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def derive_fingerprint(*parts: str) -> str:
    return sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:FINGERPRINT_DIGITS]


def format_names(columns: Sequence[str]) -> str:
    return ", ".join(quote_value(column) for column in columns[:30] if column)


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
