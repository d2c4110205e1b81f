"""Finds the programs that services need, and installs missing ones if a package manager is usable."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "toprank-stack"
INSTALL_TIMEOUT_SECONDS = 900


class MissingDependencyError(Exception):
    """A dependency is missing and could not be installed. The message says how to install it."""


class PackageNames(NamedTuple):
    debian: str
    conda_forge: str | None


PACKAGES = {
    "chromium": PackageNames("chromium", None),
    "java": PackageNames("default-jre-headless", "openjdk"),
    "mvn": PackageNames("maven", "maven"),
    "node": PackageNames("nodejs", "nodejs"),
    "openssl": PackageNames("openssl", "openssl"),
    "pgbouncer": PackageNames("pgbouncer", "pgbouncer"),
    "postgres": PackageNames("postgresql", "postgresql"),
    "redis-server": PackageNames("redis-server", "redis-server"),
    "valkey-server": PackageNames("valkey-server", "valkey-server"),
    "wrk": PackageNames("wrk", "wrk"),
}


@cache
def require_program(name: str) -> Path:
    """Returns the path of `name`, a key of PACKAGES. Installs the program if it is missing."""
    failure = None
    # The lookup needs the lock too: another process may have partially installed the program.
    with create_install_lock():
        for commands in _list_installers(name):
            if not _find_executable(name):
                failure = run_install_commands(commands)
    if path := _find_executable(name):
        return path
    packages = PACKAGES[name]
    raise MissingDependencyError(
        f"{name} is not on PATH: install Debian's {packages.debian}"
        + (f" or conda-forge's {packages.conda_forge}" if packages.conda_forge else "")
        + (f" ({failure})" if failure else "")
    )


def create_install_lock() -> FileLock:
    """Concurrent test runs share CACHE_DIRECTORY, so the lock serializes their installations."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return FileLock(CACHE_DIRECTORY / "install.lock")


def run_install_commands(commands: Sequence[Sequence[str]], **env: str) -> str | None:
    """Runs `commands` until one fails. Returns the error message, or None if all succeed."""
    log_path = CACHE_DIRECTORY / "install.log"
    for command in commands:
        print("stack:", *command, file=sys.stderr)
        with log_path.open("ab") as output:
            try:
                subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env={**os.environ, "DEBIAN_FRONTEND": "noninteractive", **env},
                    timeout=INSTALL_TIMEOUT_SECONDS,
                    check=True,
                )
            except subprocess.SubprocessError:
                return f"{Path(command[0]).name} failed: see {log_path}"
    return None


def _find_executable(name: str) -> Path | None:
    # Debian keeps PostgreSQL's server programs off PATH, in a directory per version.
    postgres_directories = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    directories = [*os.get_exec_path(), *postgres_directories, CACHE_DIRECTORY / name / "bin"]
    path = shutil.which(name, path=os.pathsep.join(map(str, directories)))
    return Path(path) if path else None


def _list_installers(name: str) -> list[list[list[str]]]:
    """Returns the available installation methods in order of preference, each as a list of commands."""
    debian, conda_forge = PACKAGES[name]
    installers = []
    if os.geteuid() == 0 and shutil.which("apt-get"):
        installers.append(
            [["apt-get", "update"], ["apt-get", "install", "--yes", "--no-install-recommends", debian]]
        )
    if conda_forge and shutil.which("micromamba"):
        create_command = ["micromamba", "create", "--yes", "--prefix", str(CACHE_DIRECTORY / name)]
        installers.append([[*create_command, "--override-channels", "--channel", "conda-forge", conda_forge]])
    return installers
