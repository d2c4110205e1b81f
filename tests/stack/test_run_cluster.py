import re
import signal
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import httpx
import psutil
import pytest

from stack.kafka import require_jars
from stack.programs import require_program
from stack.service import wait_until


@pytest.mark.starts_services
def test_two_servers_share_a_board_and_sigint_stops_all_processes():
    require_program("postgres"), require_program("redis-server"), require_jars()
    command = [sys.executable, "-m", "stack"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True) as stack:
        try:
            banner = "".join(takewhile(lambda line: not line.startswith("Ctrl-C"), stack.stdout))
            first_url, second_url = re.findall(r"server \d +(http\S+)", banner)
            [key] = re.findall(r"TOPRANK_KEY=(\w+)", banner)
            with httpx.Client(headers={"Authorization": f"Bearer {key}"}, trust_env=False) as client:
                assert client.put(f"{first_url}/v1/boards/arcade", json={"shards": 4}).status_code == 201
                score, headers = {"player": "ana", "score": 1200}, {"Prefer": "respond-async"}
                response = client.post(f"{first_url}/v1/boards/arcade/scores", json=score, headers=headers)
                assert response.status_code == 202
                entry_url = f"{second_url}/v1/boards/arcade/players/ana"
                wait_until(
                    lambda: client.get(entry_url).json().get("score") == 1200, "the score on server 2", 60
                )
            child_processes = psutil.Process(stack.pid).children(recursive=True)
        finally:
            stack.send_signal(signal.SIGINT)
    assert stack.returncode == 0
    assert [
        process
        for process in child_processes
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ] == []
