"""The base class of CSV files and worksheets: rows of cells below a header."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from itertools import dropwhile, starmap, takewhile

from toprank.ingest.files.header import (
    HEADER_SEARCH_LINES,
    YEAR_PATTERN,
    HeaderCandidate,
    count_nonempty_cells,
)
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError, Record, Table, normalize_column_name

_has_digit = re.compile(r"\d").search
_is_missing_result = re.compile(r"\W*|dn[a-z]|ds?q|nc|n/?a|ret(ired)?|wd|cut|e", re.IGNORECASE).fullmatch
_is_year = re.compile(YEAR_PATTERN).fullmatch
_COMMON_COLUMN_NAMES = {
    "score",
    "points",
    "pts",
    "time",
    "result",
    "player",
    "name",
    "team",
    "club",
    "driver",
}


class Grid(Table):
    def set_header(self, header: HeaderCandidate, options: ImportOptions) -> None:
        self.delimiter = header.delimiter
        self.columns = [cell.strip("\ufeff").strip() for cell in header.cells]
        while len(self.columns) > 1 and not self.columns[-1]:
            self.columns.pop()
        is_export = self.columns[:3] == ["rank", "player", "score"] and self.columns[-2:] == ["at", "name"]
        self.is_verbatim = is_export or options.verbatim
        self._header_line = header.line
        self._options = options
        self._score_index = None if options.count else self.columns.index(self.require_column(options.score))
        self._lowercase_columns = {column.lower() for column in self.columns if column and header.line}

    @abstractmethod
    def read_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yields every row below the header, with the line number at which it starts."""

    def read_records(self) -> Iterator[Record]:
        """Yields the data rows. Raises `FileImportError` if the source has a second table.

        A second table starts with another header, or with an empty row, a title and a data row.
        """
        width, score_index = len(self.columns), self._score_index
        # Label rows are buffered until a later row shows whether they are titles or rows of this table.
        labels: list[Record] = []
        follows_empty_row, last_line = False, 0
        for line, row in self._read_selected_rows():
            is_regular = len(row) == width and not (labels or follows_empty_row)
            if is_regular and score_index is not None and _has_digit(row[score_index]):
                last_line = line
                yield line, row
                continue
            row = row + [""] * (width - len(row))
            if not "".join(row).strip():
                if not follows_empty_row:
                    yield from starmap(self._check_width, labels)
                    last_line = labels[-1][0] if labels else last_line
                    labels, follows_empty_row = [], True
            elif (last_line or self._header_line) and self._is_header(row):
                self._check_next_table(last_line, line, row)
                labels, follows_empty_row = [], False
            elif len(labels) < HEADER_SEARCH_LINES and self._is_label(row, follows_empty_row):
                labels.append((line, row))
            else:
                if labels:
                    yield from self._resolve_labels(labels, follows_empty_row, last_line, line)
                yield self._check_width(line, row)
                labels, follows_empty_row, last_line = [], False, line
        yield from starmap(self._check_width, labels)

    def _read_selected_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Returns the rows within `--lines`, or all rows without that option."""
        rows, lines = self.read_rows(), self._options.lines
        if not lines:
            return rows
        return takewhile(lambda row: row[0] < lines.stop, dropwhile(lambda row: row[0] < lines.start, rows))

    def _resolve_labels(
        self, labels: list[Record], follows_empty_row: bool, last_line: int, data_line: int
    ) -> Iterator[Record]:
        """Returns the records for the `labels` between `last_line` and the data row at `data_line`.

        After an empty row, the labels start a second table. If the tables are merged, its titles are dropped.
        """
        if follows_empty_row and last_line and self._score_index is not None:
            self._check_next_table(last_line, data_line, None)
            labels = [(line, row) for line, row in labels if count_nonempty_cells(row) > 1]
        return starmap(self._check_width, labels)

    def _is_header(self, row: list[str]) -> bool:
        cells = set(map(str.lower, map(str.strip, row)))
        if self._score_index is None:
            return len(self._lowercase_columns & cells) >= min(2, len(self.columns))
        score = row[self._score_index].strip()
        is_name = _is_year(score) or not (_has_digit(score) or _is_missing_result(score))
        return bool(
            is_name
            and count_nonempty_cells(row) > 1
            and cells & (self._lowercase_columns | _COMMON_COLUMN_NAMES)
        )

    def _is_label(self, row: list[str], follows_empty_row: bool) -> bool:
        """Returns whether `row` has text but no result, like a title or a footnote."""
        is_title = count_nonempty_cells(row) == 1 < len(self.columns)
        if self._score_index is None:
            return is_title and follows_empty_row
        score = row[self._score_index].strip()
        return not _has_digit(score) and (is_title or not _is_missing_result(score))

    def _check_next_table(self, last_line: int, line: int, header: list[str] | None) -> None:
        """Raises `FileImportError` for the table at `line`, unless it can be merged with the previous one.

        `header` is None if the table has only a title. `last_line` is the last line of the previous table, or
        0 if that has no rows.
        """
        keys = list(map(normalize_column_name, (header or self.columns)[: len(self.columns)]))
        has_same_columns = keys == list(map(normalize_column_name, self.columns))
        if has_same_columns and (self._options.merge_tables or not last_line):
            return
        first_line = self._options.lines.start if self._options.lines else 1
        line_options = (
            f"--lines {first_line}-{last_line} or --lines {line}-" if last_line else f"--lines {line}-"
        )
        raise FileImportError(
            f"a second table starts at {self.line_label} {line}. Choose one with {line_options}"
            + (", or rank both together with --merge-tables" if has_same_columns else "")
        )

    def _check_width(self, line: int, row: list[str]) -> Record:
        width = len(self.columns)
        if "".join(row[width:]).strip():
            return line, (
                f"it has {len(row)} cells, and the table has {width} columns; "
                f"a value that holds {self.delimiter!r} needs quotes"
            )
        return line, row
