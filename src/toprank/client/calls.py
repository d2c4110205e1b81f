"""API calls for games: scores, ranks, profiles, friends and sessions."""

from collections.abc import Iterable, Mapping
from datetime import date
from typing import Any, TypedDict, Unpack

from toprank.client.binding import api_call, live_call, paginated_call
from toprank.client.error import ToprankError
from toprank.client.exchange import Exchange, Steps, build_path, drop_none_values, encode_json, to_list
from toprank.client.pagination import Paginator
from toprank.client.responses import (
    BatchReceipt,
    BoardEntry,
    Distribution,
    Entry,
    Json,
    Page,
    Period,
    Player,
    Profiles,
    Rank,
    Receipt,
    Refusal,
    Refusals,
    Screen,
    Session,
    Submission,
)
from toprank.client.scores import (
    QUEUE_HEADERS,
    Numeric,
    Score,
    ScoreOptions,
    generate_submission_id,
    send_batch,
)
from toprank.rules.limits import MAX_PAGE_ROWS

PlayerId = str | int


class View(TypedDict, total=False):
    window: str | None
    period: str | date | None
    segment: str | None
    revision: int | None
    approximate: bool | None


class LiveView(TypedDict, total=False):
    window: str | None
    segment: str | None


class Profile(TypedDict, total=False):
    name: str | None
    avatar: str | None
    metadata: Json | None


class GameCalls:
    _exchange: Exchange

    @api_call
    def request(
        self,
        method: str,
        url: str,
        *,
        query: Mapping[str, object] | None = None,
        body: object = None,
        repeatable: bool | None = None,
    ) -> Steps[Any]:
        """Sends any request and returns the response as untyped JSON.

        A POST that may have reached the server is retried only if `repeatable` is true.
        """
        return self._exchange.send_request(method, url, object, query, body, repeatable=repeatable)

    @api_call
    def submit(
        self,
        board: str,
        player: PlayerId,
        score: Numeric,
        *,
        queue: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Steps[Receipt]:
        """A missing `id` is generated before the first attempt, so a retry cannot count the score twice."""
        body = encode_json(
            {"player": player, "score": score, "id": generate_submission_id(), **drop_none_values(**options)}
        )
        url = build_path("boards", board, "scores")
        headers = self._exchange.build_signature_headers(board, body) | (QUEUE_HEADERS if queue else {})
        return self._exchange.send_request("POST", url, Receipt, body=body, repeatable=True, headers=headers)

    @api_call
    def submit_batch(
        self, scores: Iterable[Score], *, backfill: bool = False, queue: bool = False
    ) -> Steps[BatchReceipt]:
        """Submits `scores` in order, split into as many requests as the batch limits require."""
        return send_batch(self._exchange, scores, backfill, queue)

    @api_call
    def top(
        self,
        board: str,
        limit: int = 100,
        *,
        from_rank: int | None = None,
        cursor: str | None = None,
        **view: Unpack[View],
    ) -> Steps[Page]:
        query = {"limit": limit, "from_rank": from_rank, "cursor": cursor, **view}
        return self._exchange.send_request("GET", build_path("boards", board, "top"), Page, query)

    @paginated_call
    def entries(
        self,
        board: str,
        *,
        from_rank: int | None = None,
        page_size: int = MAX_PAGE_ROWS,
        **view: Unpack[View],
    ) -> Paginator[Entry]:
        """Yields every entry, best first."""
        return Paginator(
            build_path("boards", board, "top"),
            "entries",
            Entry,
            {"limit": page_size, "from_rank": from_rank, **view},
        )

    @api_call
    def entry(self, board: str, player: PlayerId, **view: Unpack[View]) -> Steps[Entry]:
        """Raises `not_ranked` for a player with no standing."""
        return self._exchange.send_request("GET", build_path("boards", board, "players", player), Entry, view)

    @api_call
    def around(self, board: str, player: PlayerId, radius: int = 5, **view: Unpack[View]) -> Steps[Page]:
        url = build_path("boards", board, "players", player, "around")
        return self._exchange.send_request("GET", url, Page, {"radius": radius, **view})

    @api_call
    def among_friends(self, board: str, player: PlayerId, **view: Unpack[View]) -> Steps[Page]:
        return self._exchange.send_request(
            "GET", build_path("boards", board, "players", player, "friends"), Page, view
        )

    @api_call
    def lookup(self, board: str, players: Iterable[PlayerId], **view: Unpack[View]) -> Steps[Page]:
        url, body = build_path("boards", board, "lookup"), {"players": to_list(players, "players")}
        return self._exchange.send_request("POST", url, Page, view, body, repeatable=True)

    @api_call
    def range(
        self,
        board: str,
        min: Numeric | None = None,
        max: Numeric | None = None,
        *,
        limit: int = 100,
        cursor: str | None = None,
        **view: Unpack[View],
    ) -> Steps[Page]:
        query = {"min": min, "max": max, "limit": limit, "cursor": cursor, **view}
        return self._exchange.send_request("GET", build_path("boards", board, "range"), Page, query)

    @paginated_call
    def entries_between(
        self, board: str, min: Numeric | None = None, max: Numeric | None = None, **view: Unpack[View]
    ) -> Paginator[Entry]:
        return Paginator(
            build_path("boards", board, "range"),
            "entries",
            Entry,
            {"min": min, "max": max, "limit": MAX_PAGE_ROWS, **view},
        )

    @api_call
    def rank(
        self, board: str, score: Numeric, tiebreakers: Iterable[Numeric] = (), **view: Unpack[View]
    ) -> Steps[Rank]:
        """Returns the rank that `score` would have if it were submitted now."""
        query = {"score": score, "tiebreakers": to_list(tiebreakers, "tiebreakers") or None, **view}
        return self._exchange.send_request("GET", build_path("boards", board, "rank"), Rank, query)

    @api_call
    def screen(
        self, board: str, player: PlayerId, *, limit: int = 10, radius: int = 2, **view: Unpack[View]
    ) -> Steps[Screen]:
        url = build_path("boards", board, "players", player, "screen")
        return self._exchange.send_request("GET", url, Screen, {"limit": limit, "radius": radius, **view})

    @api_call
    def distribution(self, board: str, buckets: int = 20, **view: Unpack[View]) -> Steps[Distribution]:
        url = build_path("boards", board, "distribution")
        return self._exchange.send_request("GET", url, Distribution, {"buckets": buckets, **view})

    @live_call
    def watch_top(self, board: str, limit: int = 10, **view: Unpack[LiveView]) -> Json:
        """Yields the current page, and the updated page whenever one of its rows changes."""
        return {"board": board, "view": "top", "limit": limit, **view}

    @live_call
    def watch_around(self, board: str, player: PlayerId, radius: int = 5, **view: Unpack[LiveView]) -> Json:
        """The page is empty while the player has no standing."""
        return {"board": board, "view": "around", "player": player, "radius": radius, **view}

    @live_call
    def watch_friends(self, board: str, player: PlayerId, **view: Unpack[LiveView]) -> Json:
        return {"board": board, "view": "friends", "player": player, **view}

    @paginated_call
    def history(self, board: str, player: PlayerId) -> Paginator[Submission]:
        return Paginator(build_path("boards", board, "players", player, "history"), "submissions", Submission)

    @paginated_call
    def submissions(
        self,
        board: str,
        *,
        player: PlayerId | None = None,
        id_prefix: str | None = None,
        page_size: int = MAX_PAGE_ROWS,
    ) -> Paginator[Submission]:
        """The order is unspecified. Without `player`, the server scans the board's entire history."""
        query = {"player": player, "id_prefix": id_prefix, "limit": page_size}
        return Paginator(build_path("boards", board, "submissions"), "submissions", Submission, query)

    @api_call
    def refusals(self, board: str, player: PlayerId) -> Steps[list[Refusal]]:
        """Returns the player's most recent refused scores, newest first."""
        url = build_path("boards", board, "players", player, "history")
        return (yield from self._exchange.send_request("GET", url, Refusals, {"limit": 1})).refusals

    @paginated_call
    def periods(self, board: str, window: str | None = None) -> Paginator[Period]:
        return Paginator(build_path("boards", board, "periods"), "periods", Period, {"window": window})

    @paginated_call
    def standings(
        self, player: PlayerId, prefix: str | None = None, **view: Unpack[View]
    ) -> Paginator[BoardEntry]:
        return Paginator(
            build_path("players", player, "standings"), "standings", BoardEntry, {"prefix": prefix, **view}
        )

    @api_call
    def profile(self, player: PlayerId) -> Steps[Player]:
        return self._exchange.send_request("GET", build_path("players", player), Player)

    @api_call
    def profiles(self, players: Iterable[PlayerId]) -> Steps[list[Player]]:
        """Returns the profiles of `players`, omitting players that have no profile."""
        url, body = build_path("profiles", "lookup"), {"players": to_list(players, "players")}
        return (
            yield from self._exchange.send_request("POST", url, Profiles, body=body, repeatable=True)
        ).players

    @api_call
    def set_profile(self, player: PlayerId, **profile: Unpack[Profile]) -> Steps[Player]:
        """An omitted field keeps its value, and None clears a field."""
        return self._exchange.send_request("PUT", build_path("players", player), Player, body=profile)

    @paginated_call
    def friends(self, player: PlayerId) -> Paginator[str]:
        return Paginator(build_path("players", player, "friends"), "friends", str)

    @api_call
    def set_friends(self, player: PlayerId, friends: Iterable[PlayerId]) -> Steps[None]:
        yield from self._exchange.send_request(
            "PUT",
            build_path("players", player, "friends"),
            object,
            body={"friends": to_list(friends, "friends")},
        )

    @api_call
    def add_friend(self, player: PlayerId, friend: PlayerId) -> Steps[None]:
        yield from self._exchange.send_request(
            "PUT", build_path("players", player, "friends", friend), object
        )

    @api_call
    def remove_friend(self, player: PlayerId, friend: PlayerId) -> Steps[None]:
        yield from self._exchange.send_request(
            "DELETE", build_path("players", player, "friends", friend), object
        )

    @api_call
    def open_session(self, player: PlayerId, ttl_seconds: int | None = None) -> Steps[Session]:
        url, body = build_path("players", player, "sessions"), drop_none_values(ttl_seconds=ttl_seconds)
        return self._exchange.send_request("POST", url, Session, body=body, repeatable=True)

    @api_call
    def create_guest(self, name: str | None = None) -> Steps[Session]:
        return self._exchange.send_request(
            "POST", build_path("guests"), Session, body=drop_none_values(name=name)
        )

    @api_call
    def resume_guest(self, refresh_token: str) -> Steps[Session]:
        # Without a token the same route creates a new guest.
        if not isinstance(refresh_token, str):
            detail = f"`refresh_token` must be a string, got {type(refresh_token).__name__}"
            raise ToprankError(None, "invalid", detail)
        body = {"refresh_token": refresh_token}
        return self._exchange.send_request("POST", build_path("guests"), Session, body=body, repeatable=True)
