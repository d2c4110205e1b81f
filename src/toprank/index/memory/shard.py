"""The in-memory `Shard`. In the writer's process no method suspends, so consecutive reads see one state."""

from collections.abc import Sequence

from msgspec import msgpack

from toprank.index.interface import LookupResult, SegmentsByPlayer, Slice
from toprank.index.memory.arena import ADDRESS_LIMIT
from toprank.index.memory.descriptor import Descriptor
from toprank.index.memory.fields import CHANGE_COUNT
from toprank.index.memory.generation import Generation
from toprank.index.memory.invariants import check_generation
from toprank.index.memory.read_kernels import ANCHOR_IS_PROBE
from toprank.index.memory.staging_index import MemoryStagingIndex
from toprank.index.memory.storage import Storage
from toprank.index.memory.sweeper import Sweeper
from toprank.rules.feed import LogPosition, Step, View

_encode = msgpack.Encoder().encode
_decode_lookup = msgpack.Decoder(tuple[int, list[int], list[bytes]]).decode
_decode_counts = msgpack.Decoder(tuple[int, list[int]]).decode
_decode_keys = msgpack.Decoder(tuple[int, list[bytes]]).decode
_decode_segments = msgpack.Decoder(list[str | None]).decode
_decode_slice = msgpack.Decoder(Slice).decode
_decode_slices = msgpack.Decoder(list[Slice | None]).decode


class MemoryShard:
    """Reads use only `descriptor`, so they also work in a process that maps the heap read-only."""

    def __init__(self, head_bytes: int, descriptor: Descriptor, sweeper: Sweeper) -> None:
        self.head_bytes = head_bytes
        self.descriptor = descriptor
        self.published: Generation | None = None
        self._staging_index: MemoryStagingIndex | None = None
        self._sweeper = sweeper
        self._is_removed = False
        self._kernels = descriptor.context.kernels
        self._read = descriptor.read

    @property
    def memory_bytes(self) -> int:
        """The memory of the partition and its staging index, including free blocks."""
        staging_bytes = self._staging_index.memory_bytes if self._staging_index else 0
        return staging_bytes + (self.published.memory_bytes if self.published else 0)

    def check_invariants(self) -> None:
        """Raise `AssertionError` if the published generation breaks an invariant. Slow: visits every key."""
        if self.published:
            check_generation(self.published)

    def get_change_count(self) -> int:
        return self.descriptor.fields[CHANGE_COUNT]

    async def get_log_position(self) -> LogPosition | None:
        return self.published.log_position if self.published else None

    async def apply_step(self, step: Step) -> LogPosition | None:
        generation = self.published
        if not generation:
            return None
        if generation.log_position == step.previous:
            try:
                generation.apply_step(step)
            except MemoryError:
                self.replace_generation(None)  # A partly applied step must not stay readable.
                raise
            if generation.dropped_views:
                self._sweeper.add_generation(generation)
        return generation.log_position

    async def create_staging_index(self, log_position: LogPosition) -> MemoryStagingIndex | None:
        if self._is_removed or (self._staging_index and self._staging_index.generation):
            return None
        generation = Generation(
            Storage(Descriptor(self.descriptor.context, None), self.head_bytes), log_position
        )
        self._staging_index = MemoryStagingIndex(generation, self._sweeper, self.replace_generation)
        return self._staging_index

    async def drop(self) -> None:
        self.replace_generation(None)
        if self._staging_index:
            await self._staging_index.discard()

    async def remove(self) -> None:
        """Another partition may reuse the descriptor, so this shard can never be published again."""
        self._is_removed = True
        await self.drop()
        self.descriptor.free()

    async def close(self) -> None:
        await self.drop()
        if self._staging_index:
            await self._staging_index.wait_for_thread()

    def replace_generation(self, generation: Generation | None) -> None:
        old_generation, self.published = self.published, generation
        if generation:
            generation.publish(self.descriptor)
            if generation.dropped_views:
                self._sweeper.add_generation(generation)
        elif old_generation:
            self.descriptor.clear()
        if old_generation:
            self._sweeper.retire_generation(old_generation)

    async def get_view_sizes(self) -> dict[View, int]:
        generation = self.published
        if not generation:
            return {}
        return {
            (period, segment): generation.get_view_size(address)
            for period, period_views in generation.periods.items()
            for segment, address in period_views.views.items()
        }

    async def find_players(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        tie_bytes: int,
        known_segments: SegmentsByPlayer | None = None,
    ) -> LookupResult:
        size, counts, keys = _decode_lookup(
            await self._read(
                self._kernels.find_players,
                min_position,
                view[0],
                view[1].encode(),
                _encode(players),
                tie_bytes,
            )
        )
        return size, keys, counts

    async def count_keys_before(
        self, view: View, min_position: int, probes: Sequence[bytes]
    ) -> tuple[int, list[int]]:
        kernel = self._kernels.count_keys_before
        return _decode_counts(
            await self._read(kernel, min_position, view[0], view[1].encode(), _encode(probes))
        )

    async def get_keys_at(
        self, view: View, min_position: int, offsets: Sequence[int]
    ) -> tuple[int, list[bytes]]:
        kernel = self._kernels.get_keys_at
        message = _encode(list(offsets))  # A range is a sequence too, and msgspec does not encode one.
        return _decode_keys(await self._read(kernel, min_position, view[0], view[1].encode(), message))

    async def get_slice(
        self,
        view: View,
        min_position: int,
        anchor: int | bytes,
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> Slice:
        if isinstance(anchor, int):
            offset, probe = min(max(anchor, 0), ADDRESS_LIMIT), b""
        else:
            offset, probe = ANCHOR_IS_PROBE, anchor
        kernel, counts = self._kernels.get_slice, _clamp_counts(before_count, after_count)
        return _decode_slice(
            await self._read(
                kernel, min_position, view[0], view[1].encode(), offset, probe, *counts, tie_bytes
            )
        )

    async def get_slices_around(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> list[Slice | None]:
        kernel, counts = self._kernels.get_slices_around, _clamp_counts(before_count, after_count)
        return _decode_slices(
            await self._read(
                kernel, min_position, view[0], view[1].encode(), _encode(players), *counts, tie_bytes
            )
        )

    async def get_segments(
        self, period: int, min_position: int, players: Sequence[bytes]
    ) -> list[str | None]:
        return _decode_segments(
            await self._read(self._kernels.get_segments, min_position, period, _encode(players))
        )


def _clamp_counts(before_count: int, after_count: int) -> tuple[int, int]:
    if before_count < 0 or after_count < 0:
        raise ValueError(
            f"expected before_count and after_count of 0 or more, got {before_count} and {after_count}"
        )
    return min(before_count, ADDRESS_LIMIT), min(after_count, ADDRESS_LIMIT)
