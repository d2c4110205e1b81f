"""TLS for accepted connections.

The event loop's own TLS transport allocates a 256 KB buffer per connection, and hides the socket's write
buffer, which flow control and the write timeout depend on. This one passes both through to the TCP transport.
"""

import asyncio
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from toprank.problem import StartupError

_HANDSHAKE_TIMEOUT_SECONDS = 10
_RECORD_BYTES = 16 * 1024
"""Data passes through the memory BIOs in slices of this size, because they never shrink."""


class TlsFiles(NamedTuple):
    certificate: Path
    key: Path

    def load_context(self) -> ssl.SSLContext:
        def refuse_password() -> NoReturn:
            raise StartupError(f"the TLS key {self.key} is encrypted; expected a key with no password")

        for description, path in (("certificate", self.certificate), ("key", self.key)):
            try:
                path.open("rb").close()
            except OSError as error:
                raise StartupError(f"cannot read the TLS {description} {path}: {error.strerror}") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        try:
            context.load_cert_chain(self.certificate, self.key, refuse_password)
        except OSError as error:
            reason = getattr(error, "reason", None) or "expected a certificate and its key in PEM format"
            if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                reason = "the key does not match the certificate"
            raise StartupError(
                f"cannot load the TLS certificate {self.certificate} with the key {self.key}: {reason}"
            ) from None
        return context


class TlsTransport(asyncio.Transport, asyncio.Protocol):
    """The protocol of a TCP transport, and the transport of `protocol`."""

    _transport: asyncio.Transport

    def __init__(self, context: ssl.SSLContext, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
        self._handshake_timer: asyncio.TimerHandle | None = None
        self._is_input_open = True

    # The protocol interface

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._handshake_timer = asyncio.get_running_loop().call_later(_HANDSHAKE_TIMEOUT_SECONDS, self.abort)
        self._protocol.connection_made(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_handshake_timer()
        self._protocol.connection_lost(exc)
        self._protocol = asyncio.Protocol()  # Breaks the reference cycle.

    def data_received(self, data: bytes) -> None:
        if not self._is_input_open:  # OpenSSL consumes nothing after `close_notify`, so it would accumulate.
            return None
        records: list[bytes] = []
        try:
            for offset in range(0, len(data), _RECORD_BYTES):
                self._incoming.write(data[offset : offset + _RECORD_BYTES])
                self._is_input_open = self._decrypt_records(records)
                if not self._is_input_open:
                    break
        except ssl.SSLError:
            self._flush()  # Sends the alert.
            return self._transport.close()
        self._flush()
        if records:
            self._protocol.data_received(b"".join(records))
        if not self._is_input_open and not self.eof_received():
            self.close()
        return None

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()

    # The transport interface

    def write(self, data: bytes | bytearray | memoryview) -> None:
        records, view = [], memoryview(data)
        try:
            for offset in range(0, len(view), _RECORD_BYTES):
                self._tls.write(view[offset : offset + _RECORD_BYTES])
                records.append(self._outgoing.read())
        except ssl.SSLError:
            return self.abort()
        return self._transport.write(b"".join(records))

    def close(self) -> None:
        if not self.is_closing():
            with suppress(ssl.SSLError):
                self._tls.unwrap()  # Writes `close_notify`, and raises instead of waiting for the client's.
            self._flush()
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        assert isinstance(protocol, asyncio.Protocol)
        self._protocol = protocol

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._transport.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self._transport.set_write_buffer_limits(high, low)

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def _decrypt_records(self, records: list[bytes]) -> bool:
        """Appends the plaintext of each complete record. Returns False after the client's `close_notify`."""
        try:
            if self._handshake_timer:
                self._tls.do_handshake()
                self._cancel_handshake_timer()
            while self._incoming.pending:
                if not (record := self._tls.read(_RECORD_BYTES)):
                    return False
                records.append(record)
        except ssl.SSLWantReadError:
            pass
        return True

    def _flush(self) -> None:
        if self._outgoing.pending and not self.is_closing():
            self._transport.write(self._outgoing.read())

    def _cancel_handshake_timer(self) -> None:
        if self._handshake_timer:
            self._handshake_timer.cancel()
            self._handshake_timer = None
