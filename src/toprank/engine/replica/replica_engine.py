"""A worker's side: the read services, over state that follows the primary's events."""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import Protocol, Self

from msgspec import msgpack

from toprank.engine.catalog import CATALOG_PARTITION, BoardState, Feed, Partition
from toprank.engine.read_engine import ReadEngine
from toprank.engine.replica.events import (
    BoardRemoved,
    BoardSaved,
    Committed,
    Event,
    FullState,
    KeysChanged,
    PartitionChanged,
    StateLost,
    Tick,
)
from toprank.engine.runtime.clock import Clock
from toprank.index.interface import Index
from toprank.index.memory import MemoryIndex
from toprank.index.memory.ring import Ring, RingOverrunError
from toprank.index.memory.table import TableReader
from toprank.problem import Problem
from toprank.rules.board import Board
from toprank.rules.feed import LogPosition
from toprank.rules.times import MIN_TIME, SECOND
from toprank.store import Store
from toprank.store.rows import PartitionRow

_POLL_INTERVAL_SECONDS = 0.02
"""The maximum delay before a worker that gets no request applies new events to its live pages."""
_PRIMARY_TIMEOUT_SECONDS = 2
_MAX_CLOCK_JITTER = SECOND
"""A new offset that is lower by less than this stops the clock, so that a period does not start twice."""

_decode_event = msgpack.Decoder(Event).decode


class Primary(Protocol):
    """The calls that the read services make to the primary."""

    async def get_full_state(self) -> FullState: ...

    async def wait_for_repair(self, board: str) -> bool: ...

    async def request_ranking(self, board: str, period: int) -> None: ...


class _ReplicaClock(Clock):
    """Follows the primary's clock, which has already smoothed any backward step of the system clock."""

    offset = 0

    def now(self) -> int:
        primary_time = time.monotonic_ns() // 1000 + self.offset
        if not 0 < self._time - primary_time < _MAX_CLOCK_JITTER:
            self._time = primary_time
        return self._time


class ReplicaEngine(ReadEngine):
    """An async context manager. `store` must be read-only, and `memory` must map the primary's heap."""

    def __init__(
        self,
        store: Store,
        index: Index,
        memory: MemoryIndex,
        names_address: int,
        ring: Ring,
        primary: Primary,
        guests: bool,
    ) -> None:
        self._replica_clock = _ReplicaClock()
        super().__init__(store, index, memory, self._replica_clock, None, guests)
        self._names_address = names_address
        self._ring = ring
        self._ring_header = ring.header
        self._primary = primary
        self._ring_offset = -1
        """-1 while this worker needs the full state."""
        self._full_state_task: asyncio.Task[None] | None = None
        self._watermark = MIN_TIME
        self._catalog_feed = self.catalog.feeds[CATALOG_PARTITION] = Feed(
            CATALOG_PARTITION, LogPosition(0, 0)
        )

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self.store.driver.open()
            stack.push_async_callback(self.store.close)
            await self._open_indexes(stack)
            self.details.names = TableReader(self.memory.context, self._names_address)
            stack.push_async_callback(self.tasks.stop)
            await self._load_full_state()
            self.tasks.run_periodically(_POLL_INTERVAL_SECONDS, self.catch_up)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def is_behind(self) -> bool:
        return self._ring_header[0] != self._ring_offset

    async def catch_up(self) -> None:
        """Suspends only if events were lost, as after this process was frozen."""
        while self.is_behind():
            if self._ring_offset >= 0:
                await self._apply_new_events()
                if self._ring_offset >= 0:
                    return
            task = self._full_state_task = self._full_state_task or self.tasks.start(self._load_full_state())
            if not (await asyncio.wait([task], timeout=_PRIMARY_TIMEOUT_SECONDS))[0]:
                raise Problem("overloaded", "the server's primary process is not responding")
            task.result()

    def get_watermark(self) -> int:
        return self._watermark

    async def wait_for_repair(self, state: BoardState) -> bool:
        """Also for a `StaleReaderError`, which under writes is indistinguishable from a faulty index."""
        try:
            async with asyncio.timeout(_PRIMARY_TIMEOUT_SECONDS):
                is_repaired = await self._primary.wait_for_repair(state.board.name)
        except TimeoutError:
            return False
        await self.catch_up()
        return is_repaired

    async def request_ranking(self, board: str, period: int) -> None:
        await self._primary.request_ranking(board, period)
        await self.catch_up()

    async def _apply_new_events(self) -> None:
        try:
            messages, head = self._ring.read_messages(self._ring_offset)
        except RingOverrunError:
            self._ring_offset = -1
            return
        self._ring_offset = -1  # It remains -1 if an event cannot be applied.
        for event in map(_decode_event, messages):
            match event:
                case Committed():
                    self._replica_clock.offset = event.clock_offset
                    state = self._update_partition(event.partition) if event.partition else None
                    await self.closed_periods.on_commit(state, event.commit)
                    await self.details.on_commit(state, event.commit)
                case Tick():
                    self._apply_tick(event)
                case PartitionChanged():
                    self._update_partition(event)
                case BoardSaved():
                    self._save_board(event)
                case BoardRemoved():
                    self._remove_board(event.name)
                case KeysChanged():
                    self.key_cache.set_keys(event.keys)
                    self._record_catalog_change()
                case StateLost():
                    return
        self._ring_offset = head

    async def _load_full_state(self) -> None:
        try:
            full_state = await self._primary.get_full_state()
        finally:
            self._full_state_task = None
        for name in self.catalog.boards.keys() - {board.record.name for board in full_state.boards}:
            self._remove_board(name)
        for board in full_state.boards:
            self._save_board(board)
        self.key_cache.set_keys(full_state.keys)
        self._record_catalog_change()
        self._apply_tick(full_state.tick)
        self.details.clear(full_state.has_profiles)
        await self.closed_periods.reset()
        self._ring_offset = full_state.ring_offset

    def _apply_tick(self, tick: Tick) -> None:
        self._replica_clock.offset, self._watermark = tick.clock_offset, tick.watermark
        self.store.driver.set_outage(tick.store_outage)

    def _update_partition(self, event: PartitionChanged) -> BoardState | None:
        partition = self.catalog.feeds.get(event.partition)
        if not isinstance(partition, Partition):
            return None
        partition.min_position, state = event.min_position, partition.state
        state.has_metadata, state.changed_key_count = event.has_metadata, event.changed_key_count
        state.closed_period_count = event.closed_period_count
        state.last_closed_periods = event.last_closed_periods
        state.version += 1
        return state

    def _save_board(self, event: BoardSaved) -> None:
        record, state = event.record, self.catalog.boards.get(event.record.name)
        if state and state.board.id == record.id:
            state.board = state.board if record == state.board.record else Board(record)
        else:
            self._remove_board(record.name)
            head_bytes = Board(record).key_format.head_bytes
            for partition, address in zip(record.partitions, event.descriptor_addresses, strict=False):
                self.memory.attach_shard(partition, head_bytes, address)
            rows = {
                partition: PartitionRow(partition, record.version, 0, 0, 0) for partition in record.partitions
            }
            self.catalog.add_board(record, rows)
        for partition_event in event.partitions:
            self._update_partition(partition_event)
        self._record_catalog_change()

    def _remove_board(self, name: str) -> None:
        if state := self.catalog.boards.get(name):
            self.catalog.remove_board(state)
            for partition in state.partitions:
                self.index.release_shard(partition.id)
            self._record_catalog_change()

    def _record_catalog_change(self) -> None:
        """Sockets and slow requests check their permissions again when this position changes."""
        self._catalog_feed.log_position = LogPosition(self._catalog_feed.log_position.position + 1, 0)
