"""Checks that each player id identifies one person, and that no player is renamed without `--rename`."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from toprank.client import Client
from toprank.ingest.files.rows import RowReader
from toprank.ingest.files.table import FileImportError, pluralize
from toprank.ingest.files.temp_database import TempDatabase
from toprank.ingest.files.text import SPREADSHEET_DIGITS, TRUNCATED_ID_MESSAGE
from toprank.problem import quote_value
from toprank.rules.limits import MAX_LOOKUP_PLAYERS

_MAX_EXAMPLES = 10
_MIN_ZERO_PADDED_IDS = 3


@dataclass
class PlayerSummary:
    row_count: int
    player_count: int
    multi_row_player_count: int
    """The number of players who have several rows."""
    examples: list[tuple[str, int]]
    """The id and row count of up to `_MAX_EXAMPLES` of those players."""


def summarize_players(temp_db: TempDatabase, reader: RowReader, row_count: int) -> PlayerSummary:
    sql = "SELECT player, count(*) FROM rows WHERE board = ? GROUP BY player HAVING count(*) > 1"
    summary = PlayerSummary(row_count, row_count, 0, [])
    for player, player_row_count in temp_db.query(sql, reader.source.board_index):
        summary.player_count -= player_row_count - 1
        summary.multi_row_player_count += 1
        if summary.multi_row_player_count <= _MAX_EXAMPLES:
            summary.examples.append((player, player_row_count))
    return summary


def check_segments(temp_db: TempDatabase, reader: RowReader, player_count: int) -> Iterator[str]:
    """Yields a warning for each segment in which some players have several values.

    Raises `FileImportError` if at least half of the players do.
    """
    for index, (segment, column) in enumerate(reader.segment_columns.items()):
        conflict_count, player, first_value, second_value = temp_db.query_one(
            f"""
            SELECT count(*), min(player), first, second FROM (
                SELECT player, min(segment{index}) AS first, max(segment{index}) AS second
                FROM rows WHERE board = ? GROUP BY player HAVING first != second
            )
            """,
            reader.source.board_index,
        )
        message = (
            f"column `{column.name}` has several values for {conflict_count:,} of "
            f"{pluralize(player_count, 'player')}, such as {quote_value(first_value)} and "
            f"{quote_value(second_value)} "
            f"for {quote_value(player)}. A player has one standing, which is listed under their "
            f"latest {segment}"
        )
        if conflict_count * 2 >= player_count > 0:
            raise FileImportError(
                f"{message}, so a segment cannot be a level. In place of --segment, --board-column "
                f"{column.name!r} makes a board for each value. If the players did move, pass "
                "--segment-changes"
            )
        if conflict_count:
            yield message


def check_long_ids(temp_db: TempDatabase, reader: RowReader, prefix: str) -> None:
    """Detects rounded ids: one long id can end in zeros by coincidence, but all do so only after rounding."""
    if not reader.uses_heuristics:
        return
    long_id_count, padded_count, line, player = temp_db.query_one(
        f"""
        SELECT count(*), total(rtrim(substr(id, {SPREADSHEET_DIGITS + 1}), '0') = ''), min(line), id
        FROM (SELECT line, substr(player, ?) AS id FROM rows WHERE board = ?)
        WHERE length(id) > {SPREADSHEET_DIGITS + 1} AND id NOT GLOB '*[^0-9]*'
        """,
        len(prefix) + 1,
        reader.source.board_index,
    )
    if long_id_count == padded_count >= _MIN_ZERO_PADDED_IDS:
        raise FileImportError(
            f"{reader.table.line_label} {line}: column `{reader.player_column.name}` has "
            f"{quote_value(player)}, "
            f"and every id of that length ends in zeros. Each seems to be {TRUNCATED_ID_MESSAGE}, or pass "
            "--verbatim if the ids are right"
        )


def check_names(temp_db: TempDatabase, client: Client, line_label: str) -> None:
    """Rejects conflicting names and renames. Names are global, so the rows of all boards are checked."""
    from_clause = "FROM rows WHERE name NOT NULL AND line NOT IN (SELECT line FROM repeats)"
    names = temp_db.query(f"SELECT player, min(name), max(name) {from_clause} GROUP BY player")

    def list_unique_names() -> Iterator[tuple[str, str]]:
        for player, name, other_name in names:
            if name != other_name:
                sql = f"SELECT min(line), name {from_clause} AND player = ? GROUP BY name ORDER BY 1 LIMIT 2"
                (first_line, first_value), (line, second_value) = temp_db.query(sql, player)
                raise FileImportError(
                    f"{line_label} {line}: the player {quote_value(player)} is named "
                    f"{quote_value(second_value)}, but "
                    f"{quote_value(first_value)} in {line_label} {first_line}. If they are different people, "
                    "repeat --player to join a column that tells them apart. If the name changed, --rename "
                    "keeps the last one"
                )
            yield player, name

    renames = (rename for rename in _list_renames(client, list_unique_names()) if rename[1])
    if example := next(renames, None):
        player, old_name, new_name = map(quote_value, example)
        raise FileImportError(
            f"the file would rename {pluralize(1 + sum(1 for _ in renames), 'player')} on every board, such "
            f"as {player} from {old_name} to {new_name}. If they are different people, --player-prefix TEXT "
            "keeps them apart. Otherwise --rename changes the names, and --name '' leaves them"
        )


def apply_renames(temp_db: TempDatabase, client: Client, board_index: int) -> None:
    """Sets the names of duplicate rows, which the import did not send or the server did not apply."""
    sql = "SELECT player, name, max(line) FROM rows WHERE board = ? AND name NOT NULL GROUP BY player"
    rows = temp_db.query(sql, board_index)
    for player, _, name in _list_renames(client, (row[:2] for row in rows)):
        client.set_profile(player, name=name)


def _list_renames(client: Client, names: Iterator[tuple[str, str]]) -> Iterator[tuple[str, str | None, str]]:
    """Yields (player, stored name, new name) for each player whose stored name differs."""
    while batch := dict(islice(names, MAX_LOOKUP_PLAYERS)):
        stored_names = {profile.player: profile.name for profile in client.profiles(batch)}
        yield from (
            (player, stored_names.get(player), name)
            for player, name in batch.items()
            if stored_names.get(player) != name
        )
