"""Sends each closed period's result, signed as Standard Webhooks specifies, and retries from the store."""

import asyncio
import hmac
import ssl
from base64 import b64encode
from datetime import datetime

import httpx
from msgspec import Struct
from msgspec.structs import replace

from toprank.engine.catalog import Catalog
from toprank.engine.pagination import CursorTime, Keyset
from toprank.engine.periods.webhook_retries import DeliveryResult, Suspensions, apply_result, parse_response
from toprank.engine.read.reader import build_period_info
from toprank.engine.responses import Deliveries, DeliveryInfo, Page
from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.tasks import BackgroundTasks, log
from toprank.engine.transaction_manager import TransactionManager
from toprank.problem import Problem, quote_value
from toprank.rules.access import Caller
from toprank.rules.board import Board
from toprank.rules.decoding import decode_json, encode_json
from toprank.rules.definition import Webhook
from toprank.rules.times import MAX_TIME, SECOND, to_datetime
from toprank.store import Store
from toprank.store.rows import NOT_DUE, Delivery, PeriodKey

_TIMEOUT_SECONDS = 15
_LEASE_DURATION = (_TIMEOUT_SECONDS + 5) * SECOND
"""Other servers skip a leased delivery for this long, and then retry it in case its sender crashed."""
_MAX_CONCURRENT_DELIVERIES = 100
_BY_PERIOD_DESCENDING = Keyset(tuple[CursorTime], (MAX_TIME,))
_DISABLED_ERROR = "not sent: a 410 response disabled this URL; resend a delivery or change the URL"
_PROXY_ERROR = "not sent: HTTPS_PROXY, HTTP_PROXY, ALL_PROXY or NO_PROXY has an unsupported value"


class ClosedPeriodPage(Page, kw_only=True):
    held: int


class WebhookEvent(Struct):
    type: str
    timestamp: datetime
    data: ClosedPeriodPage


class Webhooks:
    """A board has one delivery in flight at a time, so a slow receiver delays only itself."""

    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        transactions: TransactionManager,
        clock: Clock,
        tasks: BackgroundTasks,
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._transactions = transactions
        self._clock = clock
        self._tasks = tasks
        self._suspensions = Suspensions(store)
        self._sending_board_ids: set[int] = set()
        self._tls_context: ssl.SSLContext | None = None
        self.failure_count = 0
        self.abandoned_count = 0
        """Deliveries that became `failed`, and so need a manual resend."""

    async def send_due_deliveries(self) -> None:
        due_period_by_board = dict(await self._store.read().list_due_deliveries(self._clock.now()))
        for state in self._catalog.boards.values() if due_period_by_board else ():
            board = state.board
            if (
                board.id in due_period_by_board
                and board.id not in self._sending_board_ids
                and len(self._sending_board_ids) < _MAX_CONCURRENT_DELIVERIES
            ):
                self._sending_board_ids.add(board.id)
                self._tasks.start(self._process_delivery(board, (board.id, due_period_by_board[board.id])))

    async def list_deliveries(self, board: Board, limit: int, cursor: str | None) -> Deliveries:
        rows, next_cursor = await _BY_PERIOD_DESCENDING.fetch_page(
            lambda before, row_count: self._store.read().list_deliveries_before(
                board.id, before[0], row_count
            ),
            lambda row: (row.period,),
            limit,
            cursor,
        )
        return Deliveries([self._build_delivery_info(board, row) for row in rows], next_cursor)

    async def resend_delivery(self, board: Board, delivery_id: str, caller: Caller) -> DeliveryInfo:
        period = delivery_id.rpartition("_")[2]
        keys = [(board.id, int(period))] if period.isdecimal() and len(period) < 18 else []
        async with self._transactions.begin() as transaction:
            for row in await transaction.session.lock_deliveries(keys):
                row = replace(
                    row, due_at=transaction.now, planned_at=transaction.now, tries=0, delivered_at=None
                )
                if self._get_delivery_id(row) == delivery_id:
                    transaction.session.save_delivery(row)
                    self._suspensions.clear(transaction.session, board.id)
                    transaction.append_audit(
                        caller, "webhook.resend", board.name, details={"id": delivery_id}
                    )
                    return self._build_delivery_info(board, row)
        raise Problem("not_found", f"this board has no webhook delivery {quote_value(delivery_id)}")

    async def _process_delivery(self, board: Board, key: PeriodKey) -> None:
        webhook = board.definition.webhook
        try:
            async with self._store.write() as session:
                rows, now = await session.lock_deliveries([key]), self._clock.now()
                if not rows or not 0 <= rows[0].due_at <= now:
                    return
                suspended_until = (
                    await self._suspensions.get_end_time(session, board.id, webhook.url) if webhook else 0
                )
                if now < suspended_until < MAX_TIME:
                    session.save_delivery(replace(rows[0], due_at=suspended_until))
                    return
                session.save_delivery(leased_row := replace(rows[0], due_at=now + _LEASE_DURATION))
            if not webhook:
                result = DeliveryResult("the board no longer has a webhook")
            elif suspended_until == MAX_TIME:
                # Record a failure, so that the alert fires and a retry sends it once the URL is enabled.
                result = DeliveryResult(_DISABLED_ERROR)
            else:
                result = await self._post_payload(webhook, leased_row)
            if result.error:
                self.failure_count += 1
                log.warning("the webhook of board %r failed: %s", board.name, result.error)
            async with self._store.write() as session:
                for row in await session.lock_deliveries([key]):
                    if row.due_at == leased_row.due_at:  # Otherwise a resend was requested meanwhile.
                        session.save_delivery(row := apply_result(row, result, self._clock.now()))
                        if result.error and row.due_at == NOT_DUE:
                            self.abandoned_count += 1
                        if webhook and result.suspended_until:
                            self._suspensions.save(session, board.id, webhook.url, result.suspended_until)
        finally:
            self._sending_board_ids.discard(board.id)

    async def _post_payload(self, webhook: Webhook, delivery: Delivery) -> DeliveryResult:
        delivery_id, timestamp = self._get_delivery_id(delivery), str(self._clock.now() // SECOND)
        signature = hmac.digest(
            webhook.get_signing_key(), f"{delivery_id}.{timestamp}.".encode() + delivery.payload, "sha256"
        )
        headers = {
            "content-type": "application/json",
            "webhook-id": delivery_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{b64encode(signature).decode()}",
        }
        self._tls_context = self._tls_context or await asyncio.to_thread(ssl.create_default_context)
        try:
            client = httpx.AsyncClient(
                verify=self._tls_context, trust_env=True, timeout=None, follow_redirects=False
            )
        except (ValueError, httpx.InvalidURL, ImportError):  # ImportError: SOCKS needs an extra package.
            return DeliveryResult(_PROXY_ERROR)
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                client,
                client.stream("POST", webhook.url, content=delivery.payload, headers=headers) as response,
            ):
                return parse_response(response, self._clock.now())
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OSError) as error:
            # OSError covers the timeout, and a TLS failure after the handshake, which httpx does not wrap.
            return DeliveryResult(type(error).__name__)

    def _get_delivery_id(self, delivery: Delivery) -> str:
        return f"msg_{self._store.get_board_epoch(delivery.board)}_{delivery.board}_{delivery.period}"

    def _build_delivery_info(self, board: Board, row: Delivery) -> DeliveryInfo:
        return DeliveryInfo(
            self._get_delivery_id(row),
            board.get_window_by_period(row.period).name,
            build_period_info(row.start, row.end, 1),
            "pending" if row.due_at != NOT_DUE else "delivered" if row.delivered_at else "failed",
            row.tries,
            row.error,
        )


def build_payload(page: ClosedPeriodPage, now: int) -> bytes:
    return encode_json(WebhookEvent("period.closed", to_datetime(now), page))


def remove_player_from_payload(delivery: Delivery, player: str) -> Delivery | None:
    """Return `delivery` without the entry of `player`, or None if its payload has no such entry."""
    event = decode_json(delivery.payload, WebhookEvent)
    entries = event.data.entries
    event.data.entries = [entry for entry in entries if entry.player != player]
    return replace(delivery, payload=encode_json(event)) if len(event.data.entries) < len(entries) else None
