"""HTTP/1.1 on httptools, with limits on a request's size and duration.

The parser's callbacks queue requests, and one task per connection responds to them in order. Handlers need a
task for `asyncio.timeout`, and waking one costs less than creating one per request.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from time import time

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from toprank.engine.runtime.tasks import log_failure
from toprank.problem import Problem
from toprank.rules import limits
from toprank.server.connection import Connection, ConnectionGroup
from toprank.server.dispatcher import Dispatcher
from toprank.server.http import (
    BODILESS_STATUSES,
    INCOMPLETE_BODY_DETAIL,
    Headers,
    Request,
    Response,
    stream_body,
)
from toprank.server.proxies import TrustedProxies
from toprank.server.socket_protocol import SocketProtocol, build_handshake_response
from toprank.server.sockets import LIVE_PATH, Sockets

_PARSE_SLICE_BYTES = 8 * 1024
"""One socket read may be 256 KB of tiny requests, which use 50 times that memory when parsed."""
_MAX_FRAMING_BYTES = 64 * 1024
_MIN_BODY_BYTES_PER_TIMEOUT = 64 * 1024
_MAX_UNREAD_BODY_BYTES = 64 * 1024
_LIST_HEADERS = (b"x-forwarded-for", b"transfer-encoding")
"""Repeated values of these headers are joined. For any other header, the last value is used."""
_CLOSE_HEADER = b"connection: close\r\n"
_TEXT_HEADERS: Headers = ((b"content-type", b"text/plain; charset=utf-8"),)
_SLASH, _NUMBER_SIGN = b"/#"


class _Body:
    """The received part of a request body that the handler has not read yet."""

    __slots__ = ("error", "expects_continue", "is_complete", "is_discarded", "size", "unread_data")

    def __init__(self, expects_continue: bool) -> None:
        self.expects_continue = expects_continue
        self.unread_data = bytearray()
        self.size = 0
        self.is_complete = False
        self.is_discarded = False
        self.error: str | None = None


_QueuedRequest = tuple[Request, _Body | None, str | None]
"""The last item is None to keep the connection open after the response, and otherwise the HTTP version."""


class HttpProtocol(Connection):
    """The idle timeout is also the read timeout.

    Only progress restarts it: a request's first byte, the end of its head, each `_MIN_BODY_BYTES_PER_TIMEOUT`
    of its body, its end, and the end of a response. Progress only records the time, which `on_timer` checks.
    """

    __slots__ = (
        "_active_body",
        "_client_address",
        "_dispatcher",
        "_final_response",
        "_framing_bytes",
        "_headers",
        "_idle_timeout_seconds",
        "_incomplete_body",
        "_is_input_ended",
        "_is_responding",
        "_loop",
        "_parser",
        "_progressed_at",
        "_queue",
        "_sockets",
        "_target",
        "_task",
        "_trusted_proxies",
        "_unparsed_data",
        "_waiter",
    )

    def __init__(
        self,
        group: ConnectionGroup,
        dispatcher: Dispatcher,
        sockets: Sockets,
        client_address: str,
        trusted_proxies: TrustedProxies | None,
        idle_timeout_seconds: float,
    ) -> None:
        super().__init__(group, idle_timeout_seconds)
        self._loop = group.loop
        self._dispatcher = dispatcher
        self._sockets = sockets
        self._client_address = client_address
        self._trusted_proxies = trusted_proxies
        self._idle_timeout_seconds = idle_timeout_seconds
        self._progressed_at = self._loop.time()
        self._parser: HttpRequestParser | None = None
        """None while there is no connection, and after invalid input."""
        self._target = b""
        self._headers: dict[bytes, bytes] = {}
        self._framing_bytes = 0
        """The size so far of the head, chunk header or trailers being read. Counted in whole slices."""
        self._incomplete_body: _Body | None = None
        self._active_body: _Body | None = None
        """The body of the request that is being handled."""
        self._unparsed_data = b""
        """The rest of a socket read. Reading is paused while this is not empty."""
        self._queue: deque[_QueuedRequest] = deque()
        self._final_response: Response | None = None
        """The refusal of invalid input, which follows the responses to the requests before it."""
        self._is_input_ended = False
        self._is_responding = False
        self._task: asyncio.Task[None] | None = None
        self._waiter: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._parser = HttpRequestParser(self)
        self._group.set_timer(self, self._idle_timeout_seconds)
        if self._group.is_stopping:
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._queue.clear()
        self._end_input()

    def eof_received(self) -> bool:
        """Keeps a half-closed connection open until its requests have their responses."""
        self._is_input_ended = True
        if not self._unparsed_data:
            self._end_input()
        return True

    def data_received(self, data: bytes) -> None:
        if self._unparsed_data or self._queue or self._incomplete_body or len(data) > _PARSE_SLICE_BYTES:
            self._unparsed_data += data
            self._parse_buffered_data()
        else:
            self._parse_slice(data)

    def shutdown(self) -> None:
        super().shutdown()
        if self._parser and not self._is_responding and not self._queue:
            self._transport.close()

    def on_timer(self) -> None:
        remaining_seconds = self._progressed_at + self._idle_timeout_seconds - self._loop.time()
        if self._queue or self._unparsed_data or (self._is_responding and not self._incomplete_body):
            self._group.set_timer(self, self._idle_timeout_seconds)  # The client is waiting for the server.
        elif remaining_seconds > 0:
            self._group.set_timer(self, remaining_seconds)
        else:
            self._transport.close()

    # Parser callbacks

    def on_url(self, data: bytes) -> None:
        self._target += data

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name = self._headers, name.lower()
        if name in headers:
            if name in _LIST_HEADERS:
                value = b"%b, %b" % (headers[name], value)
            elif name == b"host":
                raise HttpParserError("duplicate Host header")
        headers[name] = value

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        assert parser
        self._framing_bytes = 0
        if b"host" not in headers and parser.get_http_version() == "1.1":
            raise HttpParserError("missing Host header")
        if parser.should_upgrade():
            return
        path, query_string = _split_target(self._target)
        self._target, self._headers = b"", {}
        request = Request(parser.get_method().decode(), path, query_string, headers, self._client_address)
        request.trusted_proxies = self._trusted_proxies
        body = None
        if b"content-length" in headers or b"transfer-encoding" in headers:
            body = self._incomplete_body = _Body(headers.get(b"expect", b"").lower() == b"100-continue")
            request.receive_body = self._receive_body
            self._progressed_at = self._loop.time()
        # Only HTTP/1.1 is kept alive without a `Connection` header, so the version is rarely needed.
        is_persistent = parser.should_keep_alive() and (
            b"connection" not in headers or parser.get_http_version() == "1.1"
        )
        self._queue.append((request, body, None if is_persistent else parser.get_http_version()))
        self._wake_task()

    def on_body(self, data: bytes) -> None:
        body = self._incomplete_body
        assert body
        self._framing_bytes = 0
        has_progressed = body.size % _MIN_BODY_BYTES_PER_TIMEOUT + len(data) >= _MIN_BODY_BYTES_PER_TIMEOUT
        # The body of a refused request is read and discarded, which must not continue indefinitely.
        if has_progressed and body.size < limits.MAX_BODY_BYTES:
            self._progressed_at = self._loop.time()
        body.size += len(data)
        if not body.is_discarded:
            body.unread_data += data
            self._wake_task()

    def on_message_complete(self) -> None:
        if body := self._incomplete_body:
            body.is_complete = True
            # This drops the trailers, which would otherwise be headers of the next request.
            self._incomplete_body, self._headers, self._framing_bytes = None, {}, 0
            self._progressed_at = self._loop.time()
            self._wake_task()

    # Parsing

    def _parse_buffered_data(self) -> None:
        data, self._unparsed_data, offset = self._unparsed_data, b"", 0
        while offset < len(data) and self._parser:
            body = self._incomplete_body
            if self._queue or (body and len(body.unread_data) >= _MAX_UNREAD_BODY_BYTES):
                self._unparsed_data = data[offset:]
                break
            self._parse_slice(data[offset : (offset := offset + _PARSE_SLICE_BYTES)])
        if (protocol := self._transport.get_protocol()) is not self:
            if isinstance(protocol, SocketProtocol) and offset < len(data):
                protocol.data_received(data[offset:])
        elif self._is_input_ended and not self._unparsed_data:
            self._end_input()
        else:
            self._set_reading_paused(bool(self._unparsed_data))

    def _parse_slice(self, data: bytes) -> None:
        if not self._parser:
            return
        if not self._framing_bytes and not self._incomplete_body:
            self._progressed_at = self._loop.time()
        # httptools would buffer a path, a header or a trailer of any length.
        self._framing_bytes += len(data)
        while data and self._parser:
            try:
                self._parser.feed_data(data)
                break
            except HttpParserError:
                self._refuse("this is not a valid HTTP request")
            except HttpParserUpgrade as upgrade:
                data = self._handle_upgrade(self._parser, data[upgrade.args[0] :])
        if self._framing_bytes > _MAX_FRAMING_BYTES and self._parser:
            description = "chunk extensions and trailers" if self._incomplete_body else "path and headers"
            self._refuse(f"a request's {description} may be at most {_MAX_FRAMING_BYTES} bytes in total")

    def _handle_upgrade(self, parser: HttpRequestParser, remaining_data: bytes) -> bytes:
        """Returns the data to parse next."""
        method, version = parser.get_method(), parser.get_http_version()
        target, headers, self._target, self._headers = self._target, self._headers, b"", {}
        if method == b"CONNECT":
            self._refuse("this server is not a proxy")
        elif headers.pop(b"upgrade", b"").strip().lower() != b"websocket":
            # httptools skips the body of a request to upgrade to another protocol, as Java's client and
            # `curl --http2` do. So the request is parsed again without its `Upgrade` header.
            self._parser = HttpRequestParser(self)
            request_line = b"%b %b HTTP/%b\r\n" % (method, target, version.encode())
            return b"%b%b\r\n%b" % (request_line, _encode_headers(tuple(headers.items())), remaining_data)
        elif self._queue or self._is_responding:
            # The transport's flow control callbacks can reach only one of the two protocols.
            self._refuse("a WebSocket upgrade may not be pipelined behind an unfinished response")
        else:
            self._open_websocket(method, target, version, headers, remaining_data)
        return b""

    def _open_websocket(
        self, method: bytes, target: bytes, version: str, headers: dict[bytes, bytes], data: bytes
    ) -> None:
        try:
            handshake_response = build_handshake_response(method, version, headers)
            path, _ = _split_target(target)
        except (ValueError, HttpParserError) as error:
            return self._refuse(f"invalid WebSocket handshake: {error}")
        if path != LIVE_PATH:
            return self._refuse(f"only {LIVE_PATH.decode()} accepts WebSocket connections", 403)
        self._set_reading_paused(False)
        self._parser = None
        if self._task:
            self._task.cancel()
        protocol = SocketProtocol(self._group, self._sockets)
        self._group.replace(self, protocol)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        return protocol.accept(handshake_response, data)

    def _refuse(self, detail: str, status: int = 400) -> None:
        """Stops parsing. An invalid body fails its own request, so that no request gets two responses."""
        if not self._incomplete_body:
            self._final_response = Response(detail.encode(), status, _TEXT_HEADERS)
        self._end_input(detail)

    def _end_input(self, body_error: str = INCOMPLETE_BODY_DETAIL) -> None:
        if self._incomplete_body:
            self._incomplete_body.error = body_error
        # Dropping the parser also breaks its reference cycle with this object.
        self._parser, self._incomplete_body, self._unparsed_data = None, None, b""
        self._wake_task()

    # Responding

    def _wake_task(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            if not waiter.cancelled():
                waiter.set_result(None)
        elif not self._task:
            self._task = self._group.tasks.start(self._serve_requests())

    async def _serve_requests(self) -> None:
        queue, transport, loop, group = self._queue, self._transport, self._loop, self._group
        try:
            while queue or self._parser:
                if not queue:
                    self._waiter = waiter = loop.create_future()
                    await waiter
                    continue
                request, body, closing_version = queue.popleft()
                self._is_responding, self._active_body = True, body
                if self._unparsed_data:
                    self._parse_buffered_data()
                response = await self._dispatcher.handle(request)
                if closing_version is None and (group.is_stopping or (body and body.error)):
                    closing_version = "1.1"
                if isinstance(response.body, bytes):
                    if not transport.is_closing():
                        transport.write(_encode_response(request, response, response.body, closing_version))
                elif not await self._stream_response(request, response, response.body, closing_version):
                    return
                del request, response  # An idle connection must not retain their bodies.
                if body:
                    self._discard_body(body)
                if closing_version:
                    if body and not body.expects_continue and not group.is_stopping:
                        await self._wait_for_body_end(body)
                    return
                if self._writable_event:
                    await self._drain()
                elif queue:
                    await asyncio.sleep(0)  # Pipelined requests must not starve other connections.
                if group.is_stopping or transport.is_closing():
                    return
                self._is_responding, self._progressed_at = False, loop.time()
            if refusal := self._final_response:
                assert isinstance(refusal.body, bytes)
                length_header = b"content-length: %d\r\n" % len(refusal.body)
                self._write(_encode_head(refusal, _CLOSE_HEADER + length_header) + refusal.body)
        finally:
            if transport.get_protocol() is self:
                transport.close()

    async def _receive_body(self) -> tuple[bytes, bool]:
        body = self._active_body
        assert body
        while not (body.unread_data or body.is_complete or body.error):
            if body.expects_continue:
                body.expects_continue = False
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._waiter = waiter = self._loop.create_future()
            await waiter
        if body.error:
            raise Problem("malformed", body.error)
        data, has_more = bytes(body.unread_data), not body.is_complete
        body.unread_data.clear()
        body.expects_continue = False
        if self._unparsed_data:
            self._parse_buffered_data()
        return data, has_more

    def _discard_body(self, body: _Body) -> None:
        body.is_discarded = True
        body.unread_data.clear()
        if self._unparsed_data:
            self._parse_buffered_data()

    async def _wait_for_body_end(self, body: _Body) -> None:
        """Closing with unread input sends a TCP reset, which makes the client lose the response."""
        self._is_responding = False
        while not (body.is_complete or body.error):
            self._waiter = waiter = self._loop.create_future()
            await waiter

    async def _stream_response(
        self,
        request: Request,
        response: Response,
        chunks: AsyncGenerator[bytes, None],
        closing_version: str | None,
    ) -> bool:
        """Returns whether the response is complete."""
        is_chunked = closing_version in (None, "1.1")

        async def write_chunk(chunk: bytes) -> bool:
            if chunk:
                self._write(b"%x\r\n%b\r\n" % (len(chunk), chunk) if is_chunked else chunk)
            await self._drain()
            return not self._transport.is_closing()

        extra_headers = b"x-request-id: %b\r\n%b%b" % (
            request.id,
            b"transfer-encoding: chunked\r\n" if is_chunked else b"",
            _CLOSE_HEADER if closing_version else b"",
        )
        self._write(_encode_head(response, extra_headers))
        if request.method == "HEAD":
            await chunks.aclose()
            return True
        is_complete = False
        try:
            is_complete = await stream_body(chunks, write_chunk)
        except Exception as error:
            log_failure("a streaming response", error, request_id=request.id.decode())
        if is_complete and is_chunked:
            self._write(b"0\r\n\r\n")
        elif not is_complete and not is_chunked:
            self.reset()  # HTTP/1.0 has no chunks, so a normal close would look like the end of the body.
        return is_complete


def _split_target(target: bytes) -> tuple[bytes, bytes]:
    """Returns the raw path and the query string."""
    if target[0] == _SLASH and _NUMBER_SIGN not in target:
        path, _, query_string = target.partition(b"?")
        return path, query_string
    url = parse_url(target)
    return url.path or b"/", url.query or b""


def _encode_response(request: Request, response: Response, body: bytes, closing_version: str | None) -> bytes:
    """Includes the body, because copying it costs less than a second packet or a vectored write."""
    return b"".join(
        (
            _encode_common_head(response.status, response.headers, response.cache_control, time() // 1),
            _CLOSE_HEADER if closing_version else b"",
            b"x-request-id: ",
            request.id,
            b"\r\n\r\n"
            if response.status in BODILESS_STATUSES
            else b"\r\ncontent-length: %d\r\n\r\n" % len(body),
            b"" if request.method == "HEAD" else body,
        )
    )


def _encode_head(response: Response, extra_headers: bytes) -> bytes:
    common_head = _encode_common_head(response.status, response.headers, response.cache_control, time() // 1)
    return b"%b%b\r\n" % (common_head, extra_headers)


@lru_cache(maxsize=1024)
def _encode_common_head(status: int, headers: Headers, cache_control: bytes, unix_seconds: float) -> bytes:
    """Returns the status line and the headers that do not depend on the request."""
    headers = (*headers, (b"cache-control", cache_control))
    lines = _encode_headers(headers)
    if not lines.count(b"\r") == lines.count(b"\n") == len(headers):
        raise ValueError("a response header contains a line break")
    return _encode_status_and_date(status, unix_seconds) + lines


@lru_cache(maxsize=32)
def _encode_status_and_date(status: int, unix_seconds: float) -> bytes:
    date = formatdate(unix_seconds, usegmt=True)
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ndate: {date}\r\n".encode()


def _encode_headers(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])
