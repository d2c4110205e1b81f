"""Handles one worker's calls in the primary."""

import asyncio
from collections.abc import AsyncGenerator
from itertools import count

from toprank.engine.replica.event_publisher import EventPublisher
from toprank.engine.runtime.tasks import log_failure
from toprank.problem import Problem
from toprank.rules.decoding import encode_json
from toprank.server.app import App
from toprank.server.http import Request
from toprank.server.socket import submit_over_socket
from toprank.workers import calls


class PrimaryService:
    def __init__(self, app: App, publisher: EventPublisher) -> None:
        self._engine = app.engine
        self._executor = app.executor
        self._publisher = publisher
        self._stream_ids = count()
        self._streams: dict[int, AsyncGenerator[bytes, None]] = {}
        self._chunk_readers: dict[int, asyncio.Task[object]] = {}
        self._is_closed = False

    async def handle_call(self, call: calls.PrimaryCall) -> object:
        engine = self._engine
        match call:
            case calls.Forward():
                return await self._handle_request(call)
            case calls.SubmitOverSocket():
                return encode_json(await submit_over_socket(engine, call.credential, call.message))
            case calls.ReadChunk():
                return await self._read_chunk(call.stream_id)
            case calls.CloseStream():
                await self._close_stream(call.stream_id)
            case calls.GetFullState():
                return self._publisher.build_full_state()
            case calls.WaitForRepair():
                return await engine.wait_for_repair(engine.catalog.get_state(call.board))
            case calls.RequestRanking():
                await engine.request_ranking(call.board, call.period)
        return None

    async def close(self) -> None:
        """Ends the worker's exports and backups. Its other requests finish, as after a disconnect."""
        self._is_closed = True
        for stream_id in list(self._streams):
            await self._close_stream(stream_id)

    async def _handle_request(self, call: calls.Forward) -> calls.ForwardedResponse:
        request = Request(
            call.method, call.path, call.query_string, call.headers, call.client_address, call.body
        )
        try:
            response = await self._executor.execute_request(request)
        except Problem:
            raise
        except Exception as error:
            log_failure("a request", error, request_id=call.request_id.decode())
            raise Problem("internal", "the request failed; see the server log for the cause") from None
        body: bytes | int
        if isinstance(response.body, bytes):
            body = response.body
        else:
            body = next(self._stream_ids)
            self._streams[body] = response.body
            if self._is_closed:
                await self._close_stream(body)
        return calls.ForwardedResponse(body, response.status, response.headers, response.cache_control)

    async def _read_chunk(self, stream_id: int) -> bytes | None:
        task = asyncio.current_task()
        assert task
        self._chunk_readers[stream_id] = task
        try:
            chunk = await anext(self._streams[stream_id], None)
        finally:
            del self._chunk_readers[stream_id]
        if chunk is None:
            self._streams.pop(stream_id, None)
        return chunk

    async def _close_stream(self, stream_id: int) -> None:
        if task := self._chunk_readers.get(stream_id):  # A running generator cannot be closed.
            task.cancel()
            await asyncio.wait([task])
        if chunks := self._streams.pop(stream_id, None):
            await chunks.aclose()
