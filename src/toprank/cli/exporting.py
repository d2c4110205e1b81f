"""`toprank export`."""

import sys

import click

from toprank.cli.connect import with_client
from toprank.client import Client
from toprank.client.exchange import build_path

_READ_TIMEOUT_SECONDS = 600  # The server reads the entire view before it sends the first row.


@click.command("export")
@click.argument("board")
@click.option("--window", help="The board's first by default.")
@click.option("--period", help="current, previous, or a date or time inside it.")
@click.option("--segment", metavar="NAME:VALUE", help="Such as region:DE.")
@click.option("--revision", type=int, help="Fail if the closed period is at another revision.")
@click.option("--format", type=click.Choice(["csv", "jsonl"]), default="csv")
@click.option(
    "--top", type=click.IntRange(1), metavar="N", help="Only ranks up to N, with all who share them."
)
@click.option("--top-percent", metavar="P", help="Only the ranks within the best P percent.")
@with_client(timeout_seconds=_READ_TIMEOUT_SECONDS)
def export_ranking(client: Client, board: str, **query: object) -> None:
    """Write a snapshot of a ranking to standard output."""
    with client.stream("GET", build_path("boards", board, "export"), query) as response:
        try:
            sys.stdout.buffer.writelines(response.iter_bytes())
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise  # The reader, such as `head`, has exited. click handles this without a message.
        except OSError as error:
            raise click.ClickException(f"cannot write the export: {error.strerror}") from None
