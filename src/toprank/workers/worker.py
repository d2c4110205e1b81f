"""A worker: serves connections, handles reads itself, and forwards other requests to the primary."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from toprank.engine.backends import create_index, create_store
from toprank.engine.replica.replica_engine import ReplicaEngine
from toprank.engine.runtime.process import tune_interpreter
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.index.memory import MemoryIndex
from toprank.index.memory.heap import Heap
from toprank.index.memory.ring import Ring
from toprank.index.memory.shared_memory import SharedMemory
from toprank.problem import Problem, StartupError
from toprank.server.dispatcher import Dispatcher
from toprank.server.listener import Listener, ListenerOptions
from toprank.server.logs import configure_logging
from toprank.server.process_stats import ProcessStats, RequestStats, collect_process_stats
from toprank.server.proxies import TrustedProxies
from toprank.server.sockets import CHECK_INTERVAL_SECONDS, Sockets
from toprank.server.tls import TlsFiles
from toprank.workers import calls
from toprank.workers.channel import Channel
from toprank.workers.primary_client import PrimaryClient
from toprank.workers.slots import LeastConnectionsBalancer, SharedSocketLimit, WorkerSlots


def run_worker(channel_descriptor: int) -> None:
    async def serve() -> None:
        def on_started() -> None:
            os.close(worker.listening_descriptor)  # It would keep the port open while the worker drains.
            tune_interpreter()

        worker = Worker(on_started)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop_requested.set)
        await worker.serve(socket.socket(fileno=channel_descriptor))
        os._exit(0)  # Nothing remains to be saved, and the port should be free as soon as possible.

    configure_logging()
    uvloop.run(serve())


class Worker:
    """It does not close the file descriptors that `Start` names, but works on duplicates."""

    engine: ReplicaEngine
    listening_descriptor: int

    def __init__(self, on_started: Callable[[], None]) -> None:
        self._on_started = on_started
        self._channel: Channel[calls.WorkerCall] = Channel(
            calls.WorkerCall, self._handle_call, BackgroundTasks()
        )
        self._stack = AsyncExitStack()
        self._listener: Listener | None = None
        self._request_stats = RequestStats()
        self.stop_requested = asyncio.Event()

    async def serve(self, channel_socket: socket.socket) -> None:
        """Returns once the worker has drained, or at once if the primary has died."""
        await self._channel.connect(channel_socket)
        async with self._stack:
            self._stack.push_async_callback(self._channel.tasks.stop)
            waiters: list[asyncio.Task[object]] = [
                self._channel.tasks.start(self._channel.closed.wait()),
                self._channel.tasks.start(self._drain_on_request()),
            ]
            await asyncio.wait(waiters, return_when=asyncio.FIRST_COMPLETED)
            await self._channel.tasks.stop()
            if self._listener:
                await self._listener.stop(0)
        self._channel.close()

    async def _drain_on_request(self) -> None:
        await self.stop_requested.wait()
        listener, self._listener = self._listener, None
        if listener:
            await listener.stop()

    async def _handle_call(self, call: calls.WorkerCall) -> ProcessStats | None:
        match call:
            case calls.Start():
                try:
                    await self._start(call)
                except StartupError as error:
                    raise Problem("internal", str(error)) from None
            case calls.GetStats():
                return collect_process_stats(self._request_stats, self._sockets, is_worker=True)
            case calls.ReloadCertificate():
                if self._listener:
                    self._listener.reload_certificate()
            case calls.Stop():
                self.stop_requested.set()
        return None

    async def _start(self, start: calls.Start) -> None:
        if start.code_version != calls.CODE_VERSION:
            raise StartupError(
                "toprank was upgraded or modified after the server started; restart the server"
            )
        settings, worker_index, primary = start.settings, start.worker_index, PrimaryClient(self._channel)
        slots = WorkerSlots(SharedMemory(os.dup(start.slots_descriptor), is_writable=True))
        heap = Heap(SharedMemory(os.dup(start.heap_descriptor), is_writable=False))
        memory = MemoryIndex(heap, slots.leases[worker_index : worker_index + 1])
        store = create_store(Path(settings.data_directory), settings.store_url, is_read_only=True)
        store.epoch, store.secret = start.epoch, start.secret
        self.engine = engine = await self._stack.enter_async_context(
            ReplicaEngine(
                store,
                create_index(settings.index_url) if settings.index_url else memory,
                memory,
                start.names_address,
                Ring(SharedMemory(os.dup(start.ring_descriptor), is_writable=False)),
                primary,
                settings.guests,
            )
        )
        engine.live.worker_count = len(slots.leases)
        socket_limit = SharedSocketLimit(settings.max_sockets, slots, worker_index)
        self._sockets = Sockets(
            engine, primary.submit_over_socket, self._request_stats.refusal_counts, socket_limit
        )
        engine.tasks.run_periodically(CHECK_INTERVAL_SECONDS, self._sockets.check_connections)
        options = ListenerOptions(
            start.idle_timeout_seconds,
            TrustedProxies(start.trusted_proxies) if start.trusted_proxies else None,
            TlsFiles(*map(Path, start.tls_paths)) if start.tls_paths else None,
        )
        balancer = LeastConnectionsBalancer(slots, worker_index)
        listener = Listener(
            self._stack.enter_context(socket.socket(fileno=os.dup(start.listening_descriptor))),
            Dispatcher(engine, primary.forward_request, self._request_stats, access_log=settings.access_log),
            self._sockets,
            options,
            balancer,
        )
        await listener.start()
        balancer.set_connection_count(0)
        self._listener, self.listening_descriptor = listener, start.listening_descriptor
        self._on_started()
