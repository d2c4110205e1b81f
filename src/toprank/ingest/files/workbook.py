"""Reads Excel workbooks."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import date, time, timedelta
from itertools import islice
from typing import IO, Any

import openpyxl

from toprank.ingest.files.grid import Grid
from toprank.ingest.files.header import HeaderCandidate, find_header
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import CHUNK_ROWS, FileImportError, NumericCell, format_names
from toprank.problem import quote_value

_MAX_SHEET_ROWS = 2**20


class WorkbookTable(Grid):
    """Parsing a sheet is slow, so it is parsed once and its rows are cached in the file `spool`."""

    line_label = "row"

    def __init__(self, file: IO[bytes], spool: IO[bytes], options: ImportOptions) -> None:
        self._spool = spool
        try:
            # openpyxl warns about styles and extensions that it drops, which do not affect cell values.
            with (
                warnings.catch_warnings(action="ignore"),
                closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
            ):
                sheet, header = _select_sheet(workbook.worksheets, options)
                self.set_header(header, options)
                # Truncate rows to the header's width: one stray cell can make a row 16,384 cells wide.
                width = len(self.columns)
                rows = islice(
                    enumerate((row[:width] for row in _read_sheet_rows(sheet)), 1), header.line, None
                )
                while chunk := list(islice(rows, CHUNK_ROWS)):
                    pickle.dump(chunk, spool)
        except FileImportError:
            raise
        except Exception as error:  # openpyxl propagates any exception from zipfile, zlib or its own code.
            cause = quote_value(str(error) or type(error).__name__)
            raise FileImportError(f"the file is not a readable .xlsx workbook: {cause}") from None
        self.sheet_number = workbook.worksheets.index(sheet) + 1
        self._size = spool.tell()

    def get_progress(self) -> float:
        return self._spool.tell() / max(self._size, 1)

    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        self._spool.seek(0)
        while self._spool.tell() < self._size:
            yield from pickle.load(self._spool)


def _select_sheet(sheets: list[Any], options: ImportOptions) -> tuple[Any, HeaderCandidate]:
    titles = [sheet.title for sheet in sheets]
    if options.sheet is not None:
        if options.sheet not in titles:
            raise FileImportError(
                f"no sheet is named {quote_value(options.sheet)}; there are {format_names(titles)}"
            )
        sheets = [sheets[titles.index(options.sheet)]]
    results = [
        (
            sheet,
            find_header((HeaderCandidate(*row) for row in enumerate(_read_sheet_rows(sheet), 1)), options),
        )
        for sheet in sheets
    ]
    matches = [(sheet, header) for sheet, header in results if isinstance(header, HeaderCandidate)]
    if len(matches) > 1:
        raise FileImportError(
            f"choose with --sheet from {format_names([sheet.title for sheet, _ in matches])}"
        )
    if not matches:
        causes = (f"sheet {quote_value(sheet.title)}: {error}" for sheet, error in results[:3])
        raise FileImportError(". And in ".join(causes) or "the workbook has no sheets")
    return matches[0]


def _read_sheet_rows(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs write dimensions that are smaller than the sheet's data.
    for row_number, row in enumerate(sheet.iter_rows(), 1):
        # openpyxl generates all empty rows before a row, however large its row number is.
        if row_number > _MAX_SHEET_ROWS:
            raise FileImportError(
                f"the sheet {quote_value(sheet.title)} exceeds the .xlsx limit of {_MAX_SHEET_ROWS:,} rows"
            )
        yield [_format_cell(cell) for cell in row]


def _format_cell(cell: Any) -> str:
    value = cell.value
    if isinstance(value, time):
        return value.isoformat()
    if isinstance(value, timedelta):
        minutes, remainder = divmod(abs(value), timedelta(minutes=1))
        return f"{'-' if value.days < 0 else ''}{minutes}:{remainder.seconds:02}.{remainder.microseconds:06}"
    if isinstance(value, date):
        return value.isoformat()
    if type(value) is float and not value.is_integer():
        # Spreadsheets display 15 significant digits, so 0.1 + 0.2 is 0.3.
        return NumericCell(f"{value:.15g}")
    if type(value) in (int, float):
        # A sheet stores the id 007 as the number 7 with the format "000".
        digit_count = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return NumericCell(str(int(value)).zfill(digit_count))
    return "" if value is None else str(value)
