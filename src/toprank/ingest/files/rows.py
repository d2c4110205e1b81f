"""Parses a table's rows, and validates them against the rules of one board."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any
from zlib import crc32
from zoneinfo import ZoneInfo

from toprank.ingest.files.column import Column, FormatDetector
from toprank.ingest.files.column_mapping import ColumnMapping
from toprank.ingest.files.dates import DateColumn, TimeValidator
from toprank.ingest.files.numbers import NumberColumn
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.positions import PositionColumn
from toprank.ingest.files.table import CellChunk, FileImportError, Record, Table, normalize_column_name
from toprank.ingest.files.text import MetadataColumn, TextColumn, is_error_cell, join_ids
from toprank.problem import quote_value
from toprank.rules.board import Board

_SUMMARY_LABELS = {
    change_case(word) + colon
    for word in ("total", "totals", "sum", "grand total", "subtotal", "average", "avg", "mean", "median")
    for change_case in (str.lower, str.capitalize, str.title, str.upper)
    for colon in ("", ":")
}
# Matches nonzero digits, ditto marks, "same time", even par, and the winner's entry in a gap column.
_may_be_result = re.compile(
    r"""[1-9]|^(?:["\u2033\u3003]|''|,,|[sm]\.?t\.?|ditto|same.*|e(?:ven)?|leader|winner)$""", re.IGNORECASE
).search


@dataclass
class BoardSource:
    """The rows of `table` that are imported into one board."""

    board_index: int
    board_name: str
    table: Table
    read_records: Callable[[], Iterator[Record]]
    get_progress: Callable[[], float]


@dataclass
class ParsedRows:
    lines: Sequence[int]
    values: dict[Column, Sequence[Any]]
    errors: dict[int, str]
    context_hashes: Sequence[int]
    """A checksum of each row's cells that the board's history does not store, or 0 if there are none."""
    has_unparsed_results: bool
    """Whether an invalid row seems to contain a result, so that skipping it would make the board wrong."""

    def get_values(self, column: Column | None, default: object = None) -> Iterable[Any]:
        return self.values[column] if column else repeat(default, len(self.lines))

    def drop_invalid_rows(self) -> None:
        if self.errors:
            self.filter_rows([line not in self.errors for line in self.lines])

    def filter_rows(self, mask: Sequence[bool]) -> None:
        self.lines = list(compress(self.lines, mask))
        self.context_hashes = list(compress(self.context_hashes, mask))
        self.values = {column: list(compress(values, mask)) for column, values in self.values.items()}


class RowReader:
    """Parses the rows of one board. Its columns keep their detected state, so later reads never restart.

    All readers of a file share `format_detectors`, since its boards use the same number and date formats.
    """

    def __init__(
        self,
        source: BoardSource,
        mapping: ColumnMapping,
        board: Board,
        options: ImportOptions,
        now: int,
        is_new_board: bool,
        format_detectors: dict[tuple[str, str], FormatDetector],
    ) -> None:
        self.source = source
        self.table = table = source.table
        self.mapping = mapping
        self.board = board
        self.is_new_board = is_new_board
        self.uses_heuristics = not table.is_verbatim
        self._player_prefix = options.player_prefix
        self._summary_labels = {self._player_prefix + word for word in _SUMMARY_LABELS}
        definition = board.definition

        def build_text_column(name: str, is_optional: bool = False, is_id: bool = True) -> TextColumn:
            unescape_formulas = table.delimiter is not None
            return TextColumn(
                name,
                use_heuristics=self.uses_heuristics,
                unescape_formulas=unescape_formulas,
                is_optional=is_optional,
                is_id=is_id,
            )

        def get_format_detector(
            name: str, option: str, initial_format: str, explicit_format: str | None
        ) -> FormatDetector:
            return format_detectors.setdefault(
                (name, option),
                FormatDetector(name, table.line_label, option, initial_format, explicit_format),
            )

        def build_number_column(name: str, decimals: int | None) -> NumberColumn:
            # Spreadsheets use the semicolon as the delimiter in locales whose decimal mark is the comma.
            is_point_ambiguous = table.delimiter == ";" or decimals == 0
            format_detector = get_format_detector(name, "--decimal-mark", "point", options.decimal_mark)
            column = NumberColumn(name, decimals, format_detector, is_point_ambiguous)
            column.rejects_rounded = self.uses_heuristics
            return column

        windows = [board.get_window(name, "--only-window") for name in options.only_windows or board.windows]
        self.windows = tuple(sorted(set(options.only_windows)))
        self.time_validator = time_validator = TimeValidator(windows, now, options.backfill)
        if mapping.at is None and (reason := time_validator.get_rejection_reason(now)):
            raise FileImportError(f"without --at the scores are dated now, which {reason}")

        self._player_part_columns = [
            build_text_column(name, is_optional=len(mapping.players) > 1) for name in mapping.players
        ]
        self.player_column = self._player_part_columns[0]
        if len(mapping.players) > 1 or self._player_prefix:
            self.player_column = TextColumn(
                " + ".join(mapping.players), use_heuristics=False, unescape_formulas=False
            )
        self.score_column = build_number_column(
            mapping.score or "--count", options.decimals if is_new_board else definition.decimals
        )
        self.score_column.bounds = board.min_score, board.max_score
        self.score_column.has_times = not is_new_board and definition.format == "time"
        self.tiebreaker_columns = [
            build_number_column(name, None if is_new_board else tiebreaker.decimals) if name else None
            for name, tiebreaker in zip(mapping.tiebreakers, definition.tiebreakers, strict=True)
        ]
        self.number_columns = [self.score_column, *filter(None, self.tiebreaker_columns)]
        for tiebreaker in self.number_columns[1:]:
            tiebreaker.is_empty_zero = definition.operator == "sum"
        self.segment_columns = {
            segment: build_text_column(name, is_optional=True) for segment, name in mapping.segments.items()
        }
        self.id_column = build_text_column(mapping.id) if mapping.id else None
        self.at_column = None
        if mapping.at:
            format_detector = get_format_detector(mapping.at, "--date-order", "day-first", options.date_order)
            self.at_column = DateColumn(
                mapping.at, ZoneInfo(definition.timezone), format_detector, time_validator
            )
        self.name_column = (
            build_text_column(mapping.name, is_optional=True, is_id=False) if mapping.name else None
        )
        self.metadata_column = MetadataColumn(mapping.metadata) if mapping.metadata else None
        self.position_column = (
            PositionColumn(mapping.position, definition.operator != "sum") if mapping.position else None
        )
        context = {*mapping.get_unused_columns(), *filter(None, (mapping.id, mapping.metadata))}
        self.context_column_names = sorted(context, key=normalize_column_name)

    def read(self) -> Iterator[ParsedRows]:
        # A chunk that ends with a summary label is buffered until it is known whether more rows follow.
        pending_rows = None
        for rows in self._read_chunks():
            if pending_rows and not rows.lines:
                pending_rows.errors.update(rows.errors)
                pending_rows.has_unparsed_results |= rows.has_unparsed_results
                continue
            if pending_rows:
                yield pending_rows
                pending_rows = None
            if (
                self.uses_heuristics
                and rows.lines
                and rows.values[self.player_column][-1] in self._summary_labels
            ):
                pending_rows = rows
            else:
                yield rows
        if pending_rows:
            self._reject_trailing_summary(pending_rows)
            yield pending_rows

    def _reject_trailing_summary(self, rows: ParsedRows) -> None:
        """Rejects trailing rows with a summary label, whatever their score, since a total can be stale."""
        for line, player in zip(reversed(rows.lines), reversed(rows.values[self.player_column]), strict=True):
            if player not in self._summary_labels:
                break
            rows.errors[line] = (
                f"column `{self.player_column.name}` has {quote_value(player)} at the end of the table, "
                "so it looks like a summary; --verbatim imports it as a player"
            )
        rows.drop_invalid_rows()

    def _read_chunks(self) -> Iterator[ParsedRows]:
        running_total = 0
        for chunk in self.table.split_into_chunks(self.source.read_records()):
            rows = self._read_chunk(chunk)
            if self.uses_heuristics:
                running_total = self._reject_total_rows(rows, running_total)
            yield rows

    def _read_chunk(self, chunk: CellChunk) -> ParsedRows:
        lines, errors, has_unparsed_results = chunk.lines, chunk.errors, bool(chunk.errors)

        def read_column(column: Column) -> Sequence[Any]:
            return column.read_cells(lines, self.table.get_cells(chunk, column.name), errors)

        positions = read_column(self.position_column) if self.position_column else [None] * len(lines)
        unranked_lines = set(errors)
        parts = list(map(read_column, self._player_part_columns))
        players = parts[0] if len(parts) == 1 else list(map(join_ids, zip(*parts, strict=True)))
        if self.player_column not in self._player_part_columns:
            players = self.player_column.read_cells(
                lines, [self._player_prefix + player if player else "" for player in players], errors
            )
        score_cells = (
            self.table.get_cells(chunk, self.mapping.score) if self.mapping.score else ["1"] * len(lines)
        )
        values: dict[Column, Sequence[Any]] = {
            self.player_column: players,
            self.score_column: self.score_column.read_cells(lines, score_cells, errors),
        }
        other_columns = (
            *self.number_columns[1:],
            *self.segment_columns.values(),
            self.id_column,
            self.at_column,
            self.name_column,
            self.metadata_column,
        )
        values |= {column: read_column(column) for column in other_columns if column}
        if self.position_column:
            values[self.position_column] = positions
        if errors:
            has_unparsed_results |= any(
                position or score is not None or is_error_cell(cell.strip()) or _may_be_result(cell.strip())
                for line, cell, score, position in zip(
                    lines, score_cells, values[self.score_column], positions, strict=True
                )
                if line in errors and line not in unranked_lines
            )
        hashes = [0] * len(lines)
        if self.context_column_names:
            texts = self.table.join_cells(chunk, self.context_column_names)
            hashes = [crc32(text.replace(" ", "").encode(errors="replace")) for text in texts]
        rows = ParsedRows(lines, values, errors, hashes, has_unparsed_results)
        rows.drop_invalid_rows()
        return rows

    def _reject_total_rows(self, rows: ParsedRows, running_total: Any) -> Any:
        """Rejects a row with a summary label whose score is `running_total`. Returns the updated total.

        A player can be named Total, but is unlikely to also have the sum of all previous scores.
        """
        players, scores = rows.values[self.player_column], rows.values[self.score_column]
        if self._summary_labels.isdisjoint(players):
            return running_total + sum(scores)
        for line, player, score in zip(rows.lines, players, scores, strict=True):
            if player in self._summary_labels and running_total and abs(score - running_total) < 1:
                rows.errors[line] = (
                    f"column `{self.player_column.name}` has {quote_value(player)} beside the sum "
                    "of the scores "
                    "above, so it looks like a total; --verbatim imports it as a player"
                )
            else:
                running_total += score
        rows.drop_invalid_rows()
        return running_total
