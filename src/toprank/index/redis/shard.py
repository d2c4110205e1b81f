"""The `Shard` implementation for one partition in Redis."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from toprank.index.interface import LookupResult, SegmentsByPlayer, Slice, StaleIndexError, StaleReaderError
from toprank.index.redis.maintenance import MaintenanceTasks, scan_views, sweep_garbage
from toprank.index.redis.scripts import (
    MAINTENANCE_SCRIPT,
    STALE_INDEX,
    STALE_READER,
    STEP_IN_PROGRESS,
    WRITE_SCRIPT,
    PartitionScripts,
    ReadRequest,
    format_log_position,
)
from toprank.index.redis.staging_index import RedisStagingIndex
from toprank.index.redis.step_parts import split_into_parts
from toprank.rules.feed import LogPosition, Step, View

_MAX_OFFSET = 2**52
"""Larger than any view's size, and still represented exactly by a Lua number."""
_KEYS_PER_SEEK = 8
"""Reading this many adjacent keys costs about as much as one lookup."""
_STEP_TIMEOUT_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.005


class RedisShard:
    def __init__(self, scripts: PartitionScripts, maintenance_tasks: MaintenanceTasks) -> None:
        self.head_bytes = scripts.head_bytes
        self._scripts = scripts
        self._maintenance_tasks = maintenance_tasks
        self._step_finished: asyncio.Event | None = None
        """Set when the multi-part step that this server is sending has finished."""

    def get_change_count(self) -> int:
        return 0

    async def get_log_position(self) -> LogPosition | None:
        log_position, has_garbage, _ = await self._scripts.call(WRITE_SCRIPT, "get_log_position")
        return self._handle_progress(log_position, has_garbage)

    async def apply_step(self, step: Step) -> LogPosition | None:
        parts = split_into_parts(self.head_bytes, step.changes, step.dropped_periods)
        log_positions = format_log_position(step.previous), format_log_position(step.log_position)
        has_drops = bool(step.dropped_periods)
        step_finished = self._step_finished = asyncio.Event() if len(parts) > 1 else None
        try:
            next_part_index = 0
            while next_part_index is not False:
                message, cost = parts[next_part_index]
                log_position, has_garbage, next_part_index = await self._scripts.call(
                    WRITE_SCRIPT,
                    "apply_step",
                    *log_positions,
                    next_part_index,
                    len(parts),
                    has_drops,
                    part=message,
                    cost=cost,
                )
        finally:
            self._step_finished = None
            if step_finished:
                step_finished.set()
        if step_finished:
            await asyncio.sleep(0)  # Let the waiting reads run before the next step.
        return self._handle_progress(log_position, has_garbage or has_drops)

    async def create_staging_index(self, log_position: LogPosition) -> RedisStagingIndex | None:
        staging_index = RedisStagingIndex(self._scripts, log_position, self._maintenance_tasks)
        return staging_index if await staging_index.begin() else None

    async def drop(self) -> None:
        try:
            await self._scripts.call(MAINTENANCE_SCRIPT, "drop_partition")
            await sweep_garbage(self._scripts)
        except BaseException:
            self._maintenance_tasks.schedule_sweep(self._scripts)
            raise

    async def get_view_sizes(self) -> dict[View, int]:
        """If the views exceed one batch, they are read in several calls, with steps possibly in between."""
        sizes = await self._retry_until_step_ends(lambda: scan_views(self._scripts, is_staging=False))
        return {} if sizes == STALE_INDEX else dict(sizes)

    async def find_players(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        tie_bytes: int,
        known_segments: SegmentsByPlayer | None = None,
    ) -> LookupResult:
        (size, values, counts), start = await self._send_read(
            ("find_players", *view, min_position, tie_bytes), players, len(players)
        )
        stop, head_bytes = start + len(players), self.head_bytes
        values = values[start:stop]
        if known_segments is not None and not view[1]:
            known_segments.update(zip(players, self._parse_segments(values), strict=True))
        keys = [
            value[:head_bytes] + player if value else b""
            for value, player in zip(values, players, strict=True)
        ]
        return size, keys, counts[start:stop]

    async def count_keys_before(
        self, view: View, min_position: int, probes: Sequence[bytes]
    ) -> tuple[int, list[int]]:
        (size, counts), start = await self._send_read(
            ("count_keys_before", *view, min_position), probes, len(probes)
        )
        return size, counts[start : start + len(probes)]

    async def get_keys_at(
        self, view: View, min_position: int, offsets: Sequence[int]
    ) -> tuple[int, list[bytes]]:
        (size, keys), start = await self._send_read(
            ("get_keys_at", *view, min_position), list(map(_clamp_offset, offsets)), len(offsets)
        )
        return size, keys[start : start + len(offsets)]

    async def get_slice(
        self,
        view: View,
        min_position: int,
        anchor: int | bytes,
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> Slice:
        anchor = _clamp_offset(anchor) if isinstance(anchor, int) else anchor
        request = (
            "get_slice",
            *view,
            min_position,
            anchor,
            _clamp_offset(before_count),
            _clamp_offset(after_count),
            tie_bytes,
        )
        (size, offset, preceding_count, keys), _ = await self._send_read(
            request, (), (before_count + after_count) // _KEYS_PER_SEEK
        )
        return size, offset, preceding_count, keys.copy()

    async def get_slices_around(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> list[Slice | None]:
        request = (
            "get_slices_around",
            *view,
            min_position,
            _clamp_offset(before_count),
            _clamp_offset(after_count),
            tie_bytes,
        )
        seek_count = len(players) * (1 + (before_count + after_count) // _KEYS_PER_SEEK)
        slices, start = await self._send_read(request, players, seek_count)
        return [tuple(fields) if fields else None for fields in slices[start : start + len(players)]]

    async def get_segments(
        self, period: int, min_position: int, players: Sequence[bytes]
    ) -> list[str | None]:
        values, start = await self._send_read(("get_values", period, "", min_position), players, len(players))
        return self._parse_segments(values[start : start + len(players)])

    def _parse_segments(self, values: list[bytes | None]) -> list[str | None]:
        """`values` are from the hash of a view of all players."""
        segments_offset = self.head_bytes + len(b"\n")
        return [value[segments_offset:].decode() if value else None for value in values]

    async def _send_read(
        self, request: ReadRequest, items: Sequence[bytes | int], seek_count: int
    ) -> tuple[Any, int]:
        """Return the result of `PartitionScripts.submit_read`, or raise the error for its error code."""
        result, start = await self._scripts.submit_read(request, items, seek_count + 1)
        if type(result) is list:
            return result, start
        if result == STEP_IN_PROGRESS:
            result, start = await self._retry_read(request, items, seek_count + 1)
        if result == STALE_INDEX:
            raise StaleIndexError("the partition is missing, corrupt, or behind min_position")
        if result == STALE_READER:
            raise StaleReaderError("the partition was published, or dropped a period, after min_position")
        return result, start

    async def _retry_read(self, request: ReadRequest, items: Sequence[bytes | int], cost: int) -> Any:
        async def query() -> tuple[Any, int] | int:
            result, start = await self._scripts.submit_read(request, items, cost)
            return STEP_IN_PROGRESS if result == STEP_IN_PROGRESS else (result, start)

        return await self._retry_until_step_ends(query)

    async def _retry_until_step_ends(self, query: Callable[[], Awaitable[Any]]) -> Any:
        """Repeat `query` until the partition is no longer between two parts of a step."""
        deadline = time.monotonic() + _STEP_TIMEOUT_SECONDS
        while True:
            if self._step_finished:
                await self._step_finished.wait()
            if (result := await query()) != STEP_IN_PROGRESS:
                return result
            if time.monotonic() > deadline:
                raise StaleIndexError(
                    f"a multi-part step is still in progress after {_STEP_TIMEOUT_SECONDS} seconds"
                )
            if not self._step_finished:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _handle_progress(self, log_position: list[bytes] | None, has_garbage: bool) -> LogPosition | None:
        if has_garbage:
            self._maintenance_tasks.schedule_sweep(self._scripts)
        return LogPosition(int(log_position[0]), int(log_position[1])) if log_position else None


def _clamp_offset(offset: int) -> int:
    if offset < 0:
        raise ValueError(f"expected an offset or a count of 0 or more, got {offset}")
    return offset if offset < _MAX_OFFSET else _MAX_OFFSET
