"""The state of one live subscription, with no I/O: initial messages, current page and reconnect policy."""

import logging
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec
from msgspec.structs import replace
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException

from toprank.client.error import ToprankError
from toprank.client.exchange import (
    TRANSIENT_STATUSES,
    compute_backoff_seconds,
    drop_none_values,
    encode_json,
    format_origin,
)
from toprank.client.responses import Entry, Page

WATCH_ERRORS = (OSError, WebSocketException, ToprankError)

_UNAUTHORIZED_CLOSE_CODE = 4401
_FATAL_CLOSE_CODES = (1002, 1003, 1007, 1008, 1009)
_MAX_RECONNECT_DELAY_SECONDS = 10
_MAX_MESSAGE_BYTES = 64 * 1024 * 1024  # exceeds a maximum-size friends page with maximum-size metadata

# At the debug level, websockets logs every frame, and the first frame contains the key.
_log = logging.getLogger(__name__)
_log.setLevel(logging.INFO)


class _Message(msgspec.Struct):
    """The fields of all message types in one struct, so that an unknown `type` decodes and is ignored."""

    type: str
    page: Page | None = None
    total: int = 0
    entries: list[Entry] = []
    removed: list[str] = []
    status: int | None = None
    code: str = ""
    detail: str = ""
    retry_after_seconds: float | None = None


class Watch:
    def __init__(self, http: httpx.Client | httpx.AsyncClient, retries: int, **subscription: object) -> None:
        url = http.build_request("GET", "/v1/live").url
        self._origin = format_origin(url)
        self._retries = retries
        self.socket_options: dict[str, Any] = {
            "uri": str(url.copy_with(scheme=url.scheme.replace("http", "ws"))),
            "open_timeout": http.timeout.connect,
            "close_timeout": 1,
            "max_size": _MAX_MESSAGE_BYTES,
            "logger": _log,
        }
        key = http.headers.get("Authorization", "").removeprefix("Bearer ")
        messages = [{"type": "auth", "token": key}] if key else []
        messages.append(drop_none_values(type="subscribe", id="watch", **subscription))
        self.initial_messages = [encode_json(message).decode() for message in messages]
        self._page: Page | None = None
        self._has_pending_page = False
        self._has_reached_server = False
        self._failure_count = 0

    @property
    def receive_timeout_seconds(self) -> float | None:
        """0 while a page is pending: only buffered messages are read, so a slow caller skips old pages."""
        return 0 if self._has_pending_page else None

    def pop_pending_page(self) -> Iterator[Page]:
        """Yields a copy of the page if it has changed since the previous call."""
        if self._page and self._has_pending_page:
            self._has_pending_page = False
            yield replace(self._page, entries=list(self._page.entries))

    def apply_message(self, text: str | bytes) -> None:
        try:
            message = msgspec.json.decode(text, type=_Message)
        except msgspec.DecodeError as error:
            detail = f"{self._origin} did not send a valid toprank message: {error}"
            raise ToprankError(None, "bad_reply", detail) from None
        if message.type == "error":
            raise ToprankError(message.status, message.code, message.detail, message.retry_after_seconds)
        if message.type == "snapshot" and message.page:
            # Updates carry no cursors, so the snapshot's cursors would soon point at rows that have moved.
            self._page = replace(message.page, next=None, previous=None)
        elif message.type == "update" and self._page:
            self._page = _apply_update(self._page, message)
        else:
            return
        self._has_pending_page, self._has_reached_server, self._failure_count = True, True, 0

    def handle_failure(self, failure: Exception) -> float:
        """Returns the reconnect delay in seconds. Raises `ToprankError` if `failure` is not retryable."""
        if isinstance(failure, ToprankError):
            if failure.status not in TRANSIENT_STATUSES:
                raise failure
            self._has_reached_server = True
        elif isinstance(failure, ConnectionClosed):
            self._has_reached_server = True
            code, reason = (failure.rcvd.code, failure.rcvd.reason) if failure.rcvd else (None, "")
            if code == _UNAUTHORIZED_CLOSE_CODE:
                raise ToprankError(401, reason or "unauthorized", "the key or token was refused") from None
            if code in _FATAL_CLOSE_CODES:
                raise ToprankError(None, "bad_reply", f"{self._origin} closed the socket: {code}") from None
        elif isinstance(failure, InvalidStatus) and failure.response.status_code not in TRANSIENT_STATUSES:
            status = failure.response.status_code
            detail = f"{self._origin} returned {status} to the WebSocket handshake; a proxy must forward it"
            raise ToprankError(status, "bad_reply", detail) from None
        # If the server has never responded, the URL may be wrong, so the number of retries is limited.
        if not self._has_reached_server and self._failure_count >= self._retries:
            cause = str(failure) or type(failure).__name__
            raise ToprankError(
                None, "unreachable", f"cannot open a WebSocket to {self._origin}: {cause}"
            ) from None
        if self._page and not self._page.stale:
            self._page, self._has_pending_page = replace(self._page, stale=True), True
        self._failure_count += 1
        return compute_backoff_seconds(self._failure_count - 1, _MAX_RECONNECT_DELAY_SECONDS)


def _apply_update(page: Page, update: _Message) -> Page:
    entries = {entry.player: entry for entry in (*page.entries, *update.entries)}
    for player in update.removed:
        entries.pop(player, None)
    # Equal ranks sort by `at`, then by player id. Code point order is the same as UTF-8 byte order.
    sorted_entries = sorted(entries.values(), key=lambda entry: (entry.rank, entry.at, entry.player))
    return replace(page, total=update.total, entries=sorted_entries)
