"""Reads CSV, TSV and other delimited text."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

from toprank.ingest.files.grid import Grid
from toprank.ingest.files.header import HeaderCandidate, find_header
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError

_DELIMITERS = ",;\t|"


class CsvTable(Grid):
    """The header is the first line that one of `_DELIMITERS` splits into the required column names."""

    delimiter: str

    def __init__(self, text: TextIO, size: int, options: ImportOptions) -> None:
        self._text = text
        self._size = size
        header = find_header(self._list_header_candidates(), options)
        if isinstance(header, FileImportError):
            raise header
        self.set_header(header, options)
        text.seek(0)
        self._has_space_after_delimiter = f"{self.delimiter} " in next(
            islice(text, max(header.line - 1, 0), None)
        )

    def get_progress(self) -> float:
        return self._text.buffer.tell() / self._size

    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        self._text.seek(0)
        body_lines = islice(self._text, self._header_line, None)
        # Without `strict`, an unclosed quote would merge all following rows into one cell.
        reader = csv.reader(
            body_lines,
            delimiter=self.delimiter,
            skipinitialspace=self._has_space_after_delimiter,
            strict=True,
        )
        line = first_line = self._header_line + 1
        try:
            for row in reader:
                yield line, row
                line = first_line + reader.line_num
        except csv.Error as error:
            raise FileImportError(
                f"line {line}: a quote is not closed where its cell ends ({error})"
            ) from None

    def _list_header_candidates(self) -> Iterator[HeaderCandidate]:
        self._text.seek(0)
        for line, text in enumerate(self._text, 1):
            for delimiter in _DELIMITERS:
                with suppress(csv.Error):
                    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
                    yield HeaderCandidate(line, cells, delimiter)
