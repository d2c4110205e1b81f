"""A worker's calls to the primary."""

from collections.abc import AsyncGenerator
from contextlib import suppress

from msgspec import Raw, msgpack

from toprank.engine.replica.events import FullState
from toprank.problem import Problem
from toprank.rules import limits
from toprank.server.http import Request, Response
from toprank.server.messages import Submit
from toprank.workers import calls
from toprank.workers.channel import Channel

_MAX_FORWARDED_BYTES = 32 * limits.MAX_BODY_BYTES
_BYTES_PER_REQUEST = 4096
"""What a request in flight counts besides its body."""

_decode_response = msgpack.Decoder(calls.ForwardedResponse).decode
_decode_chunk = msgpack.Decoder(bytes | None).decode
_decode_full_state = msgpack.Decoder(FullState).decode


class PrimaryClient:
    def __init__(self, channel: Channel[calls.WorkerCall]) -> None:
        self._channel = channel
        self._forwarded_bytes = 0

    async def forward_request(self, request: Request) -> Response:
        call = calls.Forward(
            request.method,
            request.path,
            request.query_string,
            request.headers,
            request.get_client_address(),
            request.raw_body,
            request.id,
        )
        size = self._reserve_bytes(len(request.raw_body))
        try:
            response = await self._channel.call(call, _decode_response)
        finally:
            self._forwarded_bytes -= size
        body = response.body
        if isinstance(body, bytes):
            return Response(body, response.status, response.headers, response.cache_control)
        await anext(chunks := self._read_stream(body))
        return Response(chunks, response.status, response.headers, response.cache_control)

    async def submit_over_socket(self, credential: bytes | None, message: Submit) -> Raw:
        size = self._reserve_bytes(len(message.body))
        try:
            return Raw(await self._channel.call(calls.SubmitOverSocket(credential, message), msgpack.decode))
        finally:
            self._forwarded_bytes -= size

    async def get_full_state(self) -> FullState:
        return await self._channel.call(calls.GetFullState(), _decode_full_state)

    async def wait_for_repair(self, board: str) -> bool:
        return bool(await self._channel.call(calls.WaitForRepair(board), msgpack.decode))

    async def request_ranking(self, board: str, period: int) -> None:
        await self._channel.call(calls.RequestRanking(board, period), msgpack.decode)

    def _reserve_bytes(self, body_bytes: int) -> int:
        if self._forwarded_bytes > _MAX_FORWARDED_BYTES:
            raise Problem("overloaded", "too many requests are waiting for the server's primary process")
        self._forwarded_bytes += _BYTES_PER_REQUEST + body_bytes
        return _BYTES_PER_REQUEST + body_bytes

    async def _read_stream(self, stream_id: int) -> AsyncGenerator[bytes, None]:
        """The first chunk is empty. Once it has been taken, closing the generator closes the stream."""
        chunk: bytes | None = b""
        try:
            while chunk is not None:
                yield chunk
                chunk = await self._channel.call(calls.ReadChunk(stream_id), _decode_chunk)
        finally:
            if chunk is not None:  # The primary closes a stream that has ended.
                with suppress(Problem):
                    await self._channel.call(calls.CloseStream(stream_id), msgpack.decode)
