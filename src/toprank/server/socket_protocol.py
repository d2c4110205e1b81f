"""The WebSocket protocol (RFC 6455), on the frame parser of `websockets`.

An idle connection has no task and no parser: a task runs only while received frames are pending, and an
incomplete frame is parsed again from its start. Compression is not offered, because its state would be most
of each socket's memory.
"""

import asyncio
import random
import re
import struct
from base64 import b64encode
from collections.abc import Generator
from hashlib import sha1

from websockets.exceptions import PayloadTooBig, ProtocolError
from websockets.frames import Close, CloseCode, Frame, Opcode

from toprank.engine.runtime.tasks import log_failure
from toprank.rules import limits
from toprank.server.connection import Connection, ConnectionGroup
from toprank.server.http import parse_content_length
from toprank.server.socket import Socket
from toprank.server.sockets import OVERLOADED_CLOSE, Sockets

_PING_INTERVAL_SECONDS = 20
"""Also the timeout for a pong, and the write timeout."""
_CLOSE_TIMEOUT_SECONDS = 10
_MAX_FRAGMENTS = 1024
_MAX_CONTROL_PAYLOAD_BYTES = 125
_FRAMES_PER_YIELD = 100
_PING_FRAME = Frame(Opcode.PING, b"").serialize(mask=False)
_KEY_PATTERN = re.compile(rb"[A-Za-z0-9+/]{22}==")
_ACCEPT_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"


def build_handshake_response(method: bytes, http_version: str, headers: dict[bytes, bytes]) -> bytes:
    """Raises ValueError if the upgrade request is invalid."""
    if method != b"GET" or http_version != "1.1":
        raise ValueError("the request must be an HTTP/1.1 GET")
    if parse_content_length(headers) or b"transfer-encoding" in headers:
        raise ValueError("the request may not have a body")
    if headers.get(b"sec-websocket-version", b"").strip() != b"13":
        raise ValueError("`Sec-WebSocket-Version` must be 13")
    if not _KEY_PATTERN.fullmatch(key := headers.get(b"sec-websocket-key", b"").strip()):
        raise ValueError("`Sec-WebSocket-Key` must be 16 bytes in base64")
    return (
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %b\r\n\r\n"
    ) % b64encode(sha1(key + _ACCEPT_GUID, usedforsecurity=False).digest())


class SocketProtocol(Connection):
    """Implements `SocketTransport`."""

    __slots__ = (
        "_buffer",
        "_fragments",
        "_is_awaiting_pong",
        "_is_close_sent",
        "_is_lost",
        "_is_processing",
        "_offset",
        "_pending_pong",
        "_socket",
        "_sockets",
    )

    def __init__(self, group: ConnectionGroup, sockets: Sockets) -> None:
        super().__init__(group, _PING_INTERVAL_SECONDS)
        self._sockets = sockets
        self._socket: Socket | None = None
        self._buffer = b""
        self._offset = 0
        """The start of the unparsed data in `_buffer`."""
        self._fragments: list[Frame] | None = None
        self._pending_pong: bytes | None = None
        """Only the last ping gets a pong, as RFC 6455 section 5.5.3 allows, so pongs never accumulate."""
        self._is_processing = False
        self._is_awaiting_pong = False
        self._is_close_sent = False
        self._is_lost = False

    def accept(self, handshake_response: bytes, received_data: bytes) -> None:
        self._write(handshake_response)
        # The jitter keeps clients that connect together, as after a restart, from being pinged together.
        self._group.set_timer(self, _PING_INTERVAL_SECONDS * random.uniform(0.5, 1.5))
        self._socket = self._sockets.add(self)
        if not self._socket:
            self._start_close(*OVERLOADED_CLOSE)
        if received_data:
            self.data_received(received_data)

    def try_send(self, text: str) -> bool:
        if self._writable_event or self._is_close_sent or self._transport.is_closing():
            return False
        self._transport.write(_encode_text_frame(text.encode()))
        return True

    async def send(self, text: str) -> None:
        await self._drain()
        self.try_send(text)

    async def close(self, code: int, reason: str) -> None:
        self._start_close(code, reason)

    def data_received(self, data: bytes) -> None:
        self._buffer, self._offset = self._buffer[self._offset :] + data, 0
        if self._is_processing:
            self._set_reading_paused(True)
        else:
            self._is_processing = True
            self._group.tasks.start(self._process_frames())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._is_lost = True
        if not self._is_processing:  # Otherwise the messages that were received are handled first.
            self._remove_socket()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._send_pending_pong()

    def shutdown(self) -> None:
        super().shutdown()
        self._close_immediately(CloseCode.SERVICE_RESTART, "")

    def on_timer(self) -> None:
        if self._is_close_sent:
            self._transport.close()
        elif self._is_awaiting_pong:
            self._close_immediately(CloseCode.INTERNAL_ERROR, "keepalive ping timeout")
        else:
            self._is_awaiting_pong = True
            self._group.set_timer(self, _PING_INTERVAL_SECONDS)
            self._write(_PING_FRAME)

    async def _process_frames(self) -> None:
        try:
            frame_count = 0
            while frame := self._parse_frame():
                message = self._handle_frame(frame)
                if message is not None and self._socket and not self._is_close_sent:
                    self._send_pending_pong()
                    await self._socket.handle_message(message)
                elif (frame_count := frame_count + 1) % _FRAMES_PER_YIELD == 0:
                    await asyncio.sleep(0)
            self._send_pending_pong()
        except ProtocolError as error:
            self._close_immediately(CloseCode.PROTOCOL_ERROR, str(error))
        except PayloadTooBig:
            reason = f"a message may be at most {limits.MAX_MESSAGE_BYTES} bytes"
            self._close_immediately(CloseCode.MESSAGE_TOO_BIG, reason)
        except UnicodeDecodeError:
            self._close_immediately(CloseCode.INVALID_DATA, "text must be valid UTF-8")
        except Exception as error:
            log_failure("a socket message", error)
            self._close_immediately(CloseCode.INTERNAL_ERROR, "internal")
        finally:
            self._buffer, self._offset, self._is_processing = self._buffer[self._offset :], 0, False
            self._set_reading_paused(False)
            if self._is_lost:
                self._remove_socket()

    def _parse_frame(self) -> Frame | None:
        """Returns None, and consumes nothing, if the next frame is incomplete."""
        buffer, offset = self._buffer, self._offset

        def read_exact(size: int) -> Generator[None, None, bytes]:
            nonlocal offset
            if offset + size > len(buffer):
                yield
            return buffer[offset : (offset := offset + size)]

        if offset < len(buffer):
            try:
                next(Frame.parse(read_exact, mask=True, max_size=limits.MAX_MESSAGE_BYTES))
            except StopIteration as result:
                self._offset = offset
                frame: Frame = result.value
                return frame
        return None

    def _handle_frame(self, frame: Frame) -> bytes | None:
        """Returns the message that `frame` completes, if any."""
        match frame.opcode:
            case Opcode.PING:
                self._pending_pong = Frame(Opcode.PONG, frame.data).serialize(mask=False)
            case Opcode.PONG:
                self._is_awaiting_pong = False
            case Opcode.CLOSE:
                close = Close.parse(frame.data)
                self._close_immediately(close.code, close.reason)
            case _:
                return self._add_fragment(frame)
        return None

    def _add_fragment(self, frame: Frame) -> bytes | None:
        if (frame.opcode is Opcode.CONT) != (self._fragments is not None):
            raise ProtocolError(
                "expected a continuation frame" if self._fragments else "unexpected continuation frame"
            )
        fragments = self._fragments = self._fragments or []
        fragments.append(frame)
        size = sum(len(fragment.data) for fragment in fragments)
        if size > limits.MAX_MESSAGE_BYTES:
            raise PayloadTooBig(size, limits.MAX_MESSAGE_BYTES)
        # The limit on a message's size does not bound the number of its empty fragments.
        if len(fragments) > _MAX_FRAGMENTS:
            reason = f"a message may have at most {_MAX_FRAGMENTS} fragments"
            self._close_immediately(CloseCode.MESSAGE_TOO_BIG, reason)
        elif frame.fin:
            message, self._fragments = b"".join([fragment.data for fragment in fragments]), None
            if fragments[0].opcode is Opcode.TEXT:
                message.decode()  # Raises UnicodeDecodeError.
            return message
        return None

    def _send_pending_pong(self) -> None:
        if self._pending_pong and not self._writable_event:
            pong, self._pending_pong = self._pending_pong, None
            self._write(pong)

    def _start_close(self, code: int, reason: str) -> None:
        """Sends a close frame, and waits up to `_CLOSE_TIMEOUT_SECONDS` for the client's."""
        if not self._is_close_sent and not self._is_lost:
            self._send_pending_pong()
            self._is_close_sent = True
            payload = b"" if code == CloseCode.NO_STATUS_RCVD else Close(code, reason).serialize()
            self._write(Frame(Opcode.CLOSE, payload[:_MAX_CONTROL_PAYLOAD_BYTES]).serialize(mask=False))
            self._group.set_timer(self, _CLOSE_TIMEOUT_SECONDS)

    def _close_immediately(self, code: int, reason: str) -> None:
        self._start_close(code, reason)
        self._buffer, self._offset, self._fragments = b"", 0, None
        self._transport.close()
        self._remove_socket()

    def _remove_socket(self) -> None:
        if socket := self._socket:
            self._socket = None
            self._sockets.remove(socket)


def _encode_text_frame(payload: bytes) -> bytes:
    """Every push is encoded here, and this is several times faster than `Frame.serialize`."""
    if (size := len(payload)) < 126:
        return struct.pack("!BB", 0x81, size) + payload
    if size < 65_536:
        return struct.pack("!BBH", 0x81, 126, size) + payload
    return struct.pack("!BBQ", 0x81, 127, size) + payload
