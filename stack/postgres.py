"""A PostgreSQL server."""

import os
import pwd
import shutil
import signal
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stack.ports import HOST
from stack.programs import MissingDependencyError, require_program
from stack.service import Command, Service, run_command
from stack.tls import get_certificates

USER = "toprank"


class Postgres(Service):
    """Commits are synced to disk. `settings` are postgresql.conf parameters."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for clients to disconnect.

    def __init__(self, settings: Mapping[str, str] | None = None, *, tls: bool = False) -> None:
        super().__init__()
        self.settings = {
            "listen_addresses": HOST,
            "port": str(self.port),
            "unix_socket_directories": "",
            "fsync": "on",
            "synchronous_commit": "on",
            "max_connections": "200",
            **(self._install_certificates() if tls else {}),
            **(settings or {}),
        }

    @property
    def url(self) -> str:
        return self._build_url("postgres")

    def create_database(self) -> str:
        """Creates an empty database and returns its URL."""
        name = f"toprank_{uuid.uuid4().hex}"
        run_command([_find_tool("createdb"), "--maintenance-db", self.url, name])
        return self._build_url(name)

    def build_command(self) -> Command:
        data_directory = self.directory / "data"
        if not data_directory.exists():
            self._initialize_data_directory(data_directory)
        return [
            _find_tool("postgres"),
            "-D",
            data_directory,
            *(f"--{name}={value}" for name, value in self.settings.items()),
        ]

    def get_popen_options(self) -> dict[str, Any]:
        if os.geteuid() != 0:
            return {}
        # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": self.directory}

    def is_ready(self) -> bool:
        return subprocess.run([_find_tool("pg_isready"), "--quiet", "--dbname", self.url]).returncode == 0

    def _install_certificates(self) -> dict[str, str]:
        """Returns the TLS settings. The files are copied because the server's user must own the key."""
        settings, options = {"ssl": "on"}, self.get_popen_options()
        for name, source in zip(
            ("ssl_ca_file", "ssl_cert_file", "ssl_key_file"), get_certificates(), strict=True
        ):
            settings[name] = str(shutil.copy(source, self.directory))
            os.chown(settings[name], options.get("user", -1), options.get("group", -1))
        return settings

    def _initialize_data_directory(self, data_directory: Path) -> None:
        options = self.get_popen_options()
        if "user" in options:
            os.chown(self.directory, options["user"], options["group"])
        initdb = [_find_tool("initdb"), "--pgdata", data_directory, "--username", USER, "--auth=trust"]
        try:
            run_command([*initdb, "--encoding=UTF8", "--locale=C", "--no-sync"], **options)
        except PermissionError as error:
            raise MissingDependencyError(
                f"PostgreSQL does not run as root, and the user nobody cannot access {error.filename}: "
                "install Debian's postgresql, or set XDG_CACHE_HOME and TMPDIR to world-readable directories"
            ) from error

    def _build_url(self, database: str) -> str:
        return f"postgresql://{USER}@{self.address}/{database}"


def _find_tool(name: str) -> Path:
    """Looks in the directory of the server executable, so that the versions match."""
    return require_program("postgres").resolve().with_name(name)
