"""Creates the `Client` for a command, and escapes untrusted text for the terminal."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from toprank.client import Client, ToprankError
from toprank.client.clients import DEFAULT_URL
from toprank.client.error import ConnectError, TlsError

Command = Callable[..., None]

# Control characters, Unicode line and paragraph separators, and bidirectional formatting characters.
_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def with_client(key_option: str = "--key", **client_options: Any) -> Callable[[Command], Command]:
    """Adds `--url` and the key's option, and passes a `Client` as the command's first argument."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--url",
            envvar="TOPRANK_URL",
            default=DEFAULT_URL,
            show_default=True,
            show_envvar=True,
            help="The server.",
        )
        @click.option(
            key_option, "api_key", metavar="KEY", envvar="TOPRANK_KEY", show_envvar=True, help="An API key."
        )
        @wraps(command)
        def run_with_client(url: str, api_key: str | None, **arguments: Any) -> None:
            try:
                with Client(url, api_key, **{"retries": 2, **client_options}) as client:
                    command(client, **arguments)
            except ToprankError as error:
                raise click.ClickException(
                    escape_control_characters(error.detail) + _get_hint(error, key_option)
                ) from None

        return run_with_client

    return decorate


def _get_hint(error: ToprankError, key_option: str) -> str:
    if isinstance(error, TlsError):
        return (
            "; check the URL's scheme and host, or set SSL_CERT_FILE to trust a private certificate authority"
        )
    if isinstance(error, ConnectError):
        return "; start it with `toprank serve`, or set TOPRANK_URL or --url"
    return f"; set TOPRANK_KEY or {key_option}" if error.code == "unauthorized" else ""


def escape_control_characters(text: str) -> str:
    """Replaces each character that a terminal would interpret with its backslash escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
