"""Finds the header of a CSV file or a sheet."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from statistics import mode

from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError, format_names, normalize_column_name
from toprank.problem import quote_value

HEADER_SEARCH_LINES = 100
"""The maximum number of lines that are searched for the header."""

YEAR_PATTERN = r"(?:19|20)\d\d"
"""A year is the only kind of number that is common as a column name."""
_is_numeric = re.compile(rf"(?!{YEAR_PATTERN}$)[+-]?\d[\d.,: ]*").fullmatch


@dataclass
class HeaderCandidate:
    line: int
    cells: list[str]
    delimiter: str | None = None


def find_header(
    candidates: Iterable[HeaderCandidate], options: ImportOptions
) -> HeaderCandidate | FileImportError:
    """Returns the header, or an error that is not raised because another sheet may have a header.

    `candidates` contains each line once per delimiter. With `--lines`, the header is the last match up to the
    first selected line, or else the next match.
    """
    first_line = options.lines.start if options.lines else 1
    required_keys = set(map(normalize_column_name, options.required_columns))
    header, other_candidates = None, []
    for line, matching_candidates in groupby(candidates, attrgetter("line")):
        if line >= first_line + HEADER_SEARCH_LINES or (header and line > first_line):
            break
        for candidate in reversed(list(matching_candidates)):
            if options.header is not False and required_keys <= set(
                map(normalize_column_name, candidate.cells)
            ):
                header = candidate
            elif line >= first_line and "".join(candidate.cells).strip():
                other_candidates.append(candidate)
    if header:
        is_data = not options.count and options.header is None and _is_numeric(options.score.strip())
        return _build_no_header_error(header) if is_data else header
    if not other_candidates:
        return FileImportError("the file is empty")
    if options.header is False:
        typical_row = _get_typical_row(other_candidates)
        return HeaderCandidate(
            0, [str(index + 1) for index in range(len(typical_row.cells))], typical_row.delimiter
        )
    widest_row = max(other_candidates, key=lambda candidate: count_nonempty_cells(candidate.cells))
    names = [cell.strip() for cell in widest_row.cells]
    if options.header is None and any(map(_is_numeric, names)):
        return _build_no_header_error(_get_typical_row(other_candidates))
    keys = set(map(normalize_column_name, names))
    missing_names = " or ".join(
        quote_value(name) for name in options.required_columns if normalize_column_name(name) not in keys
    )
    return FileImportError(
        f"no column is named {missing_names}; choose with --player and --score from {format_names(names)}"
    )


def count_nonempty_cells(cells: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _get_typical_row(candidates: Sequence[HeaderCandidate]) -> HeaderCandidate:
    """Returns the first row of the most common width.

    The comma is the last delimiter tried, since numbers and names often contain commas.
    """
    for delimiter in "\t;|,":
        matching_candidates = [
            candidate for candidate in candidates if candidate.delimiter in (delimiter, None)
        ]
        width = mode(len(candidate.cells) for candidate in matching_candidates) if matching_candidates else 0
        if width > 1:
            return next(candidate for candidate in matching_candidates if len(candidate.cells) == width)
    return candidates[0]


def _build_no_header_error(row: HeaderCandidate) -> FileImportError:
    numeric_flags = [bool(_is_numeric(cell.strip())) for cell in row.cells]
    player_index = next((index for index, is_numeric in enumerate(numeric_flags) if not is_numeric), 0)
    score_indexes = [
        index for index, is_numeric in enumerate(numeric_flags) if is_numeric and index != player_index
    ]
    score_index = next(
        (index for index in score_indexes if index > player_index),
        score_indexes[-1] if score_indexes else player_index + 1,
    )
    return FileImportError(
        f"the row {format_names(row.cells)} has a number, so the file seems to have no header. To choose "
        f"columns by number, pass --no-header --player {player_index + 1} --score {score_index + 1} (or "
        "--header, if that row does name the columns)"
    )
