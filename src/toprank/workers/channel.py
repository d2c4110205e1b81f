"""Remote procedure calls in both directions, over a socket between the primary and one worker."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from itertools import count
from typing import Any, Generic, TypeVar

from msgspec import Raw, Struct, msgpack

from toprank.engine.runtime.tasks import BackgroundTasks, log_failure
from toprank.problem import Problem

C = TypeVar("C")
T = TypeVar("T")

_LENGTH_BYTES = 4
_MIN_BUFFER_BYTES = 128 * 1024
"""With macOS's default of 8 KB, a large batch would take hundreds of event loop iterations to send."""
_CALL, _RESULT, _PROBLEM = range(3)

_encode = msgpack.Encoder().encode


class _Frame(Struct, array_like=True, gc=False):
    kind: int
    call_id: int
    content: Raw


_decode_frame = msgpack.Decoder(_Frame).decode
_decode_problem = msgpack.Decoder(tuple[str, str, int]).decode


class Channel(asyncio.Protocol, Generic[C]):
    """Each incoming call runs in its own task. The frames of one event loop iteration share one write."""

    def __init__(
        self, call_type: Any, handle_call: Callable[[C], Awaitable[object]], tasks: BackgroundTasks
    ) -> None:
        self._decode_call: Callable[[Raw], C] = msgpack.Decoder(call_type).decode
        self._handle_call = handle_call
        self._loop = asyncio.get_running_loop()
        self._call_ids = count()
        self._pending_calls: dict[int, asyncio.Future[_Frame | None]] = {}
        self._received = bytearray()
        self._unsent_parts: list[bytes] = []
        self._transport: asyncio.Transport | None = None
        self.tasks = tasks
        self.closed = asyncio.Event()

    async def connect(self, channel_socket: socket.socket) -> None:
        with channel_socket:
            if channel_socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) < _MIN_BUFFER_BYTES:
                for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
                    with suppress(OSError):  # macOS refuses this if the other process has exited.
                        channel_socket.setsockopt(socket.SOL_SOCKET, option, _MIN_BUFFER_BYTES)
            await self._loop.create_unix_connection(lambda: self, sock=channel_socket.dup())

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    async def call(self, message: object, decode_result: Callable[[Raw], T]) -> T:
        """Raises the `Problem` that the other side raised, or `overloaded` if the channel has closed."""
        frame = None
        if not self.closed.is_set():
            future = self._pending_calls[call_id := next(self._call_ids)] = self._loop.create_future()
            self._send_frame(_CALL, call_id, message)
            try:
                frame = await future
            finally:
                del self._pending_calls[call_id]
        if frame is None:
            raise Problem("overloaded", "another process of the server has stopped")
        if frame.kind == _PROBLEM:
            raise Problem(*_decode_problem(frame.content))
        return decode_result(frame.content)

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        for future in self._pending_calls.values():
            if not future.done():
                future.set_result(None)

    def data_received(self, data: bytes) -> None:
        received, start = self._received, 0
        received += data
        while (content_start := start + _LENGTH_BYTES) <= len(received):
            stop = content_start + int.from_bytes(received[start:content_start])
            if stop > len(received):
                break
            frame, start = _decode_frame(received[content_start:stop]), stop
            if frame.kind == _CALL:
                self.tasks.start(self._dispatch_call(frame))
            elif (future := self._pending_calls.get(frame.call_id)) and not future.done():
                future.set_result(frame)
        del received[:start]

    async def _dispatch_call(self, frame: _Frame) -> None:
        try:
            self._send_frame(
                _RESULT, frame.call_id, await self._handle_call(self._decode_call(frame.content))
            )
        except Problem as problem:
            self._send_frame(
                _PROBLEM, frame.call_id, (problem.code, problem.detail, problem.retry_after_seconds)
            )
        except Exception as error:
            log_failure("a call from another process of the server", error)
            detail = "the request failed; see the server log for the cause"
            self._send_frame(_PROBLEM, frame.call_id, ("internal", detail, 1))

    def _send_frame(self, kind: int, call_id: int, content: object) -> None:
        frame = _encode((kind, call_id, content))
        if not self._unsent_parts:
            self._loop.call_soon(self._flush)
        self._unsent_parts += (len(frame).to_bytes(_LENGTH_BYTES), frame)

    def _flush(self) -> None:
        parts, self._unsent_parts = self._unsent_parts, []
        if self._transport and not self._transport.is_closing():
            with suppress(RuntimeError):  # uvloop closes the transport of a cancelled `connect` silently.
                self._transport.write(b"".join(parts))
