"""Plans an import, and then previews or runs it. Planning and previewing change nothing on the server."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import msgspec

from toprank.client import Client, ToprankError
from toprank.client.responses import Entry
from toprank.ingest.files import board_rules, identity
from toprank.ingest.files.board_column import split_by_board
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.preview import rank_rows
from toprank.ingest.files.repeats import RepeatFinder, RepeatResult
from toprank.ingest.files.rows import ParsedRows, RowReader
from toprank.ingest.files.sender import ImportCounts, send_rows
from toprank.ingest.files.sources import open_table, translate_encoding_errors
from toprank.ingest.files.submission_ids import IdFormat, list_file_ids
from toprank.ingest.files.table import FileImportError, pluralize
from toprank.ingest.files.temp_database import TempDatabase
from toprank.ingest.files.validation import MAX_LISTED_ERRORS, FileValidator, ImportTarget, ValidationResult
from toprank.rules.board import Board, BoardRecord
from toprank.rules.definition import Definition

ProgressCallback = Callable[[float], None]
"""Receives the fraction of a step that is done."""


class InvalidRowsError(FileImportError):
    def __init__(self, message: str, errors: list[str]) -> None:
        super().__init__(message)
        self.errors = errors
        """Up to `MAX_LISTED_ERRORS` messages, each with the line, the column and the cause."""


@dataclass
class BoardPlan:
    name: str
    reader: RowReader
    definition: Definition
    new_board_rules: dict[str, Any] | None
    """The rules to create the board with, or None if it exists."""
    players: identity.PlayerSummary
    expected_counts: ImportCounts
    """The counts that result if the server accepts every row that is sent."""
    warnings: list[str] = field(default_factory=list)


@dataclass
class ImportPlan:
    boards: list[BoardPlan]
    warning: str | None


class Importer(ExitStack):
    """A context manager, which owns the open source and the temporary files."""

    def __init__(self, client: Client, options: ImportOptions) -> None:
        super().__init__()
        self._client = client
        self._options = options
        self._now = time.time_ns() // 1000

    def __enter__(self) -> Self:
        self._temp_db = self.enter_context(closing(TempDatabase()))
        return self

    def build_plan(self, board_name: str, source: str, on_progress: ProgressCallback) -> ImportPlan:
        """Reads and validates every row. Raises `FileImportError` if the import would give wrong results."""
        options, temp_db = self._options, self._temp_db
        # Load the board first, so that a missing board is reported before a large file is read.
        single_board = None if options.board_column else self._load_board(board_name)
        is_descending = single_board is None or single_board[0].definition.order == "desc"
        with translate_encoding_errors(options):
            table = self.enter_context(open_table(source, options, is_descending))
            targets = [
                ImportTarget(board_source, *(single_board or self._load_board(board_source.board_name)))
                for board_source in split_by_board(table, board_name, options, temp_db, on_progress)
            ]
            results = FileValidator(temp_db, targets, options, self._now).validate(on_progress)
        _require_valid_rows(results, options)
        file_ids = list_file_ids(results[0].reader, is_separate=options.repeats == "count")
        repeat_result = RepeatResult(IdFormat(file_ids[0]))
        existing_readers = [result.reader for result in results if not result.reader.is_new_board]
        if existing_readers and not table.version:
            repeat_result = RepeatFinder(
                self._client, temp_db, existing_readers, file_ids, options
            ).find_repeats()
        self._id_format = repeat_result.id_format
        board_plans = []
        for result, expected_counts in zip(results, self._compute_expected_counts(results), strict=True):
            try:
                board_plans.append(self._plan_board(result, expected_counts))
            except FileImportError as error:
                name = result.reader.source.board_name
                raise FileImportError(f"{name}: {error}" if options.board_column else error) from None
        if not options.rename and any(result.reader.name_column for result in results):
            identity.check_names(temp_db, self._client, table.line_label)
        return ImportPlan(board_plans, repeat_result.warning)

    def preview_ranks(self, plan: BoardPlan) -> list[Entry]:
        board = _compile_board(plan.name, plan.definition)
        return rank_rows(self._temp_db, board, plan.reader, self._read_valid_rows(plan.reader), self._now)

    def create_board(self, plan: BoardPlan) -> None:
        self._client.put_board(plan.name, **plan.new_board_rules or {})

    def run(
        self, plan: BoardPlan, on_progress: ProgressCallback, on_row_error: Callable[[str], None]
    ) -> ImportCounts:
        """Sends the rows. `on_row_error` receives a message for each row that is skipped or rejected."""
        reader, expected_counts, temp_db = plan.reader, plan.expected_counts, self._temp_db
        # Apply corrections first, so that resuming an interrupted import only has to add rows.
        sql = "SELECT player, id, is_restored FROM corrections WHERE board = ?"
        for player, submission_id, is_restored in temp_db.query(sql, reader.source.board_index):
            (self._client.approve if is_restored else self._client.void)(plan.name, player, submission_id)

        def read_new_rows() -> Iterator[ParsedRows]:
            for rows in self._read_valid_rows(reader):
                if rows.lines and expected_counts.accepted < plan.players.row_count:
                    sql = "SELECT line FROM repeats WHERE line BETWEEN ? AND ? AND board = ?"
                    repeats = temp_db.query(sql, rows.lines[0], rows.lines[-1], reader.source.board_index)
                    lines = {line for (line,) in repeats}
                    rows.filter_rows([line not in lines for line in rows.lines])
                yield rows
                on_progress(reader.source.get_progress())

        counts = replace(expected_counts, accepted=0, skipped=0, missed=Counter())
        # Skip the second read if there are no rows to send or to report.
        if expected_counts.accepted or expected_counts.skipped:
            send_rows(
                self._client,
                reader,
                read_new_rows(),
                self._id_format,
                self._options.backfill,
                counts,
                on_row_error,
            )
        if self._options.rename and counts.duplicates:
            identity.apply_renames(temp_db, self._client, reader.source.board_index)
        return counts

    def _compute_expected_counts(self, results: list[ValidationResult]) -> list[ImportCounts]:
        all_counts = [ImportCounts(result.valid_count, skipped=result.invalid_count) for result in results]
        sql = "SELECT board, count(*), sum(is_voided) FROM repeats GROUP BY board"
        for board_index, count, voided_count in self._temp_db.query(sql):
            counts = all_counts[board_index]
            counts.accepted -= count
            counts.duplicates, counts.voided = count - voided_count, voided_count
        sql = "SELECT board, count(*), sum(is_restored) FROM corrections GROUP BY board"
        for board_index, count, restored_count in self._temp_db.query(sql):
            counts = all_counts[board_index]
            counts.voided -= restored_count
            counts.replaced, counts.restored = count - restored_count, restored_count
        return all_counts

    def _load_board(self, name: str) -> tuple[Board, bool]:
        """Returns the board, and whether it has to be created."""
        try:
            fields = self._client.board(name)
        except ToprankError as error:
            if error.code != "board_not_found":
                raise
            if not self._options.create:
                raise FileImportError(f"{error.detail}; --create makes it") from None
            return _compile_board(name, board_rules.build_initial_definition(self._options, self._now)), True
        definition_fields = {
            field: value for field, value in fields.items() if field in Definition.__struct_fields__
        }
        definition = msgspec.convert(definition_fields, Definition)
        board_rules.require_same_rules(definition, self._options)
        return _compile_board(name, definition), False

    def _plan_board(self, result: ValidationResult, expected_counts: ImportCounts) -> BoardPlan:
        reader, options, temp_db = result.reader, self._options, self._temp_db
        definition, new_board_rules = reader.board.definition, None
        if reader.is_new_board:
            new_board_rules = board_rules.infer_rules(definition, options, reader)
            definition = msgspec.convert(new_board_rules, Definition)
        players = identity.summarize_players(temp_db, reader, result.valid_count)
        plan = BoardPlan(
            reader.source.board_name, reader, definition, new_board_rules, players, expected_counts
        )
        if not expected_counts.accepted:
            return plan
        identity.check_long_ids(temp_db, reader, options.player_prefix)
        if players.multi_row_player_count and not options.segment_changes:
            plan.warnings += identity.check_segments(temp_db, reader, players.player_count)
        if not (definition.operator == "sum" and players.multi_row_player_count):
            plan.warnings += result.published_order.check_order(
                definition.order, reader.is_new_board, options
            )
        plan.warnings += board_rules.list_warnings(
            definition, reader, reader.is_new_board and not options.order
        )
        return plan

    def _read_valid_rows(self, reader: RowReader) -> Iterator[ParsedRows]:
        for rows in reader.read():
            if reader.id_column and rows.lines:
                rows.errors.update(self._temp_db.list_id_conflicts(reader, rows.lines[0], rows.lines[-1]))
                rows.drop_invalid_rows()
            yield rows


def _compile_board(name: str, definition: Definition) -> Board:
    return Board(
        BoardRecord(0, name, 0, definition, [window.name for window in definition.list_window_definitions()])
    )


def _require_valid_rows(results: list[ValidationResult], options: ImportOptions) -> None:
    valid_count = sum(result.valid_count for result in results)
    invalid_count = sum(result.invalid_count for result in results)
    if valid_count and (options.skip_bad or not invalid_count):
        return
    if not invalid_count:
        raise FileImportError("there are no rows below the header")
    first_errors = sorted(error for result in results for error in result.first_errors)[:MAX_LISTED_ERRORS]
    errors = [f"{results[0].reader.table.line_label} {line}: {message}" for line, message in first_errors]
    can_skip = valid_count and not any(result.has_unparsed_results for result in results)
    hint = "; they hold no result, and --skip-bad imports the others" if can_skip else ""
    count_text = f"{invalid_count:,} of {pluralize(valid_count + invalid_count, 'row')}"
    raise InvalidRowsError(f"{errors[0]}. Nothing was imported, because of {count_text}{hint}", errors)
