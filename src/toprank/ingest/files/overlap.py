"""Measures how many of a file's rows an earlier import has submitted."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice, repeat

from toprank.client.responses import Submission
from toprank.ingest.files.rows import RowReader
from toprank.ingest.files.submission_ids import parse_id
from toprank.ingest.files.table import CHUNK_ROWS
from toprank.ingest.files.temp_database import TempDatabase, hash_contents

_MIN_SIGNIFICANT_ROWS = 10
_MIN_SIGNIFICANT_SCORES = 4
"""A match below both thresholds is often a coincidence, since a game may have only three possible scores."""

_SCHEMA = """
    DROP TABLE IF EXISTS earlier;
    CREATE TABLE earlier (series, line, context, file, board, player, id, score, at, content, is_voided);
    CREATE INDEX earlier_by_series ON earlier (series);
    CREATE TABLE IF NOT EXISTS matches (line INTEGER PRIMARY KEY, board, earlier, content, is_voided, kind);
"""
_MATCH_SAME_LINES = """
    INSERT OR IGNORE INTO matches SELECT line, board, earlier.rowid, content, false, 'equal'
    FROM earlier CROSS JOIN rows NOT INDEXED USING (board, line, content, context)
    WHERE series = ? AND NOT is_voided AND line NOT IN (SELECT line FROM repeats)
"""
# Pairs the remaining rows by `key`, one to one and in order. A context of 0 is unknown, and can match any.
_MATCH_BY_KEY = """
    WITH unmatched AS MATERIALIZED (
        SELECT rowid AS earlier, line, content, context FROM earlier
        WHERE series = :series AND is_voided = :is_voided AND rowid NOT IN (SELECT earlier FROM matches)
    )
    INSERT INTO matches
    SELECT new.line, board, old.earlier, content, :is_voided, CASE
        WHEN new.context = old.context OR :is_same_file THEN 'equal'
        WHEN 0 IN (new.context, old.context) THEN 'unknown' ELSE 'different' END
    FROM (
        SELECT line, board, content, context, row_number() OVER (PARTITION BY {key} ORDER BY line) AS n
        FROM rows WHERE content IN (SELECT content FROM unmatched)
            AND line NOT IN (SELECT line FROM repeats) AND line NOT IN (SELECT line FROM matches)
            -- A row appended below those imported is a new event, even if it equals a voided one.
            AND (NOT :is_voided OR line < (SELECT max(line) FROM matches)
                OR (line, content) IN (SELECT line, content FROM unmatched))
    ) AS new JOIN (
        SELECT earlier, content, context, row_number() OVER (PARTITION BY {key} ORDER BY earlier) AS n
        FROM unmatched
    ) AS old USING ({key}, n)
"""
_SELECT_NEW_CONTENTS = "SELECT content FROM rows WHERE line NOT IN (SELECT line FROM repeats) ORDER BY line"
_FROM_MISSING = (
    "FROM earlier WHERE series = ? AND NOT is_voided AND rowid NOT IN (SELECT earlier FROM matches)"
)


@dataclass
class Overlap:
    series: str
    is_same_file: bool
    """Whether a file with the same fingerprint has added rows to the series."""
    row_count: int
    shared_count: int
    """The number of the file's rows that the series contains, voided or not."""
    voided_count: int
    is_context_known: bool
    same_content_count: int
    """`shared_count` plus the number of rows that differ only in their context hash."""
    earlier_count: int
    """The number of the series' submissions that are not voided."""
    earlier_player_count: int
    earlier_score_count: int

    @property
    def missing_count(self) -> int:
        """The number of the series' submissions that are not voided and not in the file."""
        return self.earlier_count - self.shared_count + self.voided_count

    @property
    def is_mostly_repeated(self) -> bool:
        fraction = 0.5 if self.shared_count >= _MIN_SIGNIFICANT_ROWS else 0.75
        return self.shared_count > max(1, min(self.row_count / 2, self.earlier_count * fraction))

    @property
    def is_related(self) -> bool:
        return self.is_same_file or self.is_mostly_repeated

    @property
    def has_same_scores(self) -> bool:
        """Whether the file has at least 90% of the series' rows if context hashes are ignored.

        A spreadsheet can reformat every unused cell, such as a date. Equal rows are not significant if each
        player has one row and all scores are equal, as in an attendance list.
        """
        is_varied = self.earlier_score_count > 1 or self.earlier_count > self.earlier_player_count
        is_significant = self.earlier_score_count >= _MIN_SIGNIFICANT_SCORES or (
            is_varied and self.same_content_count >= _MIN_SIGNIFICANT_ROWS
        )
        return is_significant and self.same_content_count >= 0.9 * self.earlier_count


class SeriesMatcher:
    """Stores submissions of earlier imports in the temporary database, and matches them with the rows."""

    def __init__(self, temp_db: TempDatabase) -> None:
        self._temp_db = temp_db
        self._series = ""
        temp_db.execute(_SCHEMA)

    def add_submissions(self, reader: RowReader, submissions: Iterable[Submission]) -> int:
        """Stores the submissions that have a default import id and count in a window of this import.

        Returns the number of submissions examined.
        """
        iterator, submission_count, windows = (
            iter(submissions),
            0,
            set(reader.windows or reader.board.windows),
        )
        while batch := list(islice(iterator, CHUNK_ROWS)):
            submission_count += len(batch)
            relevant_items = (item for item in batch if not windows.isdisjoint(item.windows))
            if not (
                pairs := [(parsed_id, item) for item in relevant_items if (parsed_id := parse_id(item.id))]
            ):
                continue
            ids, items = zip(*pairs, strict=True)
            players = [item.player for item in items]
            numbers = list(zip(*((item.score, *item.tiebreakers) for item in items), strict=True))
            segments = [
                [item.segments.get(name) for item in items] for name in reader.board.definition.segments
            ]
            self._temp_db.insert(
                "earlier",
                {
                    **dict(zip(("series", "line", "context", "file"), zip(*ids, strict=True), strict=True)),
                    "board": repeat(reader.source.board_index),
                    "player": players,
                    "content": hash_contents(reader, players, numbers, segments, (item.at for item in items)),
                    "id": (item.id for item in items),
                    "score": (str(item.score) for item in items),
                    "at": (item.at.timestamp() for item in items),
                    "is_voided": (item.status == "voided" for item in items),
                },
            )
        return submission_count

    def list_series(self, file_ids: Collection[str]) -> dict[str, bool]:
        """Maps each series, newest first, to whether one of `file_ids` has added rows to it.

        Omits a series of other files whose submissions are all voided.
        """
        sql = f"""
            SELECT series, max(file IN ({", ".join("?" * len(file_ids))})) AS is_same_file FROM earlier
            GROUP BY series HAVING is_same_file OR NOT min(is_voided) ORDER BY max(at) DESC
        """
        return dict(self._temp_db.query(sql, *file_ids))

    def compare_series(self, series: str, is_same_file: bool, row_count: int) -> Overlap:
        """Matches the rows with `series`. The methods below use the matches of the latest call."""
        temp_db, self._series = self._temp_db, series
        temp_db.execute("CREATE INDEX IF NOT EXISTS rows_by_content ON rows (content, context)")
        temp_db.execute("DELETE FROM matches")
        temp_db.query(_MATCH_SAME_LINES, series)
        for is_voided in (False, True):
            for key in ("content, context", "content"):
                parameters = {"series": series, "is_same_file": is_same_file, "is_voided": is_voided}
                temp_db.execute(_MATCH_BY_KEY.format(key=key), parameters)
        match_counts = temp_db.query_one(
            """
            SELECT count(*) FILTER (WHERE kind != 'different'),
                count(*) FILTER (WHERE kind != 'different' AND is_voided),
                count(*) FILTER (WHERE kind = 'unknown') = 0, count(*)
            FROM matches
            """
        )
        series_counts = temp_db.query_one(
            "SELECT count(*), count(DISTINCT player), count(DISTINCT score) FROM earlier "
            "WHERE series = ? AND NOT is_voided",
            series,
        )
        return Overlap(series, is_same_file, row_count, *match_counts, *series_counts)

    def is_in_order(self) -> bool:
        """Returns whether the file contains the rows of the series' largest version, in the same order."""
        sql = """
            WITH live AS (SELECT * FROM earlier WHERE series = ? AND NOT is_voided)
            SELECT content FROM live
            WHERE file = (SELECT file FROM live GROUP BY file ORDER BY count(*) DESC LIMIT 1) ORDER BY line
        """
        contents = self._temp_db.query(_SELECT_NEW_CONTENTS)
        return all(content in contents for content in self._temp_db.query(sql, self._series))

    def is_at_start_or_end(self, shared_count: int) -> bool:
        """Returns whether the shared rows are a prefix, or a suffix of 2 or more, of the new rows.

        A new row is one that has not been matched with another series.
        """
        checksum = "SELECT sum(content % 1000000007)"
        expected = self._temp_db.query_one(f"{checksum} FROM matches WHERE kind != 'different'")
        return any(
            self._temp_db.query_one(f"{checksum} FROM ({_SELECT_NEW_CONTENTS} {order} LIMIT ?)", shared_count)
            == expected
            for order in ("ASC", "DESC")[:shared_count]
        )

    def find_missing_submission(self) -> tuple[str, str] | None:
        """Returns the player and score of a submission that is not voided and matches no row."""
        return next(self._temp_db.query(f"SELECT player, score {_FROM_MISSING}", self._series), None)

    def discard_matches_with_other_context(self) -> None:
        self._temp_db.execute("DELETE FROM matches WHERE kind = 'different'")

    def record_repeats(self) -> int:
        self._temp_db.execute("INSERT INTO repeats SELECT line, board, is_voided FROM matches")
        return self._temp_db.changes()

    def record_corrections(self) -> None:
        """Records a void for each submission of the series that the file lacks.

        A voided submission that matches a row is restored if one of the missing submissions has its line.
        """
        self._temp_db.query(
            f"""
            INSERT INTO corrections SELECT board, player, id, true FROM earlier
            WHERE rowid IN (SELECT earlier FROM matches WHERE is_voided)
                AND line IN (SELECT line {_FROM_MISSING});
            INSERT INTO corrections SELECT board, player, id, false {_FROM_MISSING}
            """,
            self._series,
            self._series,
        )
