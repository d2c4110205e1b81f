"""The interface that the engine requires of an index. Implementations contain no ranking rules.

A *key* is a *head* of `head_bytes` opaque bytes (a multiple of 8, from 16 to 48, fixed for a partition)
followed by a player id: 1 to 128 bytes, none of them below 0x20. Keys are ordered bytewise, and a view holds
one key per player.

A *probe* is a search key: it is compared with keys but need not be one. It is a complete key, a key followed
by 0x01 (which sorts just after that key), or a prefix of a head whose length is a multiple of 8 bytes (which
sorts before every key with that prefix).

Every call is atomic, except that another process may read between the changes of two players in one step.
Keys whose id starts with 0x7F are then applied first.

Reads take `min_position`, the position up to which the caller has followed the partition's feed. They raise
`StaleIndexError` if the partition is missing, corrupt or behind `min_position`. They raise `StaleReaderError`
if periods were dropped or the partition was published after `min_position`, because the requested view may no
longer exist. Any call may raise `IndexUnavailableError`. A view with no players reads as empty. `tie_bytes`
is a multiple of 8, and a malformed key raises `ValueError`.
"""

from collections.abc import Sequence
from typing import Protocol

from toprank.rules.feed import Change, LogPosition, Step, View

LookupResult = tuple[int, list[bytes], list[int]]
"""The view's size; each player's key, or b"" if absent; and how many keys precede each, 0 if absent."""

SegmentsByPlayer = dict[bytes, str | None]
"""Results of `Shard.get_segments`."""

Slice = tuple[int, int, int, list[bytes]]
"""The view's size; the anchor's offset; how many keys precede the first key returned; the keys."""


class IndexOperationError(Exception):
    """The index cannot perform the operation in its current state."""


class IndexUnavailableError(IndexOperationError):
    """The index cannot be reached."""


class StaleIndexError(IndexOperationError):
    """The partition must catch up with the feed, or be rebuilt."""


class StaleReaderError(IndexOperationError):
    """The caller must follow the feed further before a result is valid for it."""


class StagingIndex(Protocol):
    """A private generation of a partition, invisible to readers until it is published."""

    async def load_changes(self, changes: Sequence[Change]) -> None:
        """Apply `changes` and keep the log position. Raises `StaleIndexError` if this index was lost."""

    async def apply_step(self, step: Step) -> None:
        """Apply `step`. Raises `StaleIndexError` if this index was lost or is not at `step.previous`."""

    async def publish(self) -> None:
        """Atomically replace the partition's content.

        Raises `StaleIndexError` if any part of the staging index was lost.
        """

    async def discard(self) -> None:
        """Free the staging index. Does nothing if it is already published."""


class ShardReader(Protocol):
    """Reads a partition's views. If `tie_bytes` is not 0, "precede" compares only that many leading bytes."""

    async def find_players(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        tie_bytes: int,
        known_segments: SegmentsByPlayer | None = None,
    ) -> LookupResult:
        """Look up the key of each of `players`, and the number of keys that precede it.

        An index that reads the players' segments with their keys adds them to `known_segments`.
        """

    async def count_keys_before(
        self, view: View, min_position: int, probes: Sequence[bytes]
    ) -> tuple[int, list[int]]:
        """Return the view's size, and the number of keys that sort before each probe."""

    async def get_keys_at(
        self, view: View, min_position: int, offsets: Sequence[int]
    ) -> tuple[int, list[bytes]]:
        """Return the view's size, and the key at each offset, or b"" for an offset past the end."""

    async def get_slice(
        self,
        view: View,
        min_position: int,
        anchor: int | bytes,
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> Slice:
        """Return the keys at offsets `[offset - before_count, offset + after_count)`, clamped to the view.

        If `anchor` is an integer, `offset` is `anchor` clamped to the view's size. If it is a probe, `offset`
        is the number of keys that sort before it. If no keys are returned, the third value is 0.
        """

    async def get_slices_around(
        self,
        view: View,
        min_position: int,
        players: Sequence[bytes],
        before_count: int,
        after_count: int,
        tie_bytes: int,
    ) -> list[Slice | None]:
        """Like `get_slice`, with each player's key as an anchor. An absent player's slice is None."""


class Shard(ShardReader, Protocol):
    """One partition of the index."""

    async def get_log_position(self) -> LogPosition | None:
        """Return the partition's log position, or None if the partition is missing or corrupt."""

    async def apply_step(self, step: Step) -> LogPosition | None:
        """Apply the step's changes and then its drops, only if the partition is at `step.previous`.

        Returns the partition's resulting log position, or None if it is missing or corrupt.
        """

    async def create_staging_index(self, log_position: LogPosition) -> StagingIndex | None:
        """Create an empty staging index at `log_position`, or return None while another is being built."""

    async def drop(self) -> None:
        """Delete the partition and its staging index, and free their memory."""

    async def get_view_sizes(self) -> dict[View, int]:
        """Return the size of every non-empty view. Too slow for a hot path."""

    async def get_segments(
        self, period: int, min_position: int, players: Sequence[bytes]
    ) -> list[str | None]:
        """For each player, the segments of the period's views that contain the player, such as "region:DE".

        They are in any order and joined by "\\n". The result is "" if the player is only in the view of all
        players, and None if the player is not in that view.
        """

    def get_change_count(self) -> int:
        """Return a number that grows once part of a step is readable, or 0 if that needs a round trip."""


class Index(Protocol):
    async def open(self, epoch: str) -> None:
        """Connect. `epoch` identifies the store, so that installations can share one index server."""

    async def close(self) -> None:
        """Disconnect, and stop any background work."""

    def get_shard(self, partition: int, head_bytes: int) -> Shard:
        """Return the handle for `partition`, the same on every call. A partition is initially missing."""

    async def remove_shard(self, partition: int, head_bytes: int) -> None:
        """Drop the partition and release its handle, which must not be written to again."""

    def release_shard(self, partition: int) -> None:
        """Release the handle of a partition that this process only reads, without changing the partition."""
