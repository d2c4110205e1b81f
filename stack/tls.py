"""A temporary certificate authority, and a loopback certificate that it signs."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

from stack.ports import HOST
from stack.processes import get_watchdog
from stack.programs import require_program
from stack.service import run_command


class Certificates(NamedTuple):
    authority: Path
    certificate: Path
    key: Path


@cache
def get_certificates() -> Certificates:
    """Cached for the life of the process, so that the nodes of a cluster trust each other."""
    directory = get_watchdog().create_directory("certificates")
    authority, authority_key = _issue_certificate(
        directory, "authority", "-addext", "keyUsage=critical,keyCertSign"
    )
    certificate, key = _issue_certificate(
        directory,
        "localhost",
        *("-CA", authority, "-CAkey", authority_key),
        *("-addext", "basicConstraints=critical,CA:FALSE"),
        *("-addext", f"subjectAltName=IP:{HOST},DNS:localhost"),
    )
    return Certificates(authority, certificate, key)


def _issue_certificate(directory: Path, name: str, *options: str | Path) -> tuple[Path, Path]:
    certificate, key = directory / f"{name}.crt", directory / f"{name}.key"
    request = [require_program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-noenc", "-days", "7"]
    run_command([*request, "-subj", f"/CN={name}", "-out", certificate, "-keyout", key, *options])
    return certificate, key
