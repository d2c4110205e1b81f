"""Reading a board's rankings, submissions and periods."""

from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, TypeVar

from msgspec import Meta, Struct

from toprank.engine.catalog import BoardState
from toprank.engine.read.batcher import ReadPlayers
from toprank.engine.read.distribution import compute_distribution
from toprank.engine.read.page_cache import EncodedPage
from toprank.engine.read.selector import Selector, parse_page_cursor
from toprank.engine.read.view import ViewReader
from toprank.engine.responses import Distribution, Entry, History, Page, Periods, Rank, Screen
from toprank.problem import Problem, build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.access import Permission
from toprank.rules.score import Number
from toprank.rules.text import PlayerId, check_id, check_ids
from toprank.server.http import EXPOSE_HEADERS, JSON_HEADERS, Request, Response, build_conditional_response
from toprank.server.router import Routes
from toprank.server.routes.queries import (
    AroundQuery,
    DistributionQuery,
    ListQuery,
    PeriodsQuery,
    RangeQuery,
    RankQuery,
    ScreenQuery,
    SubmissionsQuery,
    TopQuery,
)

Q = TypeVar("Q", bound=Selector)
T = TypeVar("T")

routes = Routes()

_CACHED_PAGE_HEADERS = (*JSON_HEADERS, EXPOSE_HEADERS)
_BOARD_PATH = "/v1/boards/{board}"
_PLAYER_PATH = "/v1/boards/{board}/players/{player}"


class PlayerList(Struct, forbid_unknown_fields=True):
    players: Annotated[list[PlayerId], Meta(description=f"At most {limits.MAX_LOOKUP_PLAYERS} player ids.")]


@routes.add(
    f"GET {_BOARD_PATH}/top", Permission.RANKS, operation_id="top", response_types={200: Page, 304: None}
)
async def get_top_page(request: Request, board: str, query: TopQuery) -> Response:
    """A page of the ranking

    Cursors neither repeat nor skip a player whose standing has not changed.
    """
    state = request.engine.catalog.get_state(board)
    cursor = parse_page_cursor(state.board, query.cursor)
    page = await request.engine.page_cache.get(
        state, query, lambda view: view.get_top_keys(query.limit, query.from_rank, cursor), cursor
    )
    return _build_cached_response(request, state, page)


@routes.add(f"GET {_PLAYER_PATH}", Permission.RANKS, operation_id="player_entry")
async def get_player_entry(request: Request, board: str, player: str, query: Selector) -> Entry:
    """One player's entry, with `total` and `top_percent`"""
    return await _read_ranked_player(request, board, player, query, _read_entries, 1)


@routes.add(f"GET {_PLAYER_PATH}/around", Permission.RANKS, operation_id="around")
async def get_around_page(request: Request, board: str, player: str, query: AroundQuery) -> Page:
    """The rows around a player, shifted at either end to stay full"""
    return await _read_ranked_player(request, board, player, query, _read_pages_around, 2 * query.radius + 1)


@routes.add(f"GET {_PLAYER_PATH}/friends", Permission.OWNER, operation_id="among_friends")
async def get_friends_page(request: Request, board: str, player: str, query: Selector) -> Page:
    """A player and their friends, with `rank` among them and `global_rank`"""
    engine = request.engine
    state, players = engine.catalog.get_state(board), [player, *await engine.profiles.get_friends(player)]
    return await engine.reader.read(state, query, lambda view: view.get_players_page(players))


@routes.add(f"POST {_BOARD_PATH}/lookup", Permission.RANKS, operation_id="lookup")
async def lookup_players(request: Request, board: str, query: Selector, body: PlayerList) -> Page:
    """Any list of players, ranked among themselves; the unranked are left out"""
    if len(body.players) > limits.MAX_LOOKUP_PLAYERS:
        raise Problem(
            "too_large",
            f"`players` may have at most {limits.MAX_LOOKUP_PLAYERS} ids, got {len(body.players)}",
        )
    engine, players = request.engine, check_ids(body.players, "players")
    return await engine.reader.read(
        engine.catalog.get_state(board), query, lambda view: view.get_players_page(players)
    )


@routes.add(f"GET {_BOARD_PATH}/range", Permission.RANKS, operation_id="score_range")
async def get_score_range_page(request: Request, board: str, query: RangeQuery) -> Page:
    """A page of the scores from `min` to `max`, and their count as `matches`"""
    state = request.engine.catalog.get_state(board)
    cursor = parse_page_cursor(state.board, query.cursor)
    return await request.engine.reader.read(
        state,
        query,
        lambda view: view.get_score_range_page(query.min, query.max, query.limit, cursor),
        cursor,
    )


@routes.add(f"GET {_BOARD_PATH}/rank", Permission.RANKS, operation_id="rank_of_score")
async def get_score_rank(request: Request, board: str, query: RankQuery) -> Rank:
    """The rank that a score would take now"""
    engine, tiebreakers = (
        request.engine,
        None if query.tiebreakers is None else _parse_tiebreakers(query.tiebreakers),
    )
    return await engine.reader.read(
        engine.catalog.get_state(board), query, lambda view: view.get_score_rank(query.score, tiebreakers)
    )


@routes.add(f"GET {_PLAYER_PATH}/screen", Permission.RANKS, operation_id="screen")
async def get_screen(request: Request, board: str, player: str, query: ScreenQuery) -> Screen:
    """The top, a player, their neighbours and their friends, in one call

    `friends` is null if the caller lacks permission to read the player's friends.
    """
    engine, caller = request.engine, request.caller
    state = engine.catalog.get_state(board)
    can_read_friends = caller.has_permission(Permission.OWNER, player) and caller.can_access_board(
        board, state.board
    )
    friends = await engine.profiles.get_friends(player) if can_read_friends else None
    return await engine.reader.read(
        state, query, lambda view: view.get_screen(player, query.limit, query.radius, friends)
    )


@routes.add(f"GET {_PLAYER_PATH}/history", Permission.OWNER, operation_id="history")
async def get_history(request: Request, board: str, player: str, query: ListQuery) -> History:
    """A player's submissions, newest first"""
    page = await request.engine.listings.list_history(
        request.get_board(board), player, query.limit, query.cursor
    )
    page.banned = await request.is_ban_visible(player, board)
    return page


@routes.add(f"GET {_BOARD_PATH}/submissions", Permission.SERVER)
async def list_submissions(request: Request, board: str, query: SubmissionsQuery) -> History:
    """A board's submissions, filtered by player or by the start of their ids

    A page scans `limit` submissions and lists those that match, so it can be empty and still have `next`.
    """
    player = None if query.player is None else check_id(query.player, "player")
    id_prefixes = tuple(query.id_prefix.split(","))
    return await request.engine.listings.scan_submissions(
        request.get_board(board), player, id_prefixes, query.limit, query.cursor
    )


@routes.add(
    f"GET {_BOARD_PATH}/distribution",
    Permission.RANKS,
    operation_id="score_distribution",
    response_types={200: Distribution, 304: None},
)
async def get_score_distribution(request: Request, board: str, query: DistributionQuery) -> Response:
    """A histogram of the scores, and their percentiles"""
    state = request.engine.catalog.get_state(board)
    page = await request.engine.page_cache.get(
        state, query, lambda view: compute_distribution(view, query.buckets)
    )
    return _build_cached_response(request, state, page)


@routes.add(f"GET {_BOARD_PATH}/periods", Permission.RANKS, operation_id="periods")
async def list_periods(request: Request, board: str, query: PeriodsQuery) -> Periods:
    """A window's current period and those that were played in, newest first"""
    board_rules = request.get_board(board)
    return await request.engine.listings.list_periods(
        board_rules, board_rules.get_window(query.window), query.limit, query.cursor
    )


def _build_cached_response(request: Request, state: BoardState, page: EncodedPage) -> Response:
    return build_conditional_response(
        request, page.body, page.etag, _CACHED_PAGE_HEADERS, is_public=state.board.definition.public
    )


async def _read_entries(view: ViewReader, _: Selector, players: Sequence[str]) -> list[Entry | Problem]:
    return await view.get_player_entries(players)


async def _read_pages_around(
    view: ViewReader, query: AroundQuery, players: Sequence[str]
) -> list[Page | Problem]:
    return await view.get_pages_around(players, query.radius)


async def _read_ranked_player(
    request: Request, board: str, player: str, query: Q, read_players: ReadPlayers[Q, T], row_count: int
) -> T:
    """A `not_ranked` problem names the player's ban, for an admin of `board` only."""
    engine = request.engine
    try:
        return await engine.batcher.read_player(
            engine.catalog.get_state(board), query, read_players, player, row_count
        )
    except Problem as problem:
        if problem.code == "not_ranked" and await request.is_ban_visible(player, board):
            raise Problem(
                "not_ranked", f"{quote_value(player)} is banned, and so is hidden on every board"
            ) from None
        raise


def _parse_tiebreakers(text: str) -> list[Number]:
    try:
        return [Decimal(value) for value in text.split(",")]
    except InvalidOperation:
        raise build_field_error(
            "tiebreakers", f"must be comma-separated numbers, got {quote_value(text)}"
        ) from None
