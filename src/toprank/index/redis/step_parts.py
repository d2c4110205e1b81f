"""Splits changes into parts that each fit one script call. Every server computes the same parts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from toprank.index.redis.scripts import pack
from toprank.rules.feed import Change
from toprank.rules.limits import MAX_ID_BYTES

_MAX_PART_COST = 4096
_VIEW_COST = 3
_KEYS_PER_COMMAND = 1000
"""Each key needs two command arguments, and Lua's `unpack` is limited to about 8,000 values."""

_ViewChunk = tuple[int, str, list[bytes], list[bytes]]


class StepPart(NamedTuple):
    message: bytes
    cost: int


def split_into_parts(
    head_bytes: int, changes: Sequence[Change], dropped_periods: Sequence[int] = ()
) -> list[StepPart]:
    """Return at least one part. The last part carries `dropped_periods`."""
    parts = []
    chunks: list[_ViewChunk] = []
    cost = 0
    for chunk in _split_into_chunks(head_bytes, changes):
        chunk_cost = _VIEW_COST + len(chunk[2]) + len(chunk[3])
        if cost + chunk_cost > _MAX_PART_COST:
            parts.append(StepPart(pack((head_bytes, chunks, ())), cost))
            chunks, cost = [], 0
        chunks.append(chunk)
        cost += chunk_cost
    return [*parts, StepPart(pack((head_bytes, chunks, dropped_periods)), cost + len(dropped_periods))]


def _split_into_chunks(head_bytes: int, changes: Sequence[Change]) -> Iterator[_ViewChunk]:
    for change in changes:
        for length in set(map(len, change.keys)):
            if not 0 < length - head_bytes <= MAX_ID_BYTES:
                raise ValueError(
                    f"expected each key to be a head followed by a player id of 1 to {MAX_ID_BYTES} bytes"
                )
        for start in range(0, max(len(change.keys), len(change.removed_players)), _KEYS_PER_COMMAND):
            stop = start + _KEYS_PER_COMMAND
            yield change.period, change.segment, change.keys[start:stop], change.removed_players[start:stop]
