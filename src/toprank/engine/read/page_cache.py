"""Caches pages as encoded bytes until any of their data may have changed."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b

from msgspec import Struct
from msgspec.structs import replace

from toprank.engine.catalog import BoardState
from toprank.engine.pagination import PageCursor
from toprank.engine.read.details import DetailsCache
from toprank.engine.read.ranking import RankedKeys
from toprank.engine.read.reader import Reader, ReadView
from toprank.engine.read.selector import Selector
from toprank.engine.read.view import ViewReader
from toprank.engine.runtime.cache import GenerationalCache, SingleFlight
from toprank.engine.runtime.clock import Clock
from toprank.rules.decoding import encode_json
from toprank.rules.times import SECOND

_CACHE_BYTES = 16 * 1024 * 1024

_Fingerprint = tuple[bytes, Sequence[int]]
"""The fingerprint of a ranking page's rows, and their ranks."""


class EncodedPage(Struct, frozen=True, gc=False):
    body: bytes
    etag: bytes
    """A hash of `body`, so that every server returns the same ETag."""
    players: list[str]
    fingerprint: _Fingerprint | None
    total: int


class _CacheEntry(Struct, gc=False):
    page: EncodedPage
    versions: tuple[int, int, int]
    entry_version: int
    """The last version of `entry_changes` at which the details of the page's players were current."""
    created_at: int
    expires_at: int
    query_bytes: int
    """Counted in the entry's size, because the query is the cache key and the client controls its length."""


class PageCache:
    def __init__(self, reader: Reader, details: DetailsCache, clock: Clock) -> None:
        self._reader = reader
        self._details = details
        self._clock = clock
        self._cache: GenerationalCache[tuple[int, Selector], _CacheEntry] = GenerationalCache(
            _CACHE_BYTES, _estimate_entry_bytes
        )
        self._pending_reads: SingleFlight[object, EncodedPage] = SingleFlight()

    async def get(
        self,
        state: BoardState,
        query: Selector,
        read_view: ReadView[object],
        cursor: PageCursor | None = None,
    ) -> EncodedPage:
        """If `read_view` returns `RankedKeys`, the page is theirs, and is rebuilt only if they changed."""
        # Capture the versions before the read, so that a change during the read invalidates the page.
        now, changes = self._clock.now(), self._details.entry_changes
        # This count covers a write that other reads already show, but that is not yet acknowledged.
        change_count = sum([partition.shard.get_change_count() for partition in state.partitions])
        versions, entry_version = (state.version, self._details.version, change_count), changes.version
        entry = self._cache.get(key := (state.board.id, query))
        if entry and (
            not entry.created_at <= now < entry.expires_at
            or changes.has_changed(entry.page.players, entry.entry_version)
        ):
            entry = None
        if entry and entry.versions == versions:
            entry.entry_version = entry_version
            return entry.page
        period_end = state.board.get_next_period_end(now)
        # A read that started under the same conditions is as valid as a cached page.
        page = await self._pending_reads.run(
            (key, versions, entry_version, period_end),
            partial(self._read_page, state, query, read_view, cursor, entry.page if entry else None),
        )
        expires_at = entry.expires_at if entry else min(now + SECOND, period_end)
        query_bytes = entry.query_bytes if entry else len(repr(query))
        self._cache.put(key, _CacheEntry(page, versions, entry_version, now, expires_at, query_bytes))
        return page

    async def _read_page(
        self,
        state: BoardState,
        query: Selector,
        read_view: ReadView[object],
        cursor: PageCursor | None,
        old_page: EncodedPage | None,
    ) -> EncodedPage:
        details_version = self._details.version

        async def read_response(view: ViewReader) -> tuple[ViewReader, object, _Fingerprint | None, int]:
            result = await read_view(view)
            if not isinstance(result, RankedKeys):
                return view, result, None, 0
            fingerprint = view.compute_fingerprint(result, details_version), result.ranks
            is_unchanged = old_page and old_page.fingerprint == fingerprint
            return view, None if is_unchanged else view.build_page(result), fingerprint, result.total

        view, response, fingerprint, total = await self._reader.read(state, query, read_response, cursor)
        if old_page and response is None:
            # The common case on a large board: the commits changed only rows outside the page.
            if total == old_page.total:
                return old_page
            body = old_page.body.replace(b'"total":%d,' % old_page.total, b'"total":%d,' % total, 1)
            return replace(old_page, body=body, etag=_compute_etag(body), total=total)
        body, players = encode_json(response), [entry.player for entry in view.entries]
        return EncodedPage(
            body, _compute_etag(body), players, fingerprint if view.has_all_details else None, total
        )


def _compute_etag(body: bytes) -> bytes:
    return b'"%s"' % blake2b(body, digest_size=12).hexdigest().encode()


def _estimate_entry_bytes(entry: _CacheEntry) -> int:
    return 1000 + entry.query_bytes + len(entry.page.body) + 150 * len(entry.page.players)
