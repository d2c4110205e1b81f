"""Computes the top ranks that a file's rows would have on an empty board, for `--dry-run`."""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from itertools import groupby
from operator import itemgetter

from msgspec import msgpack

from toprank.client.responses import Entry
from toprank.ingest.files.rows import ParsedRows, RowReader
from toprank.ingest.files.sender import build_scores
from toprank.ingest.files.temp_database import TempDatabase
from toprank.rules.board import Board
from toprank.rules.fold import Standing, check_overflow, fold_submission
from toprank.rules.submission import Submission
from toprank.rules.times import to_datetime, to_microseconds

PREVIEW_RANKS = 10


def rank_rows(
    temp_db: TempDatabase, board: Board, reader: RowReader, chunks: Iterable[ParsedRows], now: int
) -> list[Entry]:
    """Folds all rows into one period, with the same `fold` that the server uses."""
    temp_db.execute("DROP TABLE IF EXISTS preview; CREATE TABLE preview (player, at, submission, name)")
    for rows in chunks:
        records = []
        for line, score in zip(
            rows.lines, build_scores(reader, rows, ids=[None] * len(rows.lines)), strict=True
        ):
            at = to_microseconds(score.at) if score.at else now + line
            columns = board.scale_columns(score.score, list(score.tiebreakers or ()))  # type: ignore[arg-type]
            submission = msgpack.encode(Submission(columns, at, [], segments=score.segments))
            records.append((score.player, at, submission, score.name))
        with temp_db:
            temp_db.executemany("INSERT INTO preview VALUES (?, ?, ?, ?)", records)
    entries: list[Entry] = []
    previous_key = b""
    for key, player, name, standing in nsmallest(PREVIEW_RANKS, _fold_players(temp_db, board), itemgetter(0)):
        is_tied = board.tie_bytes and key[: board.tie_bytes] == previous_key[: board.tie_bytes]
        previous_key = key
        entries.append(
            Entry(
                rank=entries[-1].rank if is_tied else len(entries) + 1,
                player=player,
                score=board.unscale_score(standing.columns[0]),
                at=to_datetime(standing.at),
                tiebreakers=board.unscale_tiebreakers(standing.columns) or [],
                segments=standing.get_segment_values() or {},
                name=name,
            )
        )
    return entries


def _fold_players(temp_db: TempDatabase, board: Board) -> Iterator[tuple[bytes, str, str | None, Standing]]:
    decode = msgpack.Decoder(Submission).decode
    records = temp_db.query("SELECT player, submission, name FROM preview ORDER BY player, at")
    for player, history in groupby(records, itemgetter(0)):
        standing = name = None
        for _, submission, row_name in history:
            standing, name = fold_submission(board, standing, decode(submission)), row_name or name
            assert standing is not None, "fold cannot fail for submissions sorted by `at`"
            check_overflow(board, board.first_window.slot, standing.columns)
        assert standing is not None
        yield board.key_format.pack(standing.columns, standing.at, player.encode()), player, name, standing
