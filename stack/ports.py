"""Free loopback ports."""

import os
import random
import socket

HOST = "127.0.0.1"

# Below the ephemeral port range, so that an outgoing connection cannot bind the port of a service that is
# restarting.
_PORT_RANGE = range(15_000, 32_000)
# For the same reason, each pytest-xdist worker uses a disjoint subset of the range.
_WORKER_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKER_PORTS = _PORT_RANGE[_WORKER_INDEX :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
_CANDIDATE_PORTS = iter(random.SystemRandom().sample(_WORKER_PORTS, len(_WORKER_PORTS)))


def find_free_port() -> int:
    """Returns an unbound port. Never returns the same port twice in one process."""
    for port in _CANDIDATE_PORTS:
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port is left")
