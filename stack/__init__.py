"""Real services for tests and benchmarks: on loopback, on free ports, in temporary directories."""

from stack.cluster import RedisCluster
from stack.kafka import Kafka
from stack.postgres import Postgres
from stack.programs import MissingDependencyError
from stack.redis import Redis
from stack.relay import Relay
from stack.service import Service
from stack.tls import get_certificates
from stack.toprank import Toprank

__all__ = [
    "Kafka",
    "MissingDependencyError",
    "Postgres",
    "Redis",
    "RedisCluster",
    "Relay",
    "Service",
    "Toprank",
    "get_certificates",
]
