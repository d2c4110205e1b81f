"""Finds the rows that an earlier import has already submitted, using the boards' history.

The histories of a sample of the file's players identify the series that the file may continue (see
`submission_ids.py`). Only if there is such a series are the boards scanned for all of its submissions, which
are then compared with the rows exactly.
"""

import json
from dataclasses import dataclass

from toprank.client import Client
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.overlap import Overlap, SeriesMatcher
from toprank.ingest.files.rows import RowReader
from toprank.ingest.files.submission_ids import IdFormat
from toprank.ingest.files.table import FileImportError, pluralize
from toprank.ingest.files.temp_database import TempDatabase
from toprank.problem import quote_value
from toprank.rules.limits import MAX_SCAN_ROWS

_SAMPLE_ROWS = 48
_SAMPLE_ROWS_PER_END = 8
_MAX_SAMPLE_SUBMISSIONS = 50_000
_MAX_SERIES_PER_SCAN = 100


@dataclass
class RepeatResult:
    id_format: IdFormat
    warning: str | None = None


class RepeatFinder:
    """`readers` has a reader for each existing board, and `file_ids` is the result of `list_file_ids`."""

    def __init__(
        self,
        client: Client,
        temp_db: TempDatabase,
        readers: list[RowReader],
        file_ids: list[str],
        options: ImportOptions,
    ) -> None:
        self._client = client
        self._temp_db = temp_db
        self._readers = {reader.source.board_index: reader for reader in readers}
        self._file_ids = file_ids
        self._mode = options.repeats
        self._has_sum_board = any(reader.board.definition.operator == "sum" for reader in readers)
        self._row_count: int = temp_db.query_one("SELECT count(*) FROM rows")
        self._repeat_count = 0
        self._has_earlier_imports = self._is_continued = False
        self._compared_series: set[str] = set()
        self._deferred_error: FileImportError | None = None
        self._result = RepeatResult(IdFormat(file_ids[0]))

    def find_repeats(self) -> RepeatResult:
        """Fills the temporary tables `repeats` and `corrections`. A file can contain several series."""
        while self._new_row_count and (candidates := self._find_candidates()):
            matcher, previous_repeat_count = self._scan_series(candidates), self._repeat_count
            is_same_file_by_series = matcher.list_series(self._file_ids)
            for series in candidates:
                if self._new_row_count and series in is_same_file_by_series:
                    self._resolve_overlap(
                        matcher,
                        matcher.compare_series(series, is_same_file_by_series[series], self._row_count),
                    )
            self._compared_series.update(candidates)
            if self._repeat_count == previous_repeat_count:
                break
        if self._deferred_error and self._repeat_count * 2 <= self._row_count:
            raise self._deferred_error
        if self._mode == "replace" and self._has_earlier_imports and not self._is_continued:
            raise FileImportError(
                "no earlier import shares a row with this file, so --repeats replace has none to replace"
            )
        return self._result

    @property
    def _new_row_count(self) -> int:
        return self._row_count - self._repeat_count

    def _find_candidates(self) -> list[str]:
        """Returns the series that need a scan, in descending order of rows shared with the sample."""
        matcher, row_count = self._load_sample()
        is_same_file_by_series, candidates, edited_series = matcher.list_series(self._file_ids), [], []
        self._has_earlier_imports |= bool(is_same_file_by_series)
        for series, is_same_file in is_same_file_by_series.items():
            if series in self._compared_series or (self._mode == "count" and not is_same_file):
                continue
            sample = matcher.compare_series(series, is_same_file, row_count)
            if is_same_file and sample.shared_count == self._new_row_count and self._mode != "replace":
                # The sample covers the entire file, so no scan is needed.
                self._continue_series(matcher, sample)
                return []
            shared_threshold = 0 if self._mode else min(sample.earlier_count, row_count) / 2
            # Without `--repeats`, an edit changes which rows are sent only on a sum board.
            affects_import = self._has_sum_board or self._mode or not sample.missing_count
            if is_same_file or (
                affects_import and (sample.shared_count > shared_threshold or sample.has_same_scores)
            ):
                candidates.append(sample)
            elif sample.is_mostly_repeated:
                edited_series.append(series)
        if edited_series and not (candidates or self._repeat_count):
            self._import_edit_in_full(edited_series[0])
        candidates.sort(
            key=lambda sample: (-sample.shared_count, sample.missing_count, not sample.is_same_file)
        )
        return [sample.series for sample in candidates]

    def _load_sample(self) -> tuple[SeriesMatcher, int]:
        """Returns a matcher with the sampled players' submissions, and the row count of those players.

        Rows are sampled at both ends of the file, where new rows are added, and at even intervals.
        """
        rows = self._temp_db.query(
            """
            SELECT board, player FROM (
                SELECT board, player, row_number() OVER (ORDER BY line) - 1 AS n FROM rows
                WHERE line NOT IN (SELECT line FROM repeats)
            ) WHERE min(n, ?1 - 1 - n) < ?2 OR n % ?3 = 0 ORDER BY min(n, ?1 - 1 - n)
            """,
            self._new_row_count,
            _SAMPLE_ROWS_PER_END,
            -(-self._new_row_count // _SAMPLE_ROWS),
        )
        board_players = dict.fromkeys(rows)
        matcher, sampled_players, submission_count = SeriesMatcher(self._temp_db), [], 0
        for board_index, player in board_players:
            sampled_players.append((board_index, player))
            if reader := self._readers.get(board_index):
                submission_count += matcher.add_submissions(
                    reader, self._client.submissions(reader.source.board_name, player=player)
                )
            if submission_count > _MAX_SAMPLE_SUBMISSIONS and len(sampled_players) > 1:
                break
        sql = """
            SELECT count(*) FROM rows
            WHERE (board, player) IN (SELECT value ->> 0, value ->> 1 FROM json_each(?))
        """
        # Without submissions there is no series to compare, so this full table scan is skipped.
        return matcher, self._temp_db.query_one(sql, json.dumps(sampled_players)) if submission_count else 0

    def _scan_series(self, candidates: list[str]) -> SeriesMatcher:
        matcher = SeriesMatcher(self._temp_db)
        for start in range(0, len(candidates), _MAX_SERIES_PER_SCAN):
            prefixes = ",".join(f"{series}-" for series in candidates[start : start + _MAX_SERIES_PER_SCAN])
            for reader in self._readers.values():
                matcher.add_submissions(
                    reader,
                    self._client.submissions(
                        reader.source.board_name, id_prefix=prefixes, page_size=MAX_SCAN_ROWS
                    ),
                )
        return matcher

    def _resolve_overlap(self, matcher: SeriesMatcher, overlap: Overlap) -> None:
        """Decides whether the file extends the series of `overlap`, edits it, or is unrelated to it."""
        is_reformatted = _is_reformatted(matcher, overlap)
        if not is_reformatted:
            matcher.discard_matches_with_other_context()
        if self._has_only_additions(matcher, overlap):
            self._continue_series(matcher, overlap)
        elif self._mode:
            if self._is_selected_by_mode(overlap, is_reformatted):
                self._continue_series(matcher, overlap)
        elif is_reformatted:
            self._resolve_edit(matcher, overlap, overlap.same_content_count)
        elif overlap.is_related:
            self._resolve_edit(matcher, overlap, overlap.shared_count)

    def _is_selected_by_mode(self, overlap: Overlap, is_reformatted: bool) -> bool:
        """Returns whether the explicit `--repeats` mode makes the file continue the series of `overlap`."""
        if self._mode == "count":
            return False
        if overlap.is_related or is_reformatted:
            return True
        # Below the thresholds, `replace` applies only to the closest series, not to all that share a row.
        return overlap.shared_count > 0 and (self._mode == "skip" or not self._is_continued)

    def _resolve_edit(self, matcher: SeriesMatcher, overlap: Overlap, shared_count: int) -> None:
        """Handles a file that edits the series of `overlap`, when `--repeats` is not set."""
        if self._has_sum_board or overlap.series in self._file_ids:
            raise self._build_overlap_error(matcher, overlap, shared_count)
        if overlap.is_same_file:
            self._continue_series(matcher, overlap)  # Resume the interrupted import of an edited file.
        elif not self._repeat_count:
            self._import_edit_in_full(overlap.series)

    def _has_only_additions(self, matcher: SeriesMatcher, overlap: Overlap) -> bool:
        shared_count = overlap.shared_count
        adds_rows = shared_count < self._new_row_count
        if overlap.is_same_file:
            return not (overlap.missing_count and adds_rows)
        is_identified = overlap.is_context_known or (adds_rows and shared_count > 1)
        if overlap.missing_count or not (shared_count and is_identified and matcher.is_in_order()):
            return False
        if matcher.is_at_start_or_end(shared_count):
            return True
        if shared_count > 1 and self._has_sum_board and not self._mode:
            # Non-contiguous matches can be a coincidence, unless all matched series cover most of the file.
            self._deferred_error = self._deferred_error or self._build_overlap_error(
                matcher, overlap, shared_count
            )
        return shared_count > 1

    def _continue_series(self, matcher: SeriesMatcher, overlap: Overlap) -> None:
        self._repeat_count += matcher.record_repeats()
        if self._mode == "replace":
            matcher.record_corrections()
        # An interrupted import resumes with the same ids, since its last batch may still be in flight.
        is_resumed = (
            overlap.series == self._file_ids[0] and overlap.earlier_count and not overlap.missing_count
        )
        warning = None
        if not (self._mode or overlap.is_same_file):
            warning = (
                f"earlier imports have {pluralize(self._repeat_count, 'row')} of this file, so only the "
                "others count; if it is an unrelated file, --repeats count counts them all"
            )
        elif not self._mode and overlap.missing_count:
            warning = "another version of this file was imported too, and its other rows still count"
        id_format = IdFormat(overlap.series, None if is_resumed else self._file_ids[0])
        self._result = RepeatResult(self._result.id_format if self._is_continued else id_format, warning)
        self._is_continued = True

    def _import_edit_in_full(self, series: str) -> None:
        """Adds all rows to `series`, so that `--repeats replace` can later void those they supersede."""
        self._result = RepeatResult(
            IdFormat(series, self._file_ids[0]),
            "the file mostly repeats an earlier import, whose rows still count even where this file changes "
            "or omits them; --repeats replace voids those",
        )

    def _build_overlap_error(
        self, matcher: SeriesMatcher, overlap: Overlap, shared_count: int
    ) -> FileImportError:
        cause = (
            "this file was imported before with other options or results"
            if overlap.is_same_file
            else f"an earlier import has {shared_count:,} of this file's {self._row_count:,} rows"
        )
        if missing_submission := matcher.find_missing_submission():
            player, score = missing_submission
            cause += f". The file lacks some earlier rows, such as {quote_value(player)} with {score}"
        return FileImportError(
            f"{cause}. Nothing was imported. If the file holds separate results, --repeats count counts it "
            "in full. If it corrects that import, --repeats replace voids the rows that it lacks and adds "
            "its new ones. --repeats skip only adds its new ones"
        )


def _is_reformatted(matcher: SeriesMatcher, overlap: Overlap) -> bool:
    """Returns whether the file seems to repeat the series, with its unused cells in another format."""
    return (
        not overlap.is_related
        and overlap.has_same_scores
        and (overlap.same_content_count * 2 > overlap.row_count or matcher.is_in_order())
    )
