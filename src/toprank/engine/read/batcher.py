"""Combines concurrent reads of different players in one view, as a group commit combines writes.

Most of the cost of a small read is fixed: locating the view, and one call each for keys, segments and names.
A batch holds the requests of one event loop iteration, so it grows with the load, and no timer delays it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from toprank.engine.catalog import BoardState
from toprank.engine.read.reader import Reader
from toprank.engine.read.selector import Selector
from toprank.engine.read.view import ViewReader
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.problem import Problem

Q = TypeVar("Q", bound=Selector)
T = TypeVar("T")

ReadPlayers = Callable[[ViewReader, Q, Sequence[str]], Awaitable[Sequence[T | Problem]]]
"""Returns one result for each player."""

MAX_BATCH_ROWS = 500

_BatchKey = tuple[BoardState, Any, ReadPlayers[Any, Any]]


class _Batch(NamedTuple):
    players: list[str]
    waiters: list[asyncio.Future[Any]]


class ReadBatcher:
    def __init__(self, reader: Reader, tasks: BackgroundTasks) -> None:
        self._reader = reader
        self._tasks = tasks
        self._open_batches: dict[_BatchKey, _Batch] = {}

    def read_player(
        self, state: BoardState, query: Q, read_players: ReadPlayers[Q, T], player: str, row_count: int
    ) -> Awaitable[T]:
        """Calls with equal `state`, `query` and `read_players` share a batch. Each reads `row_count` rows."""
        key = state, query, read_players
        batch = self._open_batches.get(key)
        if batch is None or len(batch.players) * row_count >= MAX_BATCH_ROWS:
            batch = self._open_batches[key] = _Batch([], [])
            self._tasks.start(self._read_batch(key, *batch))
        waiter: asyncio.Future[T] = asyncio.Future()
        batch.players.append(player)
        batch.waiters.append(waiter)
        return waiter

    async def _read_batch(
        self, key: _BatchKey, players: list[str], waiters: list[asyncio.Future[Any]]
    ) -> None:
        # A later request must not join, because it may follow a write that this read does not show.
        self._open_batches.pop(key, None)
        try:
            results = await self._read_players(key, players)
        except Exception as error:
            # A traceback forms a reference cycle with this frame, so only unexpected errors keep theirs.
            results = [error.with_traceback(None) if isinstance(error, Problem) else error] * len(players)
        for waiter, result in zip(waiters, results, strict=True):
            if waiter.cancelled():
                continue
            if isinstance(result, Exception):
                waiter.set_exception(result)
            else:
                waiter.set_result(result)

    async def _read_players(self, key: _BatchKey, players: list[str]) -> Sequence[object]:
        state, query, read_players = key

        async def read_view(view: ViewReader) -> tuple[ViewReader, Sequence[object]]:
            return view, await read_players(view, query, players)

        view, results = await self._reader.read(state, query, read_view)
        if view.has_all_details or len(players) == 1:
            return results
        # Concurrent writes or a store outage may affect only some of the players, so read each separately.
        single_results = await asyncio.gather(*(self._read_players(key, [player]) for player in players))
        return [result for (result,) in single_results]
