"""The encoding of scores and rejections as Kafka messages."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from toprank.problem import Problem
from toprank.rules import limits
from toprank.rules.decoding import decode_json, encode_json
from toprank.rules.submission import BoardScore
from toprank.rules.times import SECOND

RECEIVED_HEADER = "toprank-received"
"""When a server queued the score, in microseconds. Kafka's millisecond timestamps lose a batch's order."""

_MILLISECOND = SECOND // 1000
_MAX_REJECTED_MESSAGE_BYTES = 64 * 1024


class Rejection(Struct):
    code: str
    detail: str
    partition: int
    offset: int
    message: str | None


def build_message_key(score: BoardScore) -> bytes:
    return f"{score.board}/{score.player}".encode()


def decode_score(record: Any) -> BoardScore:
    if len(record.value or b"") > limits.MAX_BODY_BYTES:
        raise Problem("too_large", f"a message may be at most {limits.MAX_BODY_BYTES} bytes")
    for name, _ in record.headers:
        if name is None:  # See `LenientRecords`.
            raise Problem("malformed", "a header name is not valid UTF-8")
    score = decode_json(record.value or b"", BoardScore)
    if score.id is None:
        # The timestamp keeps ids unique if the topic is recreated and its offsets restart.
        score.id = f"{record.timestamp * _MILLISECOND:013x}-{record.partition}-{record.offset}"
    return score


def compute_received_times(records: Sequence[Any], previous_time: int, now: int) -> list[int]:
    """Returns the time at which each of one partition's `records` was received, in microseconds.

    Records with the same millisecond timestamp get increasing times, which preserves their order.
    """
    received_times = []
    for record in records:
        header_value = next((value for name, value in record.headers if name == RECEIVED_HEADER), None)
        if header_value and len(header_value) == 8:
            received_at = int.from_bytes(header_value)
        else:
            received_at = record.timestamp * _MILLISECOND if record.timestamp > 0 else now
            if received_at <= previous_time < received_at + SECOND:
                received_at = previous_time + 1
        # On a CreateTime topic the timestamp comes from the producer's clock, which may be far ahead.
        previous_time = received_at if received_at <= now + limits.MAX_CLOCK_SKEW_SECONDS * SECOND else now
        received_times.append(previous_time)
    return received_times


def encode_rejection(record: Any, problem: Problem) -> bytes:
    message_text = (
        None
        if problem.code == "erased"
        else (record.value or b"")[:_MAX_REJECTED_MESSAGE_BYTES].decode(errors="replace")
    )
    return encode_json(Rejection(problem.code, problem.detail, record.partition, record.offset, message_text))
