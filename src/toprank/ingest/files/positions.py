"""Compares the order of the scores with the positions that the file publishes."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from toprank.ingest.files.column import Column
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError
from toprank.problem import build_field_error, quote_value
from toprank.rules.score import Number

_POSITION = re.compile(r"\s*[T=#]?(\d{1,9})(?:st|nd|rd|th|[.=]|\.0)?\s*(?:/\s*\d+\s*)?")
_is_unranked = re.compile(r"dn[a-z]|ds?q|disq\w*|nc|mc|cut|wd|ret(?:ired)?", re.IGNORECASE).fullmatch
_IGNORE_HINT = "--position '' ignores that column"


class PositionColumn(Column):
    """Parses a cell that is not a position as None. With `rejects_unranked`, one such as DSQ is an error."""

    def __init__(self, name: str, rejects_unranked: bool) -> None:
        super().__init__(name)
        self._rejects_unranked = rejects_unranked

    def read_fast_path(self, cells: Sequence[str]) -> Sequence[int | None] | None:
        return None

    def read_cell(self, cell: str, line: int) -> int | None:
        if self._rejects_unranked and _is_unranked(cell.strip()):
            raise build_field_error(
                self.name, f"has {quote_value(cell)}, so the row has no rank; {_IGNORE_HINT}"
            )
        match = _POSITION.fullmatch(cell)
        return (int(match[1]) or None) if match else None


class PublishedOrder:
    """Counts, for each `order`, the pairs of adjacent rows that it ranks as their positions do."""

    def __init__(self, column: str, line_label: str) -> None:
        self._column_name = column
        self._line_label = line_label
        self._pair_counts: Counter[str] = Counter()
        self._first_pairs: dict[str, tuple[int, int]] = {}
        self._previous_row: tuple[int, int, Number] | None = None
        self._first_position_lines: list[int] = []

    def add(self, lines: Sequence[int], positions: Sequence[int | None], scores: Sequence[Number]) -> None:
        for line, position, score in zip(lines, positions, scores, strict=True):
            if position is None:
                continue
            previous_line, previous_position, previous_score = self._previous_row or (0, 0, score)
            self._previous_row = line, position, score
            if position == 1 and previous_position != 1 and len(self._first_position_lines) < 2:
                self._first_position_lines.append(line)
                if len(self._first_position_lines) > 1:
                    continue
            if position != previous_position and score != previous_score:
                order = "asc" if (position > previous_position) == (score > previous_score) else "desc"
                self._pair_counts[order] += 1
                self._first_pairs.setdefault(order, (previous_line, line))
            elif position < previous_position:
                self._first_pairs.setdefault("tie", (previous_line, line))

    def check_order(self, order: str, is_new_board: bool, options: ImportOptions) -> Iterator[str]:
        """Yields a warning if `order` contradicts the file's positions.

        For a new board whose rules the user did not choose, a clear contradiction raises `FileImportError`.
        """
        column, line_label = self._column_name, self._line_label
        opposite_order = "desc" if order == "asc" else "asc"
        agreeing_count, opposing_count = self._pair_counts[order], self._pair_counts[opposite_order]
        has_restart = len(self._first_position_lines) > 1
        if has_restart and not options.merge_tables:
            is_error = True
            message = (
                f"column `{column}` starts again at 1 in {line_label} {self._first_position_lines[1]}, so "
                "the file holds several rankings. Separate them with --board-column or --lines, or combine "
                "them with --merge-tables"
            )
        elif opposing_count > 3 * agreeing_count:
            is_error = not options.order
            message = f"column `{column}` ranks the scores in the order {opposite_order}, not {order}"
            message += f". If it holds the ranks, pass --order {opposite_order}" if is_new_board else ""
        elif not has_restart and (
            lines := self._first_pairs.get(opposite_order) or self._first_pairs.get("tie")
        ):
            # If many pairs disagree, the file is ranked by a different statistic, which is not an error.
            is_error = 0 < opposing_count <= max(1, agreeing_count // 3)
            message = (
                f"{line_label}s {lines[0]} and {lines[1]} can rank the other way round than column "
                f"`{column}` has them. Check their scores, or rank by the positions with --score {column!r} "
                "--order asc"
            )
        else:
            return
        if is_new_board and is_error:
            raise FileImportError(f"{message}; {_IGNORE_HINT}")
        yield f"{message}; {_IGNORE_HINT}"
