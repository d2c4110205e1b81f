"""The primary's side: turns commits and other changes of its state into events."""

import time

from msgspec import msgpack
from msgspec.structs import replace

from toprank.engine.catalog import BoardState, Partition
from toprank.engine.engine import Engine
from toprank.engine.read.details import select_detail_changes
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
from toprank.index.memory.ring import MAX_MESSAGE_BYTES, Ring
from toprank.index.memory.shard import MemoryShard
from toprank.rules.feed import Commit, Step

_TICK_INTERVAL_SECONDS = 0.05

_encode = msgpack.Encoder().encode


class EventPublisher:
    def __init__(self, engine: Engine, ring: Ring) -> None:
        self._engine = engine
        self._ring = ring

    def start(self) -> None:
        """It is the last listener, so it publishes the state in which the others leave the engine."""
        self._engine.follower.add_listener(self)
        self._engine.catalog.partition_listeners.append(
            lambda partition: self._publish_event(_describe_partition(partition))
        )
        self._engine.tasks.run_periodically(_TICK_INTERVAL_SECONDS, self.publish_tick)

    def build_full_state(self) -> FullState:
        engine = self._engine
        return FullState(
            self._ring.header[0],
            self._build_tick(),
            list(map(_describe_board, engine.catalog.boards.values())),
            list(engine.key_cache.by_id.values()),
            engine.details.has_profiles,
        )

    async def publish_tick(self) -> None:
        self._publish_event(self._build_tick())

    async def on_commit(self, state: BoardState | None, commit: Commit) -> None:
        for name in commit.boards:
            board_state = self._engine.catalog.boards.get(name)
            self._publish_event(_describe_board(board_state) if board_state else BoardRemoved(name))
        if commit.has_api_key_changes:
            self._publish_event(KeysChanged(list(self._engine.key_cache.by_id.values())))
        step, partition = commit.step, None
        summary = replace(commit, step=Step(step.previous, step.log_position, [], step.dropped_periods))
        if state:
            summary.closed_changes = select_detail_changes(state, commit)
            partition = _describe_partition(state.partitions[commit.partition - state.board.partitions.start])
        self._publish_event(Committed(summary, partition, self._get_clock_offset()))

    async def reset(self) -> None:
        self._publish_event(StateLost())

    def _publish_event(self, event: Event) -> None:
        message = _encode(event)
        self._ring.append_message(message if len(message) <= MAX_MESSAGE_BYTES else _encode(StateLost()))

    def _build_tick(self) -> Tick:
        engine = self._engine
        return Tick(self._get_clock_offset(), engine.watermark.get_time(), engine.store.driver.get_outage())

    def _get_clock_offset(self) -> int:
        # In this order a worker's clock is never behind, so it never reads a period that has ended.
        monotonic_time = time.monotonic_ns() // 1000
        return self._engine.clock.now() - monotonic_time


def _describe_partition(partition: Partition) -> PartitionChanged:
    state = partition.state
    return PartitionChanged(
        partition.id,
        partition.min_position,
        state.has_metadata,
        state.changed_key_count,
        state.closed_period_count,
        state.last_closed_periods,
    )


def _describe_board(state: BoardState) -> BoardSaved:
    shards = [partition.shard for partition in state.partitions]
    return BoardSaved(
        state.board.record,
        list(map(_describe_partition, state.partitions)),
        [shard.descriptor.address for shard in shards if isinstance(shard, MemoryShard)],
    )
