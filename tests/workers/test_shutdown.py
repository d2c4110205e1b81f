"""How the processes of a server end."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from stack import Toprank, processes
from stack.service import wait_until
from tests.workers.processes import connect_to_worker, wait_for_workers


class StartingToprank(Toprank):
    def is_ready(self):
        # Freezing a child before its `exec` would block the primary.
        commands = [psutil.Process(pid).cmdline() for pid in self.list_worker_pids()]
        return sum("toprank.workers" in command for command in commands) == 2


def press_ctrl_c(pids):
    os.killpg(pids[0], signal.SIGINT)


def terminate_primary(pids):
    os.kill(pids[0], signal.SIGTERM)


def terminate_all_processes(pids):
    """As systemd does."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def is_listening(server):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", server.port)) == 0


@pytest.mark.parametrize("send_signal", [press_ctrl_c, terminate_primary, terminate_all_processes])
def test_stop_lets_the_requests_in_flight_on_every_worker_finish(send_signal):
    with Toprank(workers=2) as server, ExitStack() as stack:
        client_sockets = [
            stack.enter_context(connect_to_worker(server, pid)).sock for pid in server.list_worker_pids()
        ]
        for number, client_socket in enumerate(client_sockets):
            head = f"PUT /v1/boards/b{number} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {server.key}\r\n"
            client_socket.sendall(f"{head}expect: 100-continue\r\ncontent-length: 2\r\n\r\n".encode())
            assert b" 100 " in client_socket.recv(1000)
        send_signal(server.list_pids())
        wait_until(lambda: not is_listening(server), "the port to close", 10)
        for client_socket in client_sockets:
            client_socket.sendall(b"{}")
            assert b" 201 " in client_socket.recv(1000)
        wait_until(lambda: not server.is_running, "the server to exit", 15)
        assert (server.exit_code, server.list_pids()) == (0, [])
        assert "Traceback" not in server.read_output() and '"level"' not in server.read_output()


@pytest.mark.parametrize("send_signal", [press_ctrl_c, terminate_all_processes])
def test_stop_during_startup_is_clean_and_does_not_wait_for_a_frozen_worker(send_signal):
    with StartingToprank(workers=2) as server:
        os.kill(server.list_worker_pids()[0], signal.SIGSTOP)
        send_signal(server.list_pids())
        wait_until(lambda: not server.is_running, "the server to exit", 60)
        assert (server.exit_code, server.list_pids()) == (0, [])
        assert "Traceback" not in server.read_output()


def test_a_worker_that_is_killed_during_startup_is_replaced_if_another_has_started():
    with StartingToprank(workers=2) as server:
        os.kill(starting_pid := server.list_worker_pids()[0], signal.SIGSTOP)
        wait_until(lambda: Toprank.is_ready(server), "the other worker", 60)
        os.kill(starting_pid, signal.SIGKILL)
        assert len(wait_for_workers(server, starting_pid)) == 2


def test_the_death_of_the_only_worker_during_startup_fails_it_with_one_line():
    with (
        closing(Toprank(workers=1)) as server,
        subprocess.Popen(
            server.build_command(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            **server.get_popen_options(),
        ) as primary,
    ):
        processes.get_watchdog().watch_process(primary.pid)
        wait_until(list_workers := psutil.Process(primary.pid).children, "a worker", 60)
        list_workers()[0].kill()
        try:
            (line,) = primary.communicate(timeout=60)[1].splitlines()
        finally:
            primary.kill()
    assert primary.returncode == 1 and b"a worker process could not start" in line


def test_killing_the_primary_ends_every_worker_and_frees_the_port():
    """The shared memory has no name, so it ends with the last process."""
    with Toprank(workers=2) as server:
        frozen_pid, running_pid = wait_for_workers(server)
        with connect_to_worker(server, running_pid) as connection:
            connection.call("PUT", "/v1/boards/b", {})
            if psutil.LINUX:
                paths = {mapping.path for mapping in psutil.Process(running_pid).memory_maps()}
                assert any(path.startswith("/memfd:toprank") for path in paths)
                assert not any(path.startswith("/dev/shm") for path in paths)
            os.kill(frozen_pid, signal.SIGSTOP)
            server.kill_primary()
            wait_until(lambda: not server.list_pids(), "the workers to exit", 5)
        server.start()
        with connect_to_worker(server, server.list_worker_pids()[0]) as connection:
            assert connection.call("GET", "/v1/boards/b/top")["total"] == 0
