"""A TCP relay on loopback, whose connections can be dropped or stalled."""

import socket
import threading
from contextlib import suppress
from typing import Self

from stack.ports import HOST, find_free_port


class Relay:
    """Forwards on threads, so it works while the caller's event loop is blocked."""

    def __init__(self, upstream_port: int) -> None:
        self.port = find_free_port()
        self._upstream_port = upstream_port
        self._sockets: set[socket.socket] = set()
        self._forwarding_enabled = threading.Event()
        self._forwarding_enabled.set()

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    def __enter__(self) -> Self:
        self._listener = socket.create_server((HOST, self.port))
        self._is_closed = False
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self._accept_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        socket.create_connection((HOST, self.port)).close()  # Closing a listener does not wake `accept`.
        self._accept_thread.join()
        self._listener.close()
        self.drop_connections()
        self.resume()

    def drop_connections(self) -> None:
        """Closes every connection and discards data in flight. New connections are still accepted."""
        for connection in list(self._sockets):
            _shut_down_socket(connection)

    def pause(self) -> None:
        """Stops forwarding but keeps connections open, as in a network partition."""
        self._forwarding_enabled.clear()

    def resume(self) -> None:
        self._forwarding_enabled.set()

    def _accept_connections(self) -> None:
        while not self._is_closed:
            threading.Thread(
                target=self._handle_connection, args=[self._listener.accept()[0]], daemon=True
            ).start()

    def _handle_connection(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection((HOST, self._upstream_port)) as upstream:
            self._sockets.update((client, upstream))
            response_thread = threading.Thread(
                target=self._forward_bytes, args=[upstream, client], daemon=True
            )
            response_thread.start()
            self._forward_bytes(client, upstream)
            response_thread.join()
            self._sockets.difference_update((client, upstream))

    def _forward_bytes(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while chunk := source.recv(1 << 16):
                self._forwarding_enabled.wait()
                sink.sendall(chunk)
        self._forwarding_enabled.wait()
        _shut_down_socket(source)
        _shut_down_socket(sink)


def _shut_down_socket(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
