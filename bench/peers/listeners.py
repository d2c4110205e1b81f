"""Finds the processes of a server that the benchmark did not start, to measure their resource usage."""

from collections.abc import Callable
from urllib.parse import urlsplit

import psutil

from bench.workloads import CheckFailedError
from stack.processes import list_process_tree


def create_pid_lister(url: str) -> Callable[[], list[int]]:
    port = urlsplit(url).port
    for connection in psutil.net_connections("tcp"):
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port and connection.pid:
            root = psutil.Process(connection.pid)
            return lambda root=root: [process.pid for process in list_process_tree(root)]
    raise CheckFailedError(f"no process visible to this user listens on port {port}")
