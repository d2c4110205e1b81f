"""The retry schedule of failed webhook deliveries, and the suspension of a board's endpoint."""

import random
from datetime import UTC
from email.utils import parsedate_to_datetime
from hashlib import blake2b
from http import HTTPStatus
from typing import NamedTuple

import httpx
from msgspec.structs import replace

from toprank.rules.times import MAX_TIME, SECOND, to_microseconds
from toprank.store import Store
from toprank.store.rows import NOT_DUE, Delivery
from toprank.store.session import StoreSession

_RETRY_DURATION = 72 * 3600 * SECOND
_MAX_BACKOFF_SECONDS = 3600
_MAX_RETRY_AFTER_SECONDS = 24 * 3600
_DEFAULT_THROTTLE_SECONDS = 5
_OVERLOAD_STATUSES = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.GATEWAY_TIMEOUT)


class DeliveryResult(NamedTuple):
    error: str | None = None
    """None on success. It contains neither the URL, which may be a secret, nor the response body."""
    suspended_until: int = 0
    """No request may be sent to the receiver before this time. `MAX_TIME` after a 410 response."""


def parse_response(response: httpx.Response, now: int) -> DeliveryResult:
    if response.is_success:
        return DeliveryResult()
    error = f"status {response.status_code}"
    if response.status_code == HTTPStatus.GONE:
        return DeliveryResult(error, MAX_TIME)
    delay_seconds = _parse_retry_after(response.headers.get("retry-after", ""), now)
    if delay_seconds is None:
        delay_seconds = _DEFAULT_THROTTLE_SECONDS if response.status_code in _OVERLOAD_STATUSES else 0
    if delay_seconds <= 0:
        return DeliveryResult(error)
    return DeliveryResult(error, now + round(min(delay_seconds, _MAX_RETRY_AFTER_SECONDS) * SECOND))


def apply_result(row: Delivery, result: DeliveryResult, now: int) -> Delivery:
    """Return `row` with `result` recorded, and with a retry scheduled if the delivery is retryable."""
    due_at = NOT_DUE
    if result.error and result.suspended_until != MAX_TIME and now < row.planned_at + _RETRY_DURATION:
        # The backoff starts when the suspension ends, so deliveries that were only deferred go first.
        backoff_seconds = min(2**row.tries, _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
        due_at = max(now, result.suspended_until) + round(backoff_seconds * SECOND)
    delivered_at = None if result.error else now
    return replace(row, due_at=due_at, tries=row.tries + 1, error=result.error, delivered_at=delivered_at)


class Suspensions:
    """One stored setting for each board whose endpoint was ever suspended, shared by all servers.

    It holds a hash of the URL, so a suspension does not apply to a board's new URL.
    """

    def __init__(self, store: Store) -> None:
        self._store = store

    async def get_end_time(self, session: StoreSession, board_id: int, url: str) -> int:
        """Return the time until which `url` is suspended: 0 if it never was, `MAX_TIME` if it is disabled."""
        url_hash, _, until = (
            (await session.get_settings()).get(_get_setting_name(board_id), "").partition(" ")
        )
        return int(until) if url_hash == self._hash_url(url) else 0

    def save(self, session: StoreSession, board_id: int, url: str, until: int) -> None:
        session.save_settings(**{_get_setting_name(board_id): f"{self._hash_url(url)} {until}"})

    def clear(self, session: StoreSession, board_id: int) -> None:
        session.save_settings(**{_get_setting_name(board_id): ""})

    def _hash_url(self, url: str) -> str:
        return blake2b(url.encode(), key=self._store.secret, person=b"webhook", digest_size=16).hexdigest()


def _get_setting_name(board_id: int) -> str:
    return f"webhook_suspension_of_board_{board_id}"


def _parse_retry_after(value: str, now: int) -> float | None:
    """Return the delay in seconds, or None if `value` is neither a number of seconds nor an HTTP date."""
    if value.isdecimal():
        return float(value)
    try:
        date = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return (to_microseconds(date.replace(tzinfo=date.tzinfo or UTC)) - now) / SECOND
