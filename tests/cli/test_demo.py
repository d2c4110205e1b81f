import os
import re
import signal
import subprocess
import sys
from contextlib import closing

import numba
import psutil
import pytest

from stack.service import HttpService, wait_until
from toprank.cli.compiling import announce_compilation
from toprank.cli.simulation import BOARDS
from toprank.client import Client


class DemoService(HttpService):
    """Runs `toprank demo` with TOPRANK_* variables that it must ignore, as a developer may have set."""

    start_timeout_seconds = 180.0

    def __init__(self):
        super().__init__()
        self.temp_directory = self.directory / "tmp"
        self.temp_directory.mkdir()

    def build_command(self):
        return [sys.executable, "-m", "toprank", "demo", "--port", str(self.port)]

    def get_popen_options(self):
        settings = {
            "DATA": str(self.temp_directory / "real"),
            "STORE": "wrong",
            "INDEX": "wrong",
            "HOST": "wrong",
        }
        env = {f"TOPRANK_{name}": value for name, value in settings.items()}
        return {"env": {**os.environ, **env, "TMPDIR": str(self.temp_directory)}}


@pytest.fixture(scope="module")
def demo():
    with DemoService() as demo:
        yield demo


@pytest.fixture
def admin_client(demo):
    (key,) = re.findall(rf"{demo.url}/#key=(\S+)", demo.read_output())
    with Client(demo.url, key) as client:
        yield client


@pytest.mark.timeout(60)
@pytest.mark.parametrize("board", BOARDS)
def test_anonymous_clients_receive_rank_changes(demo, board):
    assert f"{demo.url}/b/{board}" in demo.read_output()
    rankings = set()
    with Client(demo.url) as anonymous_client, closing(anonymous_client.watch_top(board)) as pages:
        while len(rankings) < 3:
            rankings.add(tuple(entry.name for entry in next(pages).entries))
    assert all(all(ranking) for ranking in rankings)


def test_demo_seeds_data_for_every_console_page(admin_client):
    for board in BOARDS:
        assert admin_client.top(board, period="previous").total > 0
        assert 0 < admin_client.top(board, window="all", segment="region:JP").total < 500
    assert len(list(admin_client.held("arena"))) == 2 and len(list(admin_client.held("harbor-circuit"))) == 1
    leader = admin_client.top("arena", window="all").entries[0].player
    wait_until(
        lambda: len(admin_client.among_friends("arena", leader, window="all").entries) > 5, "friends", 60
    )


def test_printed_command_watches_a_board(demo):
    (command,) = re.findall(r"toprank top .*--watch.*", demo.read_output())
    with subprocess.Popen([sys.executable, "-m", *command.split()], stdout=subprocess.PIPE) as watcher:
        heading = watcher.stdout.readline()
        watcher.terminate()
    assert b"Arena points" in heading


def test_server_listens_only_on_loopback(demo):
    connections = psutil.Process(demo.list_pids()[0]).net_connections()
    assert [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN] == [
        "127.0.0.1"
    ]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP])
def test_demo_removes_its_directory_on_exit(demo, signal_number):
    with DemoService() as second_demo:
        assert [path.name[:12] for path in second_demo.temp_directory.iterdir()] == ["toprank-demo"]
        os.kill(second_demo.list_pids()[0], signal_number)
        wait_until(lambda: not second_demo.is_running, "the demo to end", 30)
        assert (second_demo.exit_code, list(second_demo.temp_directory.iterdir())) == (0, [])
        # The first demo has populated Numba's cache.
        assert "Compiling" not in second_demo.read_output() and '"level"' not in second_demo.read_output()


def test_compiling_is_announced_once(capsys):
    with announce_compilation():
        assert [numba.njit(lambda: 1)() for _ in range(2)] == [1, 1]
    assert capsys.readouterr().err.count("Compiling") == 1
