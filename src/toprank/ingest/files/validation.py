"""Validation: detects the table's number and date formats, and finds every row that is invalid."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from toprank.ingest.files.column import Column, FormatDetector
from toprank.ingest.files.column_mapping import build_column_mapping
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.positions import PublishedOrder
from toprank.ingest.files.rows import BoardSource, RowReader
from toprank.ingest.files.table import FileImportError, RereadRequiredError
from toprank.ingest.files.temp_database import TempDatabase
from toprank.rules.board import Board
from toprank.rules.limits import MAX_SEGMENT_VALUES

MAX_LISTED_ERRORS = 20


@dataclass
class ImportTarget:
    source: BoardSource
    board: Board
    is_new_board: bool
    """If true, `board` has only the rules that the options specify."""


@dataclass
class ValidationResult:
    reader: RowReader
    published_order: PublishedOrder
    valid_count: int = 0
    invalid_count: int = 0
    first_errors: list[tuple[int, str]] = field(default_factory=list)
    has_unparsed_results: bool = False

    def add_errors(self, errors: Iterable[tuple[int, str]]) -> int:
        count = 0
        for count, error in enumerate(errors, 1):
            if count <= MAX_LISTED_ERRORS:
                self.first_errors.append(error)
        self.first_errors = sorted(self.first_errors)[:MAX_LISTED_ERRORS]
        self.invalid_count += count
        return count


class FileValidator:
    def __init__(
        self, temp_db: TempDatabase, targets: list[ImportTarget], options: ImportOptions, now: int
    ) -> None:
        self._targets = targets
        self._has_history = not all(target.is_new_board for target in targets)
        self._temp_db = temp_db
        self._options = options
        self._now = now
        self._format_detectors: dict[tuple[str, str], FormatDetector] = {}

    def validate(self, on_progress: Callable[[float], None]) -> list[ValidationResult]:
        """Returns one result per target, and stores the valid rows in the temporary database."""
        while True:
            previous_change_count = self._count_format_changes()
            results = [self._validate_board(target, on_progress) for target in self._targets]
            # Repeat if a format changed: a later board's rows can change how earlier boards are parsed.
            if len(results) == 1 or self._count_format_changes() == previous_change_count:
                break
        for result in results:
            _require_resolved_formats(result.reader)
        return results

    def _count_format_changes(self) -> int:
        return sum(
            format_detector.format_name != format_detector.initial_format
            for format_detector in self._format_detectors.values()
        )

    def _validate_board(self, target: ImportTarget, on_progress: Callable[[float], None]) -> ValidationResult:
        reader, change_count = None, 0
        while True:
            mapping = build_column_mapping(target.source.table, target.board.definition, self._options)
            # A reader's column state is invalid after a format change, so the reader is rebuilt.
            if reader is None or reader.mapping != mapping or change_count != self._count_format_changes():
                change_count = self._count_format_changes()
                reader = RowReader(
                    target.source,
                    mapping,
                    target.board,
                    self._options,
                    self._now,
                    target.is_new_board,
                    self._format_detectors,
                )
            with suppress(RereadRequiredError):
                return self._run_pass(reader, on_progress)

    def _run_pass(self, reader: RowReader, on_progress: Callable[[float], None]) -> ValidationResult:
        result = ValidationResult(
            reader, PublishedOrder(reader.mapping.position or "", reader.table.line_label)
        )
        self._temp_db.clear_board(reader.source.board_index)
        for column in reader.number_columns:
            column.start_pass()
        # `MAX_SEGMENT_VALUES` is a limit per period, so it is checked only if one period contains all rows.
        is_single_period = reader.at_column is None or reader.time_validator.accepts_any_time
        values_by_segment: dict[Column, set[str]] = {
            column: set() for column in reader.segment_columns.values() if is_single_period
        }
        for rows in reader.read():
            for segment_column, values in values_by_segment.items():
                values.update(filter(None, rows.values[segment_column]))
                if len(values) > MAX_SEGMENT_VALUES:
                    raise FileImportError(
                        f"column `{segment_column.name}` has more values than a segment's limit of "
                        f"{MAX_SEGMENT_VALUES:,}"
                    )
            result.valid_count += len(rows.lines)
            result.add_errors(sorted(rows.errors.items()))
            result.has_unparsed_results |= rows.has_unparsed_results
            for column in reader.number_columns if rows.lines else ():
                column.record_values(rows.lines, rows.values[column])
            if reader.position_column:
                result.published_order.add(
                    rows.lines, rows.values[reader.position_column], rows.values[reader.score_column]
                )
            self._temp_db.add_rows(reader, rows, needs_content=self._has_history)
            on_progress(reader.source.get_progress())
        _resolve_decimal_marks(reader)
        for column in reader.number_columns:
            column.finish_pass(reader.table.line_label, self._options.plus)
        self._reject_zero_times(reader)
        if (
            reader.score_column.leader_score == 0
            and not reader.score_column.sign_stats.has_minus
            and result.invalid_count
        ):
            # The invalid row may be the leader's, whose gap cell is empty.
            result.has_unparsed_results = True
        if reader.id_column:
            self._temp_db.remove_id_conflicts(reader.source.board_index)
            if conflict_count := result.add_errors(self._temp_db.list_id_conflicts(reader)):
                result.valid_count -= conflict_count
                result.has_unparsed_results = True
        return result

    def _reject_zero_times(self, reader: RowReader) -> None:
        """Timing systems write zero for a missing result. A column of gaps has zeros only at its start."""
        score_column, definition = reader.score_column, reader.board.definition
        order = (self._options.order or "asc") if reader.is_new_board else definition.order
        is_race = (
            reader.uses_heuristics
            and score_column.has_times
            and order == "asc"
            and definition.operator != "sum"
        )
        if is_race and score_column.sign_stats.has_zero_after_nonzero and not score_column.rejects_zero:
            score_column.rejects_zero = True
            raise RereadRequiredError


def _resolve_decimal_marks(reader: RowReader) -> None:
    """Resolves an ambiguous decimal mark from the other columns, or from the delimiter and the decimals."""
    decimal_marks = {
        column.format_detector.format_name
        for column in reader.number_columns
        if column.format_detector.is_resolved
    }
    for column in reader.number_columns:
        if ambiguity := column.format_detector.ambiguity:
            if len(decimal_marks) == 1:
                column.set_decimal_mark(min(decimal_marks))
            elif reader.table.delimiter == ";" and (column.explicit_decimals or 0) >= 3:
                column.set_decimal_mark("comma" if "," in ambiguity[1] else "point")


def _require_resolved_formats(reader: RowReader) -> None:
    for column in (*reader.number_columns, reader.at_column):
        if column and column.format_detector.ambiguity:
            line, _, message = column.format_detector.ambiguity
            raise FileImportError(
                f"{reader.table.line_label} {line}: {message}; no other cell in the column shows which"
            )
