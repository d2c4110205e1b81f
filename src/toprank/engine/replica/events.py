"""The primary's events for its workers. They hold absolute values, so applying one twice is harmless."""

from msgspec import Struct

from toprank.rules.board import BoardRecord
from toprank.rules.feed import Commit
from toprank.store.rows import KeyRecord


class _Event(Struct, tag=True, array_like=True):
    pass


class Tick(_Event):
    clock_offset: int
    """The primary's clock minus the monotonic clock, which all processes share."""
    watermark: int
    store_outage: str | None


class PartitionChanged(_Event):
    partition: int
    min_position: int
    has_metadata: bool
    changed_key_count: int
    closed_period_count: int
    last_closed_periods: dict[int, int]


class Committed(_Event):
    commit: Commit
    """It has only those changes that invalidate cached details."""
    partition: PartitionChanged | None
    clock_offset: int


class BoardSaved(_Event):
    record: BoardRecord
    partitions: list[PartitionChanged]
    descriptor_addresses: list[int]
    """Empty unless the index is in memory."""


class BoardRemoved(_Event):
    name: str


class KeysChanged(_Event):
    keys: list[KeyRecord]


class StateLost(_Event):
    """The worker must request the `FullState`, since commits were missed or an event was too large."""


Event = Tick | PartitionChanged | Committed | BoardSaved | BoardRemoved | KeysChanged | StateLost


class FullState(Struct, array_like=True):
    ring_offset: int
    """The events after this offset follow this state."""
    tick: Tick
    boards: list[BoardSaved]
    keys: list[KeyRecord]
    has_profiles: bool
