"""Administrative API calls: boards, keys, moderation and webhooks."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, TypedDict, Unpack

from toprank.client.binding import api_call, paginated_call
from toprank.client.calls import PlayerId
from toprank.client.exchange import Exchange, Steps, build_path, drop_none_values
from toprank.client.pagination import Paginator
from toprank.client.responses import Json, NewKey
from toprank.client.scores import Numeric


class SeenSubmission(TypedDict, total=False):
    """Preconditions of `void` and `approve`: the submission's fields when the moderator read it.

    A call with `status` is not retried: if the first attempt succeeded, a retry would fail with
    `submission_changed`.
    """

    version: int
    status: str
    replaced_by: int | None


class VoidOptions(TypedDict, total=False):
    """`start` and `end` are the API's `from` and `to`."""

    start: datetime
    end: datetime
    player: PlayerId
    min: Numeric
    max: Numeric
    all: bool
    dry_run: bool


class AdminCalls:
    _exchange: Exchange

    @paginated_call
    def boards(self) -> Paginator[Json]:
        return Paginator(build_path("boards"), "boards", dict)

    @api_call
    def board(self, board: str) -> Steps[Json]:
        return self._exchange.send_request("GET", build_path("boards", board), dict)

    @api_call
    def put_board(self, board: str, /, *, confirm: bool = False, **definition: Any) -> Steps[Json]:
        """Omitted fields get their defaults. `confirm` allows a change that deletes rankings."""
        return self._exchange.send_request(
            "PUT", build_path("boards", board), dict, {"confirm": confirm or None}, definition
        )

    @api_call
    def patch_board(self, board: str, /, *, confirm: bool = False, **changes: Any) -> Steps[Json]:
        return self._exchange.send_request(
            "PATCH", build_path("boards", board), dict, {"confirm": confirm or None}, changes
        )

    @api_call
    def delete_board(self, board: str) -> Steps[None]:
        yield from self._exchange.send_request("DELETE", build_path("boards", board), object)

    @api_call
    def create_key(
        self, role: Literal["admin", "server", "reader"], name: str, boards: Sequence[str] | None = None
    ) -> Steps[NewKey]:
        return self._exchange.send_request(
            "POST", build_path("keys"), NewKey, body=drop_none_values(role=role, name=name, boards=boards)
        )

    @paginated_call
    def keys(self) -> Paginator[Json]:
        return Paginator(build_path("keys"), "keys", dict)

    @api_call
    def delete_key(self, id: str) -> Steps[None]:
        yield from self._exchange.send_request("DELETE", build_path("keys", id), object)

    @api_call
    def void(self, board: str, player: PlayerId, id: str, **seen: Unpack[SeenSubmission]) -> Steps[Json]:
        url = build_path("boards", board, "players", player, "scores", id)
        return self._exchange.send_request("DELETE", url, dict, seen, repeatable=not seen.get("status"))

    @api_call
    def approve(self, board: str, player: PlayerId, id: str, **seen: Unpack[SeenSubmission]) -> Steps[Json]:
        url = build_path("boards", board, "players", player, "scores", id, "approve")
        return self._exchange.send_request("POST", url, dict, seen, repeatable=not seen.get("status"))

    @api_call
    def bulk_void(self, board: str, **options: Unpack[VoidOptions]) -> Steps[Json]:
        """The response has the submission count in `voided`, and the `id` for `undo_void`."""
        return self._send_bulk_void(board, options)

    @api_call
    def void_matching(self, board: str, **options: Unpack[VoidOptions]) -> Steps[int]:
        """Like `bulk_void`, but returns only the `voided` count."""
        return int((yield from self._send_bulk_void(board, options))["voided"])

    def _send_bulk_void(self, board: str, options: VoidOptions) -> Steps[Json]:
        # None is sent as null, which the server rejects: dropping it would widen the filter.
        body = {{"start": "from", "end": "to"}.get(name, name): value for name, value in options.items()}
        return self._exchange.send_request(
            "POST",
            build_path("boards", board, "void"),
            dict,
            body=body,
            repeatable=bool(options.get("dry_run")),
        )

    @api_call
    def undo_void(self, board: str, id: str) -> Steps[Json]:
        return self._exchange.send_request("POST", build_path("boards", board, "void", id, "undo"), dict)

    @api_call
    def ban(self, player: PlayerId) -> Steps[None]:
        yield from self._exchange.send_request("PUT", build_path("players", player, "ban"), object)

    @api_call
    def unban(self, player: PlayerId) -> Steps[None]:
        yield from self._exchange.send_request("DELETE", build_path("players", player, "ban"), object)

    @api_call
    def is_banned(self, player: PlayerId) -> Steps[bool]:
        response = yield from self._exchange.send_request("GET", build_path("players", player, "ban"), dict)
        return bool(response["banned"])

    @paginated_call
    def bans(self) -> Paginator[str]:
        return Paginator(build_path("bans"), "players", str)

    @api_call
    def export_player(self, player: PlayerId) -> Steps[Json]:
        return self._exchange.send_request("GET", build_path("players", player, "export"), dict)

    @api_call
    def erase_player(self, player: PlayerId) -> Steps[None]:
        yield from self._exchange.send_request("DELETE", build_path("players", player), object)

    @paginated_call
    def held(self, board: str) -> Paginator[Json]:
        return Paginator(build_path("boards", board, "held"), "submissions", dict)

    @paginated_call
    def deliveries(self, board: str) -> Paginator[Json]:
        """Yields the webhook deliveries for closed periods, newest first."""
        return Paginator(build_path("boards", board, "webhooks"), "deliveries", dict)

    @api_call
    def resend(self, board: str, delivery_id: str) -> Steps[Json]:
        url = build_path("boards", board, "webhooks", delivery_id, "resend")
        return self._exchange.send_request("POST", url, dict, repeatable=True)

    @paginated_call
    def audit(self) -> Paginator[Json]:
        return Paginator(build_path("audit"), "entries", dict)
