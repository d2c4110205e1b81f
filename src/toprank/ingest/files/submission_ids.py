"""Default submission ids: SERIES-LINE[-CONTEXT[-VERSION]]. This is a stored format.

A series is a file and its later versions, and SERIES is the file id of the first version. CONTEXT is the
row's context hash. VERSION is the id of the file that added the row, and is omitted for the first version.
0.1.0 wrote FINGERPRINT-LINE for every row, which parses as a row without a context hash.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from toprank.ingest.files.rows import ParsedRows, RowReader
from toprank.ingest.files.table import FINGERPRINT_DIGITS, derive_fingerprint

# A workbook's fingerprint ends with the sheet number.
_FINGERPRINT = rf"[0-9a-f]{{{FINGERPRINT_DIGITS}}}(?:\.\d+)?"
_ID = re.compile(rf"({_FINGERPRINT})-(\d{{1,15}})(?:-([0-9a-f]{{1,8}})(?:-({_FINGERPRINT}))?)?")


class ParsedId(NamedTuple):
    series: str
    line: int
    context: int
    file: str


def parse_id(submission_id: str) -> ParsedId | None:
    match = _ID.fullmatch(submission_id)
    return match and ParsedId(match[1], int(match[2]), int(match[3] or "0", 16), match[4] or match[1])


def list_file_ids(reader: RowReader, is_separate: bool) -> list[str]:
    """Returns the ids that the file can have as SERIES or VERSION. New rows use the first id.

    One file can start several series: a match list is imported for its home teams and for its away teams, and
    the rows that missed a window are imported again for that window.
    """
    fingerprint, mapping = reader.table.fingerprint, reader.mapping
    by_players = derive_fingerprint(fingerprint, *mapping.players)
    by_options = derive_fingerprint(by_players, mapping.score or "", *reader.windows)
    if is_separate or reader.windows:
        return [by_options, by_players, fingerprint]
    return (
        [by_players, by_options, fingerprint]
        if reader.context_column_names
        else [fingerprint, by_players, by_options]
    )


@dataclass
class IdFormat:
    series: str
    version: str | None = None

    def build_ids(self, rows: ParsedRows) -> list[str]:
        series, pairs = self.series, zip(rows.lines, rows.context_hashes, strict=True)
        if self.version:
            return [f"{series}-{line}-{context:x}-{self.version}" for line, context in pairs]
        return [f"{series}-{line}-{context:x}" if context else f"{series}-{line}" for line, context in pairs]
