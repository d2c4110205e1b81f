"""A Redis or Valkey server."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import redis

from stack.ports import HOST
from stack.programs import require_program
from stack.service import Command, Service
from stack.tls import get_certificates


class Redis(Service):
    """`stop` saves the data, and `kill` loses unsaved writes. `settings` are redis.conf directives."""

    def __init__(
        self,
        *,
        valkey: bool = False,
        tls: bool = False,
        password: str | None = None,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self.valkey = valkey
        self.tls = tls
        self.password = password
        self.settings = {
            "bind": HOST,
            "port": str(self.port),
            "dir": str(self.directory),
            # Any save point enables saving at shutdown. This interval is too long to affect a benchmark.
            "save": "86400 1",
            **({"requirepass": password, "masterauth": password} if password else {}),
            **(_build_tls_settings(self.port) if tls else {}),
            **(settings or {}),
        }

    @property
    def url(self) -> str:
        credentials = f":{quote(self.password, safe='')}@" if self.password else ""
        if self.tls:
            return f"rediss://{credentials}{self.address}?ssl_ca_certs={quote(str(get_certificates().authority))}"
        return f"redis://{credentials}{self.address}"

    def create_client(self) -> redis.Redis:
        """Returns a new client, which the caller must close."""
        return redis.Redis.from_url(self.url)

    def call(self, *command: str | bytes | int) -> Any:
        """Executes `command` and returns the raw RESP2 reply, with strings decoded."""
        with redis.Redis.from_url(self.url, decode_responses=True, protocol=2) as client:
            client.response_callbacks.clear()
            return client.execute_command(*command)

    def flush(self) -> None:
        self.call("FLUSHALL")

    def build_command(self) -> Command:
        arguments = [part for name, value in self.settings.items() for part in (f"--{name}", value)]
        return [require_program("valkey-server" if self.valkey else "redis-server"), *arguments]

    def is_ready(self) -> bool:
        try:
            return self.call("PING") == "PONG"
        except (redis.ConnectionError, redis.TimeoutError):
            return False


def _build_tls_settings(port: int) -> dict[str, str]:
    tls_files = get_certificates()
    return {
        "port": "0",
        "tls-port": str(port),
        "tls-ca-cert-file": str(tls_files.authority),
        "tls-cert-file": str(tls_files.certificate),
        "tls-key-file": str(tls_files.key),
        "tls-auth-clients": "no",
        "tls-cluster": "yes",
        "tls-replication": "yes",
    }
