"""Lists that span views: a window's periods, a board's submissions, and a player's entries on many boards."""

import asyncio
from bisect import bisect_right
from collections.abc import Callable
from itertools import islice
from operator import attrgetter

from msgspec.structs import asdict

from toprank.engine.catalog import BoardState
from toprank.engine.pagination import (
    CursorText,
    CursorTime,
    Keyset,
    build_cursor_problem,
    decode_cursor,
    encode_cursor,
)
from toprank.engine.read.reader import Reader, build_period_info
from toprank.engine.read.selector import Selector
from toprank.engine.read.submissions import build_past_refusals, build_past_submission
from toprank.engine.read.view import ViewReader
from toprank.engine.responses import BoardEntry, Entry, History, PeriodInfo, Periods, PlayerStandings
from toprank.engine.runtime.clock import Clock
from toprank.problem import Problem
from toprank.rules.board import Board
from toprank.rules.period import Window
from toprank.rules.times import MAX_TIME
from toprank.store import Store

_MAX_CONCURRENT_BOARDS = 128
_BY_START_DESCENDING = Keyset(tuple[CursorTime], (MAX_TIME,))
_BY_TIME_AND_ID_DESCENDING = Keyset(tuple[CursorTime, CursorText], (MAX_TIME, ""))
_BY_BOARD_NAME = Keyset(tuple[CursorText], ("",))
_get_board_name = attrgetter("board.name")


class Listings:
    def __init__(self, store: Store, reader: Reader, get_watermark: Callable[[], int], clock: Clock) -> None:
        self._store = store
        self._reader = reader
        self._get_watermark = get_watermark
        self._clock = clock

    async def list_periods(self, board: Board, window: Window, limit: int, cursor: str | None) -> Periods:
        """Lists the periods that have submissions, and the current period."""
        current, written_until = window.get_current_period(self._clock.now()), self._get_watermark()

        async def fetch_periods(before: tuple[int], row_count: int) -> list[tuple[int, PeriodInfo]]:
            session = self._store.read()
            current_rows = session.get_periods([(board.id, current.id)])
            rows = await session.list_window_periods(board.id, window.slot, before[0], row_count)
            by_start = {row.start: build_period_info(row.start, row.end, row.closed_revision) for row in rows}
            if current.start < before[0] and not await current_rows:
                revision = 0 if written_until >= window.get_deadline(current.end) else None
                by_start.setdefault(current.start, build_period_info(current.start, current.end, revision))
            return sorted(by_start.items(), reverse=True)

        rows, next_cursor = await _BY_START_DESCENDING.fetch_page(
            fetch_periods, lambda row: (row[0],), limit, cursor
        )
        return Periods(board.name, window.name, [period for _, period in rows], next_cursor)

    async def list_history(self, board: Board, player: str, limit: int, cursor: str | None) -> History:
        session, key = self._store.read(), (board.get_partition_id(player), player)
        states = session.get_rate_limit_states([] if cursor else [key])
        rows, next_cursor = await _BY_TIME_AND_ID_DESCENDING.fetch_page(
            lambda before, row_count: session.get_history_page(key, before, row_count),
            lambda row: (row[1].at, row[0]),
            limit,
            cursor,
        )
        refusals = build_past_refusals(board, (await states).get(key))
        return History([build_past_submission(board, *row) for row in rows], next_cursor, refusals)

    async def scan_submissions(
        self, board: Board, player: str | None, id_prefixes: tuple[str, ...], limit: int, cursor: str | None
    ) -> History:
        """Examines `limit` submissions in storage order, which bounds the cost however few of them match."""
        shard, after_player, after_id = (
            (0 if player is None else board.get_shard_index(player), player or "", "")
            if cursor is None
            else decode_cursor(cursor, tuple[int, CursorText, CursorText])
        )
        if shard not in range(len(board.partitions)):
            raise build_cursor_problem()
        after = (board.partitions[shard], after_player, after_id)
        rows = await self._store.read().scan_submissions(after, limit)
        next_cursor = None
        if len(rows) == limit and player in (None, rows[-1][0]):
            next_cursor = encode_cursor((shard, *rows[-1][:2]))
        elif player is None and shard + 1 < len(board.partitions):
            next_cursor = encode_cursor((shard + 1, "", ""))
        matches = [
            build_past_submission(board, submission_id, submission, owner)
            for owner, submission_id, submission in rows
            if player in (None, owner) and submission_id.startswith(id_prefixes)
        ]
        return History(matches, next_cursor)

    async def list_standings(
        self, states: list[BoardState], player: str, selector: Selector, limit: int, cursor: str | None
    ) -> PlayerStandings:
        """Sorted by board name. Boards that lack the selected window, segment or period are skipped."""
        states = sorted(states, key=_get_board_name)

        async def fetch_entries(after: tuple[str], row_count: int) -> list[BoardEntry]:
            remaining = states[bisect_right(states, after[0], key=_get_board_name) :]
            candidates = (state for state in remaining if _has_selected_view(state.board, selector))
            entries: list[BoardEntry] = []
            problems: list[Problem] = []
            board_count = 0
            # The first batch is just large enough to fill the page, and later batches double the total.
            while batch := list(islice(candidates, min(max(row_count, board_count), _MAX_CONCURRENT_BOARDS))):
                board_count += len(batch)
                results = await asyncio.gather(
                    *(self._read_entry(state, player, selector) for state in batch)
                )
                entries += [result for result in results if isinstance(result, BoardEntry)]
                problems += [result for result in results if isinstance(result, Problem)]
                if len(entries) >= row_count:
                    break
            if problems and len(problems) == board_count and cursor is None:
                raise problems[0]  # A selector that is invalid for every board is an error in the query.
            return entries

        entries, next_cursor = await _BY_BOARD_NAME.fetch_page(
            fetch_entries, lambda entry: (entry.board,), limit, cursor
        )
        return PlayerStandings(player, entries, next_cursor)

    async def _read_entry(
        self, state: BoardState, player: str, selector: Selector
    ) -> BoardEntry | Problem | None:
        """Returns the `Problem` if `selector` is invalid for the board, and None if there is no entry."""

        async def find_entry(view: ViewReader) -> tuple[ViewReader, Entry | None]:
            total, (key,), (ahead_count,) = await view.ranking.find_players([player])
            return view, view.build_player_entries([key], [ahead_count + 1], total)[0] if key else None

        try:
            view, entry = await self._reader.read(state, selector, find_entry)
        except Problem as problem:
            if problem.code == "invalid":
                return problem.with_traceback(None)
            if problem.code in ("period_expired", "board_not_found"):
                return None
            raise
        if entry is None:
            return None
        return BoardEntry(board=view.board.name, window=view.window.name, period=view.info, **asdict(entry))


def _has_selected_view(board: Board, selector: Selector) -> bool:
    return (selector.window is None or selector.window in board.windows) and (
        selector.segment is None or selector.segment.partition(":")[0] in board.definition.segments
    )
