"""Bounded caches, and the structures that invalidate them by key."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Generic, TypeVar, cast

from toprank.engine.runtime.tasks import BackgroundTasks

K = TypeVar("K")
V = TypeVar("V")

_MAX_LOGGED_KEYS = 50_000


class GenerationalCache(Generic[K, V]):
    """An approximate LRU cache with two generations: a hit costs one dict lookup and no bookkeeping."""

    def __init__(self, max_weight: int, get_weight: Callable[[V], int]) -> None:
        self._max_generation_weight = max_weight // 2
        self._get_weight = get_weight
        self._young: dict[K, V] = {}
        self._old: dict[K, V] = {}
        self._young_weight = 0

    def get(self, key: K) -> V | None:
        value = self._young.get(key)
        if value is None and (value := self._old.pop(key, None)) is not None:
            self.put(key, value)
        return value

    def get_young(self, keys: Iterable[K]) -> list[V | None]:
        """Looks `keys` up in the young generation only, which needs no Python-level call per key."""
        return list(map(self._young.get, keys))

    def put(self, key: K, value: V) -> None:
        if (old_value := self._young.get(key)) is not None:
            self._young_weight -= self._get_weight(old_value)
        if self._young_weight > self._max_generation_weight:
            self._old, self._young, self._young_weight = self._young, {}, 0
        self._young[key] = value
        self._young_weight += self._get_weight(value)

    def invalidate(self, key: K) -> None:
        self._old.pop(key, None)
        if (value := self._young.pop(key, None)) is not None:
            self._young_weight -= self._get_weight(value)

    def clear(self) -> None:
        self._old, self._young, self._young_weight = {}, {}, 0


class BatchLoader(Generic[K, V]):
    """A read-through cache over the store. The misses of concurrent requests share one query."""

    def __init__(
        self,
        fetch: Callable[[list[K]], Awaitable[Mapping[K, V]]],
        default: V,
        cache: GenerationalCache[K, V],
        tasks: BackgroundTasks,
    ) -> None:
        self._fetch = fetch
        self._default = default
        self._cache = cache
        self._tasks = tasks
        self._pending_keys: set[K] = set()
        self._waiters: list[asyncio.Future[Mapping[K, V]]] = []
        self._in_flight_keys: set[K] | None = None
        """The keys being fetched that have not been invalidated since, and whose values may be cached."""

    async def get(self, keys: Sequence[K]) -> list[V]:
        values = self._cache.get_young(keys)
        if all(values):
            return cast(list[V], values)
        values = [value or self._cache.get(key) for key, value in zip(keys, values, strict=True)]
        missing_keys = [key for key, value in zip(keys, values, strict=True) if value is None]
        fetched: Mapping[K, V] = {}
        if missing_keys:
            # Wait for the next query: the one in flight may predate a write that the caller has seen.
            waiter = asyncio.get_running_loop().create_future()
            self._pending_keys.update(missing_keys)
            self._waiters.append(waiter)
            if self._in_flight_keys is None:
                self._in_flight_keys = set()
                self._tasks.start(self._fetch_pending_keys())
            fetched = await waiter
        return [
            fetched.get(key, self._default) if value is None else value
            for key, value in zip(keys, values, strict=True)
        ]

    async def get_one(self, key: K) -> V:
        return self._cache.get(key) or (await self.get([key]))[0]

    def get_cached(self, key: K) -> V | None:
        return self._cache.get(key)

    def invalidate(self, keys: Iterable[K]) -> None:
        for key in keys:
            self._cache.invalidate(key)
            if self._in_flight_keys:
                self._in_flight_keys.discard(key)

    def clear(self) -> None:
        self._cache.clear()
        if self._in_flight_keys:
            self._in_flight_keys.clear()

    async def _fetch_pending_keys(self) -> None:
        while self._waiters:
            keys, waiters = self._pending_keys, self._waiters
            self._pending_keys, self._waiters, self._in_flight_keys = set(), [], keys
            try:
                fetched = await self._fetch(list(keys))
            except Exception as error:
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_exception(error)
                continue
            for key in keys:
                self._cache.put(key, fetched.get(key, self._default))
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(fetched)
        self._in_flight_keys = None


class SingleFlight(Generic[K, V]):
    """Concurrent calls with equal keys share the outcome of the first, which runs in its caller's task."""

    def __init__(self) -> None:
        self._waiters_by_key: dict[K, list[asyncio.Future[V | Exception | None]]] = {}

    async def run(self, key: K, compute: Callable[[], Awaitable[V]]) -> V:
        """If the first call is cancelled, one of the others runs its own `compute`."""
        while (waiters := self._waiters_by_key.get(key)) is not None:
            waiter: asyncio.Future[V | Exception | None] = asyncio.Future()
            waiters.append(waiter)
            if isinstance(result := await waiter, Exception):
                raise result
            if result is not None:
                return result
        waiters, result = self._waiters_by_key.setdefault(key, []), None
        try:
            result = await compute()
            return result
        except Exception as error:
            result = error if waiters else None
            raise
        finally:
            del self._waiters_by_key[key]
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(result)


class ChangeLog(Generic[K]):
    """The version at which each key last changed, for values that were derived from several keys.

    When it is full it is emptied, and everything derived before then counts as changed.
    """

    def __init__(self) -> None:
        self.version = 0
        self.listeners: list[Callable[[Sequence[K]], None]] = []
        self._versions: dict[K, int] = {}
        self._min_version = 0

    def record_changes(self, keys: Sequence[K]) -> None:
        self.version += 1
        self._versions.update(zip(keys, repeat(self.version)))
        if len(self._versions) > _MAX_LOGGED_KEYS:
            self._versions, self._min_version = {}, self.version
        for listener in self.listeners:
            listener(keys)

    def has_changed(self, keys: Iterable[K], since_version: int) -> bool:
        """O(1) if no key at all has changed, and otherwise one dict lookup for each of `keys`."""
        return since_version != self.version and (
            since_version < self._min_version
            or max(map(self._versions.get, keys, repeat(0)), default=0) > since_version
        )


class ReverseIndex(Generic[K, V]):
    """A multimap from a key to the values that depend on it. A value must not be a `set`."""

    def __init__(self) -> None:
        # Most keys have one value, which is stored without a set to save about 200 bytes.
        self._values: dict[K, V | set[V]] = {}

    def add_value(self, value: V, keys: Iterable[K]) -> None:
        for key in keys:
            values = self._values.setdefault(key, value)
            if isinstance(values, set):
                values.add(value)
            elif values is not value:
                self._values[key] = {values, value}

    def remove_value(self, value: V, keys: Iterable[K]) -> None:
        """`value` must have been added under each of `keys`."""
        for key in keys:
            values = self._values[key]
            if isinstance(values, set):
                values.remove(value)
                if len(values) == 1:
                    self._values[key] = values.pop()
            else:
                del self._values[key]

    def find_values(self, keys: Iterable[K]) -> set[V]:
        result: set[V] = set()
        for values in map(self._values.get, keys):
            if isinstance(values, set):
                result |= values
            elif values is not None:
                result.add(values)
        return result
