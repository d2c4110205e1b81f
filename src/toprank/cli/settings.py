"""The options that select the store, shared by the commands that open it directly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from toprank.problem import Problem, StartupError

F = TypeVar("F", bound=Callable[..., Any])


def env_option(flag: str, **options: Any) -> Callable[[F], F]:
    """Declares an option that an environment variable can also set, such as TOPRANK_DATA for `--data`."""
    variable_name = "TOPRANK_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable_name, show_envvar=True, **options)


def with_store_options(command: F) -> F:
    data = env_option(
        "--data", type=Path, default="./toprank-data", help="The directory of the SQLite store."
    )
    store = env_option("--store", metavar="URL", help="A postgresql:// URL, in place of SQLite.")
    return data(store(command))


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except (StartupError, Problem) as error:
        raise click.ClickException(str(error)) from None
