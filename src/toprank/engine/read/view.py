"""The read operations on one view. They convert sort keys from its `Ranking` to entries and pages."""

import random
from collections.abc import Sequence
from itertools import chain, compress, islice, repeat
from operator import add, itemgetter

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace

from toprank.engine.catalog import BoardState
from toprank.engine.pagination import PageCursor, encode_cursor
from toprank.engine.read.estimate import RankEstimator
from toprank.engine.read.ranking import RankedKeys, Ranking, compute_ranks
from toprank.engine.responses import Entry, Page, PeriodInfo, Rank, Screen
from toprank.problem import Problem, quote_value
from toprank.rules.board import Board
from toprank.rules.key import build_successor_probe
from toprank.rules.period import Period, Window
from toprank.rules.score import Number, scale_number, scale_range
from toprank.rules.times import EPOCH, to_datetime

_get_score, _get_at = itemgetter(0), itemgetter(-1)
_MICROSECONDS = np.dtype("timedelta64[us]")


class ViewReader(Struct, eq=False):
    """Serves one request. Entries are built without details, and the `Reader` adds them to all at once."""

    state: BoardState
    board: Board
    window: Window
    period: Period
    info: PeriodInfo
    ranking: Ranking
    estimator: RankEstimator | None = None
    has_all_details: bool = True
    """False if some details are missing from the entries."""
    is_store_available: bool = True
    entries: list[Entry] = []
    keys: list[bytes] = []

    async def get_top_page(self, limit: int) -> Page:
        return self.build_page(await self.get_top_keys(limit))

    async def get_top_keys(
        self, limit: int, from_rank: int = 1, cursor: PageCursor | None = None
    ) -> RankedKeys:
        if cursor is None:
            return await self.ranking.get_keys_at_offset(from_rank - 1, limit)
        return await self._get_keys_at_cursor(cursor, limit)

    async def get_player_entries(self, players: Sequence[str]) -> list[Entry | Problem]:
        """The result for an unranked player is a `not_ranked` problem."""
        if self.estimator:
            calls = [self._estimate_entry(self.estimator, player) for player in players]
            return await self.ranking.await_calls(calls)
        return await self._get_exact_entries(players)

    async def _get_exact_entries(self, players: Sequence[str]) -> list[Entry | Problem]:
        total, keys, ahead_counts = await self.ranking.find_players(players)
        ranks = [ahead_count + 1 for ahead_count in compress(ahead_counts, keys)]
        entries = iter(self.build_player_entries([*filter(None, keys)], ranks, total))
        return [
            next(entries) if key else self._build_not_ranked_problem(player)
            for player, key in zip(players, keys, strict=True)
        ]

    async def _estimate_entry(self, estimator: RankEstimator, player: str) -> Entry | Problem:
        home_shard, tie_bytes = self.board.get_shard_index(player), self.board.tie_bytes
        total, (key,), (ahead_count,) = await self.ranking.select_shard(home_shard).find_players([player])
        if not key:
            return self._build_not_ranked_problem(player)
        estimate = await estimator.estimate_counts(
            self.state, self.ranking, home_shard, key[: tie_bytes or None], ahead_count, total
        )
        if not estimate:
            return (await self._get_exact_entries([player]))[0]
        (entry,) = self.build_player_entries([key], [min(estimate[0] + 1, estimate[1])], estimate[1])
        entry.approximate = True
        return entry

    def build_player_entries(self, keys: list[bytes], ranks: Sequence[int], total: int) -> list[Entry]:
        entries = self._build_entries(keys, ranks)
        for entry in entries:
            entry.total, entry.top_percent = total, 100 * entry.rank / total
        return entries

    async def get_pages_around(self, players: Sequence[str], radius: int) -> list[Page | Problem]:
        """The result for an unranked player is a `not_ranked` problem."""
        results = await self.ranking.get_keys_around(players, radius)
        pages = iter(self.build_pages([result[0] for result in results if result]))
        return [
            next(pages) if result else self._build_not_ranked_problem(player)
            for player, result in zip(players, results, strict=True)
        ]

    async def get_players_page(self, players: Sequence[str]) -> Page:
        """Returns a page of those `players` who are ranked, with ranks relative to each other."""
        _, keys, ahead_counts = await self.ranking.find_players(list(dict.fromkeys(players)))
        ahead_count_by_key = dict(zip(keys, ahead_counts, strict=True))
        keys = sorted(filter(None, keys))
        page = self._build_page_without_cursors(
            len(keys), self._build_entries(keys, compute_ranks(keys, 0, self.board.tie_bytes, 1))
        )
        for entry, key in zip(page.entries, keys, strict=True):
            entry.global_rank = ahead_count_by_key[key] + 1
        return page

    async def get_score_range_page(
        self, min_score: Number | None, max_score: Number | None, limit: int, cursor: PageCursor | None = None
    ) -> Page:
        start_probe, stop_probe = self.board.key_format.build_range_probes(
            *scale_range(min_score, max_score, self.board.definition.decimals)
        )
        _, (start, stop) = await self.ranking.count_keys_before([start_probe, stop_probe])
        if cursor and start_probe <= cursor.key < stop_probe:
            rows = await self._get_keys_at_cursor(cursor, limit)
        elif cursor and cursor.key >= stop_probe:
            rows = await self.ranking.get_keys_at_probe(stop_probe, limit if cursor.backward else 0, 0)
        else:
            rows = await self.ranking.get_keys_at_probe(
                start_probe, 0, 0 if cursor and cursor.backward else limit
            )
        rows = rows.slice_rows(
            sum(key < start_probe for key in rows.keys), sum(key < stop_probe for key in rows.keys)
        )
        page = self.build_page(rows, start, stop)
        page.matches = stop - start
        return page

    async def get_score_rank(self, score: Number, tiebreakers: list[Number] | None) -> Rank:
        board = self.board
        if tiebreakers is None:
            columns: tuple[int, ...] = (scale_number(score, board.definition.decimals, "score"),)
        else:
            columns = board.scale_columns(score, tiebreakers)
        # Players who already have this score rank ahead of it, unless ties share a rank.
        probe = (
            board.key_format.build_probe_before(columns)
            if board.tie_bytes
            else board.key_format.build_probe_after(columns)
        )
        if self.estimator:
            home_shard = random.randrange(len(board.partitions))
            total, (ahead_count,) = await self.ranking.select_shard(home_shard).count_keys_before([probe])
            if estimate := await self.estimator.estimate_counts(
                self.state, self.ranking, home_shard, probe, ahead_count, total
            ):
                return Rank(estimate[0] + 1, estimate[1], approximate=True)
        total, (ahead_count,) = await self.ranking.count_keys_before([probe])
        return Rank(ahead_count + 1, total)

    async def get_screen(self, player: str, limit: int, radius: int, friends: list[str] | None) -> Screen:
        top_page = await self.get_top_page(limit)
        friends_page = None if friends is None else await self.get_players_page([player, *friends])
        (result,) = await self.ranking.get_keys_around([player], radius)
        if result is None:
            return Screen(top_page, None, replace(top_page, entries=[], next=None), friends_page)
        rows, player_index = result
        (entry,) = self.build_player_entries(
            [rows.keys[player_index]], [rows.ranks[player_index]], rows.total
        )
        return Screen(top_page, entry, self.build_page(rows), friends_page)

    def _build_not_ranked_problem(self, player: str) -> Problem:
        return Problem(
            "not_ranked", f"{quote_value(player)} has no score in this period of {self.window.name!r}"
        )

    async def _get_keys_at_cursor(self, cursor: PageCursor, limit: int) -> RankedKeys:
        if cursor.backward:
            return await self.ranking.get_keys_at_probe(cursor.key, limit, 0)
        return await self.ranking.get_keys_at_probe(build_successor_probe(cursor.key), 0, limit)

    def compute_fingerprint(self, rows: RankedKeys, details_version: int) -> bytes:
        """Encodes every input of the page of `rows`, except its ranks, its total and its entries' details."""
        has_cursors = rows.offset > 0, rows.offset + len(rows.keys) < rows.total
        return msgpack.encode(
            (self.board.version, self.period, self.info.revision, details_version, has_cursors, rows.keys)
        )

    def build_page(self, rows: RankedKeys, start: int = 0, stop: int | None = None) -> Page:
        """The page's cursors do not lead outside the offsets from `start` to `stop`."""
        return self._assemble_page(rows, self._build_entries(rows.keys, rows.ranks), start, stop)

    def build_pages(self, rows_by_page: Sequence[RankedKeys]) -> list[Page]:
        """Builds the entries of all pages in one pass."""
        keys = [*chain.from_iterable([rows.keys for rows in rows_by_page])]
        entries = iter(
            self._build_entries(keys, [*chain.from_iterable([rows.ranks for rows in rows_by_page])])
        )
        return [
            self._assemble_page(rows, [*islice(entries, len(rows.keys))], 0, None) for rows in rows_by_page
        ]

    def _assemble_page(self, rows: RankedKeys, entries: list[Entry], start: int, stop: int | None) -> Page:
        page = self._build_page_without_cursors(rows.total, entries)
        if rows.keys and rows.offset > start:
            page.previous = self._encode_cursor(rows.keys[0], backward=True)
        if rows.keys and rows.offset + len(rows.keys) < (rows.total if stop is None else stop):
            page.next = self._encode_cursor(rows.keys[-1], backward=False)
        return page

    def _build_page_without_cursors(self, total: int, entries: list[Entry]) -> Page:
        segment = self.ranking.view[1] or None
        return Page(self.board.name, self.window.name, self.info, total, None, None, entries, segment)

    def _encode_cursor(self, key: bytes, backward: bool) -> str:
        cursor = PageCursor(
            self.board.id, self.window.name, self.period.start, self.ranking.view[1], key, backward
        )
        return encode_cursor(cursor)

    def _build_entries(self, keys: list[bytes], ranks: Sequence[int]) -> list[Entry]:
        entries = build_entries(self.board, keys, ranks)
        self.entries += entries
        self.keys += keys
        return entries


def build_entries(board: Board, keys: list[bytes], ranks: Sequence[int]) -> list[Entry]:
    key_format = board.key_format
    if len(keys) == 1:  # The iterators below cost as much as three rows.
        rows = [row := key_format.unpack(keys[0])]
        entries = [Entry(ranks[0], key_format.get_player(keys[0]).decode(), row[0], to_datetime(row[-1]))]
    else:  # Column by column, so that no Python code runs for each row.
        rows, players = key_format.unpack_all(keys), map(bytes.decode, map(key_format.get_player, keys))
        # NumPy creates a `timedelta` several times faster than multiplication does.
        deltas = np.fromiter(map(_get_at, rows), np.int64, len(rows)).view(_MICROSECONDS).tolist()
        entries = list(map(Entry, ranks, players, map(_get_score, rows), map(add, repeat(EPOCH), deltas)))
    if board.definition.decimals or board.definition.tiebreakers:
        for entry, row in zip(entries, rows, strict=True):
            entry.score, entry.tiebreakers = board.unscale_score(row[0]), board.unscale_tiebreakers(row)
    return entries
