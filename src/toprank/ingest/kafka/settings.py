"""Kafka connection and authentication settings. This module does not import aiokafka."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toprank.problem import StartupError


@dataclass(frozen=True)
class KafkaSettings:
    servers: str
    """A comma-separated list of HOST:PORT."""
    prefix: str = "toprank"
    """The prefix of the topic names and the consumer group id."""
    partitions: int = 12
    tls: bool = False
    ca: Path | None = None
    certificate: Path | None = None
    """A PEM file with a client certificate and its key."""
    mechanism: str = "PLAIN"
    username: str | None = None
    password: str | None = field(default=None, repr=False)

    @property
    def topic(self) -> str:
        return f"{self.prefix}.scores"

    @property
    def rejected_topic(self) -> str:
        return f"{self.topic}.rejected"

    def get_group_id(self, restored_epoch: str | None) -> str:
        """A restored store lacks messages that the original's group has consumed, so it needs its own."""
        return f"{self.prefix}.{restored_epoch}" if restored_epoch else self.prefix

    def build_client_options(self) -> dict[str, Any]:
        servers = [server.strip() for server in self.servers.split(",")]
        if any(
            "/" in server or "@" in server or not server.rpartition(":")[2].isdigit() for server in servers
        ):
            raise StartupError("--kafka must be a comma-separated list of HOST:PORT")
        if bool(self.username) != bool(self.password):
            raise StartupError("--kafka-username and TOPRANK_KAFKA_PASSWORD must be set together")
        options: dict[str, Any] = {
            "bootstrap_servers": servers,
            "client_id": "toprank",
            "request_timeout_ms": 10_000,
        }
        protocol = "PLAINTEXT"
        if self.tls or self.ca or self.certificate:
            protocol, options["ssl_context"] = "SSL", self._create_tls_context()
        if self.username:
            protocol = f"SASL_{protocol}"
            options.update(
                sasl_mechanism=self.mechanism,
                sasl_plain_username=self.username,
                sasl_plain_password=self.password,
            )
        return {**options, "security_protocol": protocol}

    def _create_tls_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca)
            if self.certificate:
                context.load_cert_chain(self.certificate)
        except OSError as error:
            raise StartupError(f"cannot read --kafka-ca or --kafka-certificate: {error}") from None
        return context
