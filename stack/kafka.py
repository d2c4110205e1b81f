"""An Apache Kafka broker that is its own KRaft controller."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from stack.ports import HOST, find_free_port
from stack.programs import (
    CACHE_DIRECTORY,
    MissingDependencyError,
    create_install_lock,
    require_program,
    run_install_commands,
)
from stack.service import Command, Service, run_command
from stack.tls import get_certificates

POM_PATH = Path(__file__).with_name("kafka-pom.xml")
COPY_JARS_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
CLUSTER_ID = "dG9wcmFuay1zdGFjay0wMQ"  # any 16 bytes, in base64
STARTED_LOG_MESSAGE = "Kafka Server started"


class Kafka(Service):
    """`url` is the HOST:PORT of a plaintext listener. `settings` go into server.properties.

    With `sasl_ssl`, a second listener at `secure_url` accepts `username` and `password` by SASL PLAIN.
    Its certificate is signed by `get_certificates().authority`. `create_broker` adds brokers to the cluster.
    """

    start_timeout_seconds = 120.0
    username = "toprank"

    def __init__(self, *, sasl_ssl: bool = False, settings: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self.password = secrets.token_hex(16)
        self.secure_url = f"{HOST}:{find_free_port()}" if sasl_ssl else None
        controller = f"{HOST}:{find_free_port()}"
        listeners = {"PLAINTEXT": self.url, "CONTROLLER": controller, "SASL_SSL": self.secure_url}
        self.settings = {
            "process.roles": "broker,controller",
            "node.id": "1",
            "listeners": ",".join(f"{name}://{address}" for name, address in listeners.items() if address),
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.bootstrap.servers": controller,
            "log.dirs": str(self.directory / "data"),
            "offsets.topic.replication.factor": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            # These settings reduce memory use, and speed up group rebalances and recovery after a kill.
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.num.partitions": "1",
            "log.cleaner.dedupe.buffer.size": str(8 << 20),
            "group.initial.rebalance.delay.ms": "0",
            "broker.heartbeat.interval.ms": "500",
            "broker.session.timeout.ms": "4000",
            **(self._build_sasl_ssl_settings() if sasl_ssl else {}),
            **(settings or {}),
        }
        self._previous_start_count = 0

    @property
    def url(self) -> str:
        return self.address

    def create_broker(self, node_id: int) -> "Kafka":
        """Returns an unstarted broker that uses this one as its controller."""
        quorum_setting = "controller.quorum.bootstrap.servers"
        broker = Kafka(
            settings={
                "process.roles": "broker",
                "node.id": str(node_id),
                quorum_setting: self.settings[quorum_setting],
            }
        )
        broker.settings["listeners"] = f"PLAINTEXT://{broker.url}"
        return broker

    def set_port(self, port: int) -> None:
        """Changes the port of the plaintext listener. Takes effect at the next start."""
        self.settings["listeners"] = self.settings["listeners"].replace(self.url, f"{HOST}:{port}")
        self.port = port

    def build_command(self) -> Command:
        java = [require_program("java"), "-Xmx384m", "-XX:+UseSerialGC", "-cp", require_jars() / "*"]
        properties = self.directory / "server.properties"
        properties.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        if not Path(self.settings["log.dirs"]).exists():
            is_controller = "controller" in self.settings["process.roles"]
            run_command(
                [
                    *java,
                    "kafka.tools.StorageTool",
                    "format",
                    "--standalone" if is_controller else "--no-initial-controllers",
                    "-t",
                    CLUSTER_ID,
                    "-c",
                    properties,
                ]
            )
        self._previous_start_count = self.read_output().count(STARTED_LOG_MESSAGE)
        return [*java, "kafka.Kafka", properties]

    def is_ready(self) -> bool:
        # The port opens before the controller unfences the broker.
        return self.read_output().count(STARTED_LOG_MESSAGE) > self._previous_start_count

    def close(self) -> None:
        self.kill()  # A clean shutdown is slow, and the data is deleted anyway.
        super().close()

    def _build_sasl_ssl_settings(self) -> dict[str, str]:
        tls_files = get_certificates()
        keystore = self.directory / "keystore.pem"
        keystore.write_text(tls_files.key.read_text() + tls_files.certificate.read_text())
        login_module = "org.apache.kafka.common.security.plain.PlainLoginModule"
        return {
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": str(keystore),
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": (
                f'{login_module} required user_{self.username}="{self.password}";'
            ),
        }


def require_jars() -> Path:
    """Returns the directory of the broker's jars. Downloads them once for each version of the POM."""
    directory = CACHE_DIRECTORY / f"kafka-{hashlib.sha256(POM_PATH.read_bytes()).hexdigest()[:12]}"
    if directory.exists():
        return directory
    # Maven uses the same Java as the broker, which may not be on PATH.
    maven, java_directory = require_program("mvn"), require_program("java").parent
    with create_install_lock():
        if not directory.exists():
            partial_directory = directory.with_suffix(".partial")
            partial_directory.mkdir(exist_ok=True)
            pom = shutil.copy(POM_PATH, partial_directory / "pom.xml")  # Maven writes to the POM's directory.
            command = [
                str(maven),
                "--batch-mode",
                f"--file={pom}",
                COPY_JARS_GOAL,
                f"-DoutputDirectory={partial_directory}",
            ]
            if failure := run_install_commands(
                [command], PATH=os.pathsep.join([str(java_directory), *os.get_exec_path()])
            ):
                raise MissingDependencyError(
                    f"Kafka's jars need Java 17 and a Maven that reaches a repository ({failure})"
                )
            partial_directory.rename(directory)
    return directory
