"""Query pipelining: several queries share one round trip to the database.

A method call only queues its query. Awaiting any result sends all queued queries in one round trip. Queries
that are still queued at the end of a transaction are sent with the commit.
"""

import asyncio
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeVar

from toprank.store.driver import QUERIES, Call, Query, ResultRows, Runner, pack_array

T = TypeVar("T")


class DeferredResult(Generic[T]):
    __slots__ = ("_call", "_convert", "_pipeline")

    def __init__(self, pipeline: "Pipeline", call: Call, convert: Callable[..., T]) -> None:
        self._pipeline = pipeline
        self._call = call
        self._convert = convert

    def __await__(self) -> Generator[Any, None, T]:
        if self._call.result is None:
            yield from self._pipeline.flush().__await__()
        assert self._call.result is not None
        return self._convert(*self._call.result)


class Pipeline:
    """A queue of calls. It is not safe for concurrent use by several tasks."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._queued_calls: list[Call] = []
        self._flush_task: asyncio.Task[None] | None = None

    def pop_queued_calls(self) -> list[Call]:
        calls, self._queued_calls = self._queued_calls, []
        return calls

    async def flush(self) -> None:
        await self.wait_for_flush()
        await self._runner.run(self.pop_queued_calls())

    async def flush_in_background(self) -> None:
        """Start running the queued calls in a background task, without waiting for their results."""
        await self.wait_for_flush()
        self._flush_task = asyncio.create_task(self._runner.run(self.pop_queued_calls()))
        await asyncio.sleep(0)

    async def wait_for_flush(self) -> None:
        """Wait for the background flush, if there is one, and propagate its exception."""
        task, self._flush_task = self._flush_task, None
        if task:
            await task

    def execute(self, sql: str) -> None:
        self._queued_calls.append(Call(Query(sql)))

    def queue_query(
        self, query: Query, rows: ResultRows = (), /, **parameters: object
    ) -> DeferredResult[list[Any]]:
        """Queue a query that is not in `queries.sql`. Its result is the list of returned columns."""
        self._queued_calls.append(call := Call(query, rows, parameters))
        return DeferredResult(self, call, lambda *columns: list(columns))

    def _write(self, name: str, rows: ResultRows = (), /, **parameters: object) -> None:
        self._queued_calls += [
            Call(query, rows, parameters) for query in QUERIES[name] if rows or not query.input_columns
        ]

    def _read(
        self, name: str, convert: Callable[..., T], rows: ResultRows = (), /, **parameters: object
    ) -> DeferredResult[T]:
        (query,) = QUERIES[name]
        call = Call(query, rows, parameters)
        if rows or not query.input_columns:
            self._queued_calls.append(call)
        else:
            call.result = [pack_array(0, b"") if column == "body" else [] for column in query.returns]
        return DeferredResult(self, call, convert)
