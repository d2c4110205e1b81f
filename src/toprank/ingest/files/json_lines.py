"""Reads JSON Lines: one object per line, either flat or shaped like the API's entries."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import islice, repeat
from typing import Any, TextIO

import msgspec

from toprank.client.exchange import encode_json
from toprank.ingest.files.column_mapping import list_named_columns
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import (
    CHUNK_ROWS,
    CellChunk,
    FileImportError,
    NumericCell,
    Record,
    RereadRequiredError,
    Table,
)
from toprank.rules.decoding import convert_validation_error

Row = dict[str, Any]

_MAX_COLUMNS = 1000
_decode_row = msgspec.json.Decoder(Row, float_hook=Decimal).decode


class JsonLinesTable(Table):
    """Flattens `segments` and `tiebreakers` into columns such as `segments.region` and `tiebreakers.1`.

    Any other nested value is flattened if an option names its path, as in `--player driver.code`.
    """

    has_metadata = True

    def __init__(self, text: TextIO, size: int, options: ImportOptions) -> None:
        self._text = text
        self._size = size
        self._nested_paths = {"segments", "tiebreakers"}
        for name in list_named_columns(options):
            self._nested_paths.update(
                name[:index] for index, character in enumerate(name) if character == "."
            )
        self.columns = []
        first_records = list(islice(self._read_flat_objects(), CHUNK_ROWS))
        self._discover_columns(iter(first_records))
        if not self.columns:
            line, message = next((record for record in first_records if record[1]), (1, "it has no fields"))
            raise FileImportError(f"{self.line_label} {line}: {message}")

    def get_progress(self) -> float:
        return self._text.buffer.tell() / self._size

    def read_records(self) -> Iterator[Record]:
        """An object can omit fields, so a new column can appear on any line, and requires a reread."""
        columns, records = set(self.columns), self._read_flat_objects()
        for line, row in records:
            if type(row) is dict and not columns.issuperset(row):
                self._discover_columns(iter([(line, row)]))
                self._discover_columns(records)
                raise RereadRequiredError
            yield line, row

    def get_cells(self, chunk: CellChunk, column: str) -> Sequence[str]:
        values: list[Any] = list(map(dict.get, chunk.rows, repeat(column)))
        if column == "metadata":
            return ["" if value is None else encode_json(value).decode() for value in values]
        value_types = set(map(type, values))
        if value_types <= {str}:
            return values
        if value_types <= {int, Decimal}:
            return list(map(NumericCell, values))
        cells = []
        for line, value in zip(chunk.lines, values, strict=True):
            if isinstance(value, bool | list | dict):
                hint = f"; `{column}.FIELD` names one of its fields" if isinstance(value, dict) else ""
                chunk.errors.setdefault(line, f"column `{column}` must be text or a number{hint}")
                value = None
            cells.append(value if isinstance(value, str) else "" if value is None else NumericCell(value))
        return cells

    def join_cells(self, chunk: CellChunk, columns: Sequence[str]) -> Iterator[str]:
        for row in chunk.rows:
            yield "".join(str(value) for value in map(row.get, columns) if value is not None)

    def _read_objects(self) -> Iterator[Record]:
        self._text.seek(0)
        for line, text in enumerate(self._text, 1):
            try:
                yield line, _decode_row(text)
            except msgspec.ValidationError as error:
                yield (
                    line,
                    "each line must be one JSON object "
                    f"({convert_validation_error(error, Row, msgspec.UNSET)})",
                )
            except (msgspec.DecodeError, RecursionError) as error:
                if text.strip():
                    yield line, f"each line must be one JSON object ({error})"
            except ArithmeticError:
                yield line, "a number's exponent is too large"

    def _read_flat_objects(self) -> Iterator[Record]:
        paths = sorted(self._nested_paths)  # A parent path sorts before its children.
        for line, row in self._read_objects():
            for path in () if type(row) is str or self._nested_paths.isdisjoint(row) else paths:
                if isinstance(row.get(path), dict | list):
                    value = row.pop(path)
                    for key, child in value.items() if isinstance(value, dict) else enumerate(value, 1):
                        row[f"{path}.{key}"] = child
            yield line, row

    def _discover_columns(self, records: Iterator[Record]) -> None:
        columns = dict.fromkeys(self.columns)
        for _, row in records:
            if type(row) is dict:
                columns |= row
            if len(columns) > _MAX_COLUMNS:
                raise FileImportError(f"the objects have more than {_MAX_COLUMNS} different fields")
        self.columns = list(columns)
