"""Starts the worker processes, replaces one that dies or freezes, and stops them."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from msgspec import msgpack

from toprank.engine.replica.event_publisher import EventPublisher
from toprank.engine.runtime.tasks import BackgroundTasks, log
from toprank.index.memory.ring import Ring
from toprank.problem import Problem, StartupError
from toprank.server.app import App
from toprank.server.listener import DRAIN_TIMEOUT_SECONDS, ListenerOptions
from toprank.server.process_stats import ProcessStats, sum_process_stats
from toprank.workers import calls
from toprank.workers.channel import Channel
from toprank.workers.primary_service import PrimaryService
from toprank.workers.slots import WorkerSlots

_HEARTBEAT_INTERVAL_SECONDS = 1
_MAX_MISSED_HEARTBEATS = 15
"""A count and not a time, so that pausing the whole server does not end its workers."""
_STATS_TIMEOUT_SECONDS = 0.5
_START_TIMEOUT_SECONDS = 300
"""A worker compiles the kernels if no cache directory is writable."""
_RESTART_DELAY_SECONDS = 1
_EXIT_TIMEOUT_SECONDS = 2

_decode_stats = msgpack.Decoder(ProcessStats).decode


class WorkerProcess:
    def __init__(self, channel_socket: socket.socket, shared_descriptors: Sequence[int]) -> None:
        """Closes `channel_socket`, which is the worker's end."""
        with channel_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "toprank.workers", str(channel_socket.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[channel_socket.fileno(), *shared_descriptors],
                # Ctrl-C then reaches only the primary. If the primary dies, the group becomes orphaned, and
                # POSIX resumes a stopped worker, which exits because its channel is closed.
                process_group=0,
                # One BLAS thread, since NumPy would start one for each core in each worker.
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
            )

    async def kill(self) -> int:
        """Returns the exit status."""
        self._process.kill()
        while (status := self._process.poll()) is None:
            await asyncio.sleep(0.005)
        return status


class _Worker:
    """The primary's handle for one worker."""

    def __init__(
        self,
        process: WorkerProcess,
        channel_socket: socket.socket,
        service: PrimaryService,
        call_tasks: BackgroundTasks,
    ) -> None:
        self.process = process
        self.channel_socket = channel_socket
        self.service = service
        self.channel: Channel[calls.PrimaryCall] = Channel(calls.PrimaryCall, service.handle_call, call_tasks)
        self.is_started = False
        self.stats = ProcessStats()
        self.stats_task: asyncio.Task[None] | None = None


class WorkerPool:
    """The constructor starts the processes, which load their modules while the engine opens."""

    process_type = WorkerProcess

    def __init__(
        self, app: App, listening_socket: socket.socket, options: ListenerOptions, worker_count: int
    ) -> None:
        self._app = app
        self._listening_socket = listening_socket
        self._options = options
        self._ring = Ring()
        self._slots = WorkerSlots.create(worker_count)
        self._tasks = BackgroundTasks()
        self._call_tasks = BackgroundTasks()
        """Shared by the channels, since a call can outlive the worker that made it."""
        self._exited_stats = ProcessStats()
        self._is_stopping = False
        self._shared_descriptors = (
            listening_socket.fileno(),
            app.engine.memory.heap.memory.file_descriptor,
            self._ring.memory.file_descriptor,
            self._slots.memory.file_descriptor,
        )
        self.publisher = EventPublisher(app.engine, self._ring)
        try:
            self.workers = [self._spawn_worker() for _ in range(worker_count)]
        except OSError as error:
            raise StartupError(f"a worker process could not start: {error.strerror}") from None

    async def start(self) -> None:
        """Returns once every live worker accepts connections. The engine must already be open."""
        self._app.engine.memory.context.leases = self._slots.leases
        self._app.monitor.collect_worker_stats = self._collect_stats
        self.publisher.start()
        starts = [self._start_worker(worker_index) for worker_index in range(len(self.workers))]
        errors = await asyncio.gather(*starts, return_exceptions=True)
        for worker, error in zip(self.workers, errors, strict=True):
            # Once another worker accepts connections, a killed worker is replaced as at any later time.
            if error and (all(errors) or not worker.channel.closed.is_set()):
                raise StartupError(f"a worker process could not start: {error}")
        for worker_index in range(len(self.workers)):
            self._tasks.start(self._supervise_worker(worker_index))

    async def stop(self) -> None:
        """Gives the requests in flight time to finish."""
        self._is_stopping = True
        self._listening_socket.close()
        self._notify_workers(calls.Stop())
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS + _EXIT_TIMEOUT_SECONDS):
                for worker in self.workers:
                    if worker.is_started:
                        await worker.channel.closed.wait()

    async def close(self) -> None:
        """Kills the workers that remain, and cancels their requests."""
        await self._tasks.stop()
        for worker in self.workers:
            await self._terminate_worker(worker)
        await self._call_tasks.stop()

    def reload_certificate(self) -> None:
        self._notify_workers(calls.ReloadCertificate())

    def _notify_workers(self, call: calls.WorkerCall) -> None:
        """Includes a worker that is starting, since it accepts connections before the primary knows."""

        async def notify_worker(worker: _Worker) -> None:
            with suppress(Problem):
                await worker.channel.call(call, msgpack.decode)

        for worker in self.workers:
            self._tasks.start(notify_worker(worker))

    def _spawn_worker(self) -> _Worker:
        primary_end, worker_end = socket.socketpair()
        try:
            process = self.process_type(worker_end, self._shared_descriptors)
        except OSError:
            primary_end.close()
            raise
        return _Worker(process, primary_end, PrimaryService(self._app, self.publisher), self._call_tasks)

    async def _start_worker(self, worker_index: int) -> None:
        worker, app, options = self.workers[worker_index], self._app, self._options
        await worker.channel.connect(worker.channel_socket)
        start = calls.Start(
            calls.CODE_VERSION,
            worker_index,
            *self._shared_descriptors,
            app.engine.name_loader.table.descriptor.address,
            app.settings,
            app.engine.store.epoch,
            app.engine.store.secret,
            options.idle_timeout_seconds,
            options.trusted_proxies.text if options.trusted_proxies else None,
            (str(options.tls_files.certificate), str(options.tls_files.key)) if options.tls_files else None,
        )
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await worker.channel.call(start, msgpack.decode)
        except TimeoutError:
            raise Problem(
                "internal", f"its startup timed out after {_START_TIMEOUT_SECONDS} seconds"
            ) from None
        worker.is_started = True

    async def _supervise_worker(self, worker_index: int) -> None:
        while True:
            worker = self.workers[worker_index]
            if worker.is_started:
                await self._wait_for_failure(worker)
            else:
                await asyncio.sleep(_RESTART_DELAY_SECONDS)
            status = await self._terminate_worker(worker)
            self._slots.reset_worker(worker_index)
            self._exited_stats = sum_process_stats([self._exited_stats, worker.stats.select_counters()])
            worker.stats = ProcessStats()
            if self._is_stopping:
                return
            log.warning("worker %d exited with status %d, and is being replaced", worker_index + 1, status)
            try:
                self.workers[worker_index] = self._spawn_worker()
                await self._start_worker(worker_index)
            except (Problem, OSError) as error:
                if not self._is_stopping:
                    log.warning("worker %d could not start: %s", worker_index + 1, error)

    async def _wait_for_failure(self, worker: _Worker) -> None:
        missed_count = 0
        while missed_count < _MAX_MISSED_HEARTBEATS:
            heartbeat = self._request_stats(worker)
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_INTERVAL_SECONDS):
                    await worker.channel.closed.wait()
                    await asyncio.sleep(0.05)  # It is exiting; a kill would replace its exit status.
                    return
            missed_count = 0 if heartbeat.done() else missed_count + 1
        log.warning("a worker has not responded for %d seconds", missed_count * _HEARTBEAT_INTERVAL_SECONDS)

    async def _terminate_worker(self, worker: _Worker) -> int:
        worker.is_started = False
        status = await worker.process.kill()
        worker.channel.close()
        worker.channel_socket.close()
        await worker.service.close()
        return status

    def _request_stats(self, worker: _Worker) -> asyncio.Task[None]:
        async def fetch_stats() -> None:
            with suppress(Problem):
                worker.stats = await worker.channel.call(calls.GetStats(), _decode_stats)

        if not worker.stats_task or worker.stats_task.done():
            worker.stats_task = self._tasks.start(fetch_stats())
        return worker.stats_task

    async def _collect_stats(self) -> list[ProcessStats]:
        """A worker that does not respond in time contributes its last statistics."""
        if requests := [self._request_stats(worker) for worker in self.workers if worker.is_started]:
            await asyncio.wait(requests, timeout=_STATS_TIMEOUT_SECONDS)
        return [self._exited_stats, *(worker.stats for worker in self.workers)]
