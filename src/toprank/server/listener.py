"""Accepts connections from a listening socket, which other processes may share, and serves them."""

import asyncio
import errno
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from toprank.engine.runtime.tasks import log
from toprank.problem import StartupError
from toprank.rules import limits
from toprank.server.connection import ConnectionGroup
from toprank.server.dispatcher import Dispatcher
from toprank.server.protocol import HttpProtocol
from toprank.server.proxies import TrustedProxies
from toprank.server.sockets import Sockets
from toprank.server.tls import TlsFiles, TlsTransport

BACKLOG = 4096
DRAIN_TIMEOUT_SECONDS = 20

_DEFERRED_ACCEPT_DELAY_SECONDS = 0.001
_ACCEPTS_PER_ITERATION = 8
"""A busy process accepts several at once, but few enough for the others to rebalance the connections."""
_ACCEPT_RETRY_DELAY_SECONDS = 0.1
_DRAIN_POLL_INTERVAL_SECONDS = 0.01
_RESOURCE_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


@dataclass(frozen=True)
class ListenerOptions:
    idle_timeout_seconds: float = limits.IDLE_TIMEOUT_SECONDS
    trusted_proxies: TrustedProxies | None = None
    tls_files: TlsFiles | None = None


class ConnectionBalancer(Protocol):
    """Distributes connections among the processes that share a listening socket."""

    def set_connection_count(self, count: int) -> None:
        """Called whenever the number of this listener's HTTP and WebSocket connections changes."""

    def should_defer_accept(self) -> bool:
        """Whether to give the other processes a millisecond to accept the pending connection first."""


class Listener:
    """Owns `listening_socket`, which must be listening by the time of `start`.

    The constructor raises StartupError if the TLS files are invalid.
    """

    _group: ConnectionGroup

    def __init__(
        self,
        listening_socket: socket.socket,
        dispatcher: Dispatcher,
        sockets: Sockets,
        options: ListenerOptions,
        balancer: ConnectionBalancer | None = None,
    ) -> None:
        self._socket = listening_socket
        self._dispatcher = dispatcher
        self._sockets = sockets
        self._options = options
        self._balancer = balancer
        self._tls_context = options.tls_files.load_context() if options.tls_files else None
        self._resume_timer: asyncio.TimerHandle | None = None
        self._is_out_of_resources = False

    async def start(self) -> None:
        balancer = self._balancer
        self._group = ConnectionGroup(balancer.set_connection_count if balancer else lambda count: None)
        self._socket.setblocking(False)
        self._group.loop.add_reader(self._socket.fileno(), self._on_readable)

    async def stop(self, timeout_seconds: float = DRAIN_TIMEOUT_SECONDS) -> None:
        """Closes idle connections and live sockets, and gives requests `timeout_seconds` to finish."""
        group = self._group
        group.is_stopping = True
        if self._resume_timer:
            self._resume_timer.cancel()
        group.loop.remove_reader(self._socket.fileno())
        self._socket.close()
        for connection in list(group.connections):
            connection.shutdown()
        try:
            await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)  # Lets new connections get their transports.
            async with asyncio.timeout(timeout_seconds):
                while group.connections or group.tasks.count_running():
                    await asyncio.sleep(_DRAIN_POLL_INTERVAL_SECONDS)
        except TimeoutError:
            log.warning("cancelled the requests that did not finish within %s seconds", timeout_seconds)
        finally:
            await group.tasks.stop()
            for connection in list(group.connections):
                connection.reset()
            await asyncio.sleep(0)  # The transports call `connection_lost` in the next iteration.
            await group.tasks.stop()

    def reload_certificate(self) -> None:
        """New connections use the new certificate. If the files are invalid, the old one stays in use."""
        if self._options.tls_files:
            try:
                self._tls_context = self._options.tls_files.load_context()
            except StartupError as error:
                log.error("kept the previous TLS certificate: %s", error)
            else:
                log.info("reloaded the TLS certificate")

    def _on_readable(self) -> None:
        if self._balancer and self._balancer.should_defer_accept():
            self._pause_accepting(_DEFERRED_ACCEPT_DELAY_SECONDS)
        elif self._accept_connection():
            for _ in range(_ACCEPTS_PER_ITERATION):
                if (self._balancer and self._balancer.should_defer_accept()) or not self._accept_connection():
                    break

    def _pause_accepting(self, delay_seconds: float) -> None:
        self._group.loop.remove_reader(self._socket.fileno())
        self._resume_timer = self._group.loop.call_later(delay_seconds, self._resume_accepting)

    def _resume_accepting(self) -> None:
        self._group.loop.add_reader(self._socket.fileno(), self._on_readable)
        for _ in range(_ACCEPTS_PER_ITERATION):
            if not self._accept_connection():
                break

    def _accept_connection(self) -> bool:
        try:
            client_socket, address = self._socket.accept()
        except OSError as error:
            # Any other error means that another process accepted the connection, or that it was reset.
            if error.errno in _RESOURCE_ERRORS:
                if not self._is_out_of_resources:
                    log.warning("cannot accept connections: %s", error.strerror)
                self._is_out_of_resources = True
                self._pause_accepting(_ACCEPT_RETRY_DELAY_SECONDS)
            return False
        self._is_out_of_resources = False
        options = self._options
        connection = HttpProtocol(
            self._group,
            self._dispatcher,
            self._sockets,
            address[0],
            options.trusted_proxies,
            options.idle_timeout_seconds,
        )
        self._group.add(connection)
        self._group.tasks.start(self._create_transport(client_socket, connection))
        return True

    async def _create_transport(self, client_socket: socket.socket, connection: HttpProtocol) -> None:
        with suppress(OSError):  # macOS refuses this if the client has reset the connection.
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        protocol = TlsTransport(self._tls_context, connection) if self._tls_context else connection
        try:
            await self._group.loop.connect_accepted_socket(lambda: protocol, client_socket)
        except OSError:
            client_socket.close()
            self._group.remove(connection)
