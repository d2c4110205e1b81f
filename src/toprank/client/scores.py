"""Idempotent score submission: id generation, batch splitting and retries of rejected items."""

import secrets
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TypedDict

from msgspec import Struct
from msgspec.structs import replace

from toprank.client.error import ToprankError
from toprank.client.exchange import Exchange, Steps, build_path, encode_json
from toprank.client.responses import BatchReceipt, Json, Missed, Rejected
from toprank.rules.limits import MAX_BATCH_SCORES, MAX_BODY_BYTES

Numeric = int | Decimal | float | str

QUEUE_HEADERS = {"Prefer": "respond-async"}

_TRANSIENT_CODES = ("overloaded", "store_unavailable", "queue_unavailable")


class ScoreOptions(TypedDict, total=False):
    id: str | None
    tiebreakers: Sequence[Numeric]
    segments: dict[str, str]
    at: datetime
    metadata: Json
    name: str
    windows: list[str]
    version: int


class Score(Struct, omit_defaults=True, gc=False):
    """One item of a batch."""

    board: str
    player: str | int
    score: Numeric
    id: str | None = None
    tiebreakers: Sequence[Numeric] | None = None
    segments: dict[str, str] | None = None
    at: datetime | None = None
    metadata: Json | None = None
    name: str | None = None
    windows: list[str] | None = None
    version: int | None = None


def generate_submission_id() -> str:
    """Ids start with a timestamp, so that new rows are appended to the end of a player's history."""
    return f"{time.time_ns() // 1000:013x}{secrets.token_hex(6)}"


def _ensure_id(score: object) -> Score:
    if not isinstance(score, Score):
        expected = "Score(board, player, score) or Score(**fields)"
        raise ToprankError(None, "invalid", f"a batch item must be {expected}, got {type(score).__name__}")
    return replace(score, id=generate_submission_id()) if score.id is None else score


def send_batch(
    exchange: Exchange, scores: Iterable[Score], backfill: bool, queue: bool
) -> Steps[BatchReceipt]:
    items = list(map(_ensure_id, scores))
    merged_receipt = BatchReceipt(rejected=[])

    def send_items(indexes: list[int]) -> Steps[None]:
        retry_delays = exchange.iter_retry_delays()
        while indexes:
            body = encode_json({"scores": [items[index] for index in indexes]})
            if len(body) > MAX_BODY_BYTES and (midpoint := len(indexes) // 2):
                yield from send_items(indexes[:midpoint])
                yield from send_items(indexes[midpoint:])
                return
            query, headers = {"backfill": backfill or None}, QUEUE_HEADERS if queue else None
            receipt = yield from exchange.send_request(
                "POST", build_path("scores"), BatchReceipt, query, body, repeatable=True, headers=headers
            )
            merged_receipt.accepted += receipt.accepted
            merged_receipt.duplicates += receipt.duplicates
            merged_receipt.held += receipt.held
            merged_receipt.voided += receipt.voided
            merged_receipt.queued += receipt.queued
            merged_receipt.missed += [Missed(indexes[item.index], item.windows) for item in receipt.missed]
            delay_seconds, retry_indexes = next(retry_delays, None), []
            for item in receipt.rejected:
                if delay_seconds is not None and item.code in _TRANSIENT_CODES:
                    retry_indexes.append(indexes[item.index])
                else:
                    merged_receipt.rejected.append(Rejected(indexes[item.index], item.code, item.detail))
            indexes = retry_indexes
            if delay_seconds is not None and indexes:
                yield delay_seconds

    for start in range(0, len(items), MAX_BATCH_SCORES):
        yield from send_items(list(range(start, min(start + MAX_BATCH_SCORES, len(items)))))
    merged_receipt.rejected.sort(key=lambda item: item.index)
    merged_receipt.missed.sort(key=lambda item: item.index)
    return merged_receipt
