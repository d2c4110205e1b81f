"""Adds details to entries: segments from the index, names from shared memory, and metadata from the store."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType, msgpack

from toprank.engine.catalog import BoardState
from toprank.engine.read.ranking import Ranking
from toprank.engine.responses import Entry
from toprank.engine.runtime.cache import BatchLoader, ChangeLog, GenerationalCache
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.index.memory.table import TableReader
from toprank.rules.feed import Change, Commit
from toprank.rules.fold import Standing
from toprank.store import Store
from toprank.store.rows import Profile, StandingKey

NO_PROFILE = Profile()

_PROFILE_CACHE_BYTES = 4 * 1024 * 1024
_CACHE_BYTES = 16 * 1024 * 1024

_decode_names: Callable[[memoryview], list[Any]] = msgpack.Decoder().decode
"""Each value is a name and an avatar, None if the player has neither, or False if they are unknown."""


class _StandingDetails(Struct, frozen=True, gc=False):
    """The fields of a standing in the form that entries use. Entries share them and must not modify them."""

    row: tuple[int, ...] = ()
    """The values that the standing's sort key unpacks to."""
    segments: dict[str, str] | None = None
    metadata: Raw | UnsetType = UNSET


class DetailsCache:
    names: TableReader
    """Each player's name and avatar. The engine sets it when it opens."""

    def __init__(self, store: Store, tasks: BackgroundTasks) -> None:
        self._store = store
        self.profiles: BatchLoader[str, Profile] = BatchLoader(
            self._fetch_profiles,
            NO_PROFILE,
            GenerationalCache(_PROFILE_CACHE_BYTES, _estimate_profile_bytes),
            tasks,
        )
        self.friends: BatchLoader[str, list[str]] = BatchLoader(
            self._fetch_friends,
            [],
            GenerationalCache(_CACHE_BYTES, lambda friends: 200 + 80 * len(friends)),
            tasks,
        )
        self._standings: BatchLoader[StandingKey, _StandingDetails] = BatchLoader(
            self._fetch_standings,
            _StandingDetails(),
            GenerationalCache(_CACHE_BYTES, _estimate_standing_bytes),
            tasks,
        )
        self.has_profiles = False
        self.version = 0
        """Incremented when commits were missed, which invalidates every page."""
        self.entry_changes: ChangeLog[str] = ChangeLog()
        """The players whose entries have changed in ways that their sort keys may not show."""
        self.friend_changes: ChangeLog[str] = ChangeLog()
        """Keyed by the player who owns the friend list."""

    def has_details(self, state: BoardState) -> bool:
        return self.has_profiles or state.has_metadata or bool(state.board.definition.segments)

    async def populate_entries(
        self, state: BoardState, ranking: Ranking, entries: Sequence[Entry], keys: Sequence[bytes]
    ) -> bool:
        """Returns False if a player changed since `keys` were read, so that some details do not match."""
        has_segments, is_complete, unknown_entries = state.board.definition.segments, True, []
        if self.has_profiles or has_segments:
            players = [*map(state.board.key_format.get_player, keys)]
        if has_segments and ranking.is_indexed:
            encoded_segments, view_segment = await ranking.get_segments(players), ranking.view[1]
            for entry, text in zip(entries, encoded_segments):  # noqa: B905
                entry.segments = _parse_segments(text)
            is_complete = None not in encoded_segments and (
                not view_segment or _contain_segment(encoded_segments, view_segment)
            )
        if self.has_profiles:
            for entry, name in zip(entries, _decode_names(await self.names.get_values(players))):  # noqa: B905
                if name:
                    entry.name, entry.avatar = name
                elif name is False:
                    unknown_entries.append(entry)
        # The store comes last, so that an outage omits as little as possible.
        if unknown_entries:
            profiles = await self.profiles.get([entry.player for entry in unknown_entries])
            for entry, profile in zip(unknown_entries, profiles, strict=True):
                entry.name, entry.avatar = profile.name, profile.avatar
        if state.has_metadata or (has_segments and not ranking.is_indexed):
            is_complete &= await self._add_standing_details(state, ranking, entries, keys)
        return is_complete

    async def on_commit(self, state: BoardState | None, commit: Commit) -> None:
        if commit.profiles:
            self.has_profiles = True
            self.profiles.invalidate(commit.profiles)
        if commit.profiles or commit.changed_details:
            self.entry_changes.record_changes(commit.profiles + commit.changed_details)
        if commit.friends:
            self.friends.invalidate(commit.friends)
            self.friend_changes.record_changes(commit.friends)
        if not state:
            return
        for change in select_detail_changes(state, commit):
            players = [*map(state.board.key_format.get_player, change.keys), *change.removed_players]
            self._standings.invalidate(
                (commit.partition, player.decode(), change.period) for player in players
            )

    async def reset(self) -> None:
        self.clear(await self._store.read().has_profiles())

    def clear(self, has_profiles: bool) -> None:
        self.has_profiles |= has_profiles
        self.version += 1
        for loader in (self.profiles, self.friends, self._standings):
            loader.clear()

    async def _add_standing_details(
        self, state: BoardState, ranking: Ranking, entries: Sequence[Entry], keys: Sequence[bytes]
    ) -> bool:
        """Returns False if it omitted metadata that is of a newer best score."""
        board, period = state.board, ranking.view[0]
        standing_keys = [(board.get_partition_id(entry.player), entry.player, period) for entry in entries]
        rows = board.key_format.unpack_all(keys)
        # A shared index can be ahead of this process's cache.
        self._standings.invalidate(
            key
            for key, row in zip(standing_keys, rows, strict=True)
            if (cached := self._standings.get_cached(key)) and cached.row != row
        )
        is_complete, is_best = True, board.definition.operator == "best"
        for entry, row, standing in zip(entries, rows, await self._standings.get(standing_keys), strict=True):
            if not ranking.is_indexed:
                entry.segments = standing.segments
            if is_best and standing.row != row:  # The store is ahead of the index.
                is_complete = not state.has_metadata
            else:
                entry.metadata = standing.metadata
        return is_complete

    async def _fetch_profiles(self, players: list[str]) -> dict[str, Profile]:
        return await self._store.read().get_profiles(players)

    async def _fetch_friends(self, players: list[str]) -> dict[str, list[str]]:
        return await self._store.read().get_friends(players)

    async def _fetch_standings(self, keys: list[StandingKey]) -> dict[StandingKey, _StandingDetails]:
        return {
            key: _build_standing_details(standing)
            for key, standing in (await self._store.read().get_standings(keys)).items()
        }


def select_detail_changes(state: BoardState, commit: Commit) -> list[Change]:
    """Returns the changes to standings that may be cached: those with metadata, or in a closed period."""
    if not state.has_metadata and not commit.periods:
        return []
    return [
        change
        for change in (*commit.step.changes, *commit.closed_changes)
        if not change.segment and (state.has_metadata or change.period in commit.periods)
    ]


def _contain_segment(encoded_segments: list[str | None], segment: str) -> bool:
    return all(text and segment in text.split("\n") for text in set(encoded_segments))


@lru_cache(maxsize=4096)
def _parse_segments(text: str | None) -> dict[str, str] | None:
    """Sorted, so that every index gives the same bytes and so the same ETag."""
    return dict(segment.split(":", 1) for segment in sorted(text.split("\n"))) if text else None


def _build_standing_details(standing: Standing) -> _StandingDetails:
    metadata = Raw(standing.metadata) if standing.metadata else UNSET
    return _StandingDetails((*standing.columns, standing.at), standing.get_segment_values(), metadata)


def _estimate_profile_bytes(profile: Profile) -> int:
    return 250 + sum(len(text) for text in profile if text)


def _estimate_standing_bytes(standing: _StandingDetails) -> int:
    return 450 + len(standing.metadata or b"") + 350 * len(standing.segments or ())
