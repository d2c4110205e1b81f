"""The life cycle that every service shares."""

import shutil
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from stack import processes
from stack.ports import HOST, find_free_port

Command = Sequence[str | Path]


def wait_until(condition: Callable[[], object], description: str, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds:g} s for {description}")
        time.sleep(0.05)


def run_command(command: Command, **options: Any) -> None:
    """Runs a setup command. Its output is reported only if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    if result.returncode:
        raise RuntimeError(f"{command[0]} exited with {result.returncode}:\n{result.stdout}{result.stderr}")


class Lifecycle(ABC):
    """`start` after `stop` or `kill` reuses the same ports and data. `close` deletes the data."""

    @property
    @abstractmethod
    def url(self) -> str: ...

    @abstractmethod
    def start(self) -> None:
        """Starts the processes that are not running, and waits until the service is ready."""

    @abstractmethod
    def stop(self) -> None:
        """Shuts down cleanly."""

    @abstractmethod
    def kill(self) -> None:
        """Sends SIGKILL to every process."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def list_pids(self) -> list[int]:
        """Returns the pids of all running processes of the service."""

    def restart(self) -> None:
        self.stop()
        self.start()

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Service(Lifecycle):
    """One program with a port and a directory. Subclasses define its command and readiness check."""

    stop_signal = signal.SIGTERM
    start_timeout_seconds = 60.0
    stop_timeout_seconds = 30.0

    def __init__(self) -> None:
        self.name = type(self).__name__.lower()
        self.port = find_free_port()
        self.directory = processes.get_watchdog().create_directory(self.name)
        self._log_path = self.directory / "output.log"
        self._log_path.touch()
        self._child: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def build_command(self) -> Command:
        """Prepares whatever the program needs, and returns its command line."""

    @abstractmethod
    def is_ready(self) -> bool: ...

    def get_popen_options(self) -> dict[str, Any]:
        """Returns additional keyword arguments for Popen."""
        return {}

    @property
    def address(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def is_running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._child.poll() if self._child else None

    def start(self) -> None:
        if self.is_running:
            return
        command = self.build_command()
        with self._log_path.open("ab") as log_file:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,  # Ctrl-C reaches the parent, which stops services in order
                **self.get_popen_options(),
            )
        processes.get_watchdog().watch_process(self._child.pid)
        try:
            wait_until(
                lambda: not self.is_running or self.is_ready(),
                f"{self.name} to start",
                self.start_timeout_seconds,
            )
            if not self.is_running:
                raise RuntimeError(f"{self.name} exited with {self.exit_code}")
        except BaseException as error:
            self.kill()
            error.add_note(self.read_output()[-4000:])
            raise

    def stop(self) -> None:
        self._terminate(self.stop_signal, self.stop_timeout_seconds)

    def kill(self) -> None:
        self._terminate(signal.SIGKILL, 0)

    def pause(self) -> None:
        """Suspends every process with SIGSTOP, until `resume`."""
        # The second pass catches a child that was forked just before its parent was suspended.
        for _ in range(2):
            self._signal_processes(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_processes(signal.SIGCONT)

    def close(self) -> None:
        self.resume()
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def list_pids(self) -> list[int]:
        if not (self._child and self.is_running):
            return []
        return [process.pid for process in processes.list_process_tree(psutil.Process(self._child.pid))]

    def read_output(self) -> str:
        """Returns the combined stdout and stderr of all runs so far."""
        return self._log_path.read_text(errors="replace")

    def _signal_processes(self, signal_number: signal.Signals) -> None:
        for pid in self.list_pids():
            with suppress(psutil.NoSuchProcess):
                psutil.Process(pid).send_signal(signal_number)

    def _terminate(self, initial_signal: signal.Signals, timeout_seconds: float) -> None:
        if self._child and self.is_running:
            processes.terminate_process_tree(psutil.Process(self._child.pid), initial_signal, timeout_seconds)
            self._child.wait()


class HttpService(Service):
    """A service that is ready when a GET of `ready_path` returns 200."""

    ready_path = "/readyz"

    @property
    def url(self) -> str:
        return f"http://{self.address}"

    def is_ready(self) -> bool:
        try:
            # Unencrypted HTTP on loopback: skip the proxy, and the loading of CA certificates at each poll.
            return httpx.get(self.url + self.ready_path, trust_env=False, verify=False).status_code == 200
        except httpx.TransportError:
            return False
