"""`toprank backup` and `toprank restore`."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import click
from click.core import ParameterSource
from rich.console import Console

from toprank.cli.connect import with_client
from toprank.cli.settings import translate_errors, with_store_options
from toprank.client import Client
from toprank.client.exchange import build_path
from toprank.rules.times import format_time
from toprank.store import backup_file


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists, once the new backup is complete.")
@with_client()
def save_backup(client: Client, file: Path, force: bool) -> None:
    """Save everything that a running server holds, secrets included."""
    if file.exists() and not (force and file.is_file()):
        raise click.ClickException(
            f"{file} already exists: choose another name, or replace a file with --force"
        )
    with _translate_file_errors(file), client.stream("POST", build_path("backup"), {}) as response:
        header = _write_backup_file(response.iter_bytes(), file)
    click.echo(
        f"Saved the store as of {format_time(header.taken_at)} in {file} ({file.stat().st_size:,} bytes)."
    )


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@with_store_options
def restore_backup(file: Path, data: Path, store: str | None) -> None:
    """Fill a new data directory or an empty PostgreSQL database from a backup."""
    from toprank.engine.backends import create_store
    from toprank.store.backup import restore_from_backup

    if not file.is_file():
        raise click.ClickException(f"{file} must be a regular file, since it is checked before it is loaded")
    if store and click.get_current_context().get_parameter_source("data") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--data is given, and so is --store or TOPRANK_STORE: choose one")
    row_count = 0
    with (
        translate_errors(),
        _translate_file_errors(file),
        Console(stderr=True).status("Checking the file") as status,
    ):

        def on_progress(added_count: int) -> None:
            nonlocal row_count
            row_count += added_count
            status.update(f"{row_count:,} rows")

        header = asyncio.run(restore_from_backup(file, create_store(data, store), on_progress=on_progress))
    click.echo(
        f"Restored {row_count:,} rows, as of {format_time(header.taken_at)}, into "
        f"{'PostgreSQL' if store else data}."
    )


def _write_backup_file(chunks: Iterable[bytes], file: Path) -> backup_file.Header:
    """Writes a temporary file with mode 0600, and renames it to `file` after fsync and validation."""
    with NamedTemporaryFile(dir=file.parent, prefix=f".{file.name}.", delete=False) as temp_file:
        try:
            temp_file.writelines(chunks)
            temp_file.flush()
            os.fsync(temp_file)
            header = backup_file.verify_backup(Path(temp_file.name))
            Path(temp_file.name).replace(file)
        finally:
            Path(temp_file.name).unlink(missing_ok=True)
    directory_fd = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    finally:
        os.close(directory_fd)
    return header


@contextmanager
def _translate_file_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except backup_file.InvalidBackupError as error:
        raise click.ClickException(f"{file}: {error}") from None
    except OSError as error:
        raise click.ClickException(f"{file}: {error.strerror}") from None
