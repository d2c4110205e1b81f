"""Options that the table and the scenarios share."""

from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from bench.release import CACHE_DIRECTORY
from bench.system import VERIFY_SAMPLE_SIZE
from bench.systems import EMBEDDED_SYSTEM_NAMES, ServerOptions

Decorator = Callable[[Any], Any]


def player_count_option(default: int = 1_000_000, help: str | None = None) -> Decorator:
    return click.option(
        "--players", "player_count", default=default, type=click.IntRange(VERIFY_SAMPLE_SIZE), help=help
    )


def positive_int_option(flag: str, name: str, default: int, help: str | None = None) -> Decorator:
    return click.option(flag, name, default=default, type=click.IntRange(1), help=help)


def name_list_option(flag: str, name: str, choices: Iterable[str], default: str | None = None) -> Decorator:
    choice = click.Choice(list(choices))

    def parse_names(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
        return [choice.convert(item, parameter, context) for item in dict.fromkeys(text.split(",")) if item]

    all_choices = ",".join(choice.choices)
    return click.option(
        flag, name, default=default or all_choices, callback=parse_names, help=f"A subset of {all_choices}."
    )


def loopback_url_option(flag: str, name: str, help: str, required: bool = False) -> Decorator:
    def validate_url(context: click.Context, parameter: click.Parameter, url: str | None) -> str | None:
        if url and (
            urlsplit(url).hostname not in ("127.0.0.1", "localhost", "::1") or not urlsplit(url).port
        ):
            raise click.BadParameter("must name a port on loopback, so that its CPU time can be measured")
        return url and url.rstrip("/")

    return click.option(flag, name, metavar="URL", callback=validate_url, help=help, required=required)


def nakama_options(required: bool) -> Decorator:
    url_option = loopback_url_option(
        "--nakama", "nakama_url", "The URL of a running Nakama: see bench/peers/nakama.py.", required
    )
    database_option = loopback_url_option(
        "--nakama-database",
        "nakama_database_url",
        "Nakama's PostgreSQL, whose records are replaced.",
        required,
    )
    restart_option = click.option(
        "--nakama-restart",
        "nakama_restart_command",
        metavar="COMMAND",
        required=required,
        help="Restarts Nakama, so that it loads the new records.",
    )
    return lambda command: url_option(database_option(restart_option(command)))


cache_directory_option = click.option(
    "--cache",
    "cache_directory",
    default=CACHE_DIRECTORY,
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory that keeps seeded stores for later runs. Safe to delete.",
)


def with_server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds `--cache` and `--workers`, and passes them to `command` as `server_options`."""

    @cache_directory_option
    @click.option(
        "--workers",
        "worker_count",
        type=click.IntRange(1),
        help="`toprank serve --workers` for the current code. By default, the server decides.",
    )
    @wraps(command)
    def run_command(cache_directory: Path, worker_count: int | None, **options: Any) -> None:
        command(server_options=ServerOptions(cache_directory, worker_count), **options)

    return run_command


round_count_option = positive_int_option("--rounds", "round_count", 3, "Rounds per workload and system.")
round_seconds_option = positive_int_option("--seconds", "round_seconds", 5, "The duration of a round.")
embedded_systems_option = name_list_option("--systems", "system_names", EMBEDDED_SYSTEM_NAMES)
