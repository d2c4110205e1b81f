"""`toprank verify` and `toprank rebuild`."""

from collections.abc import Iterator, Sequence
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from toprank.cli.connect import escape_control_characters, with_client
from toprank.client import Client
from toprank.client.exchange import build_path


@click.command("verify")
@click.argument("boards", nargs=-1)
@click.option("--repair", is_flag=True, help="Recompute wrong standings, and rebuild a wrong index.")
@with_client()
def verify_boards(client: Client, boards: Sequence[str], repair: bool) -> None:
    """Compare history, standings and index, of some boards or all."""
    fault_count = 0
    for board, report in _run_board_action(client, boards, "verify", {"repair": repair}):
        fault_count += report["faults"]
        summary = f"{report['faults']:,} faults{', repaired' * repair}" if report["faults"] else "clean"
        click.echo(f"{board}: {summary}")
        for fault in report["examples"]:
            view = f"{fault['window']} {fault['segment']}".strip()
            click.echo(
                escape_control_characters(f"  the {fault['kind']} of {fault['player']!r} is wrong in {view}")
            )
    if fault_count and not repair:
        raise click.ClickException("faults were found; run `toprank verify --repair` to repair them")


@click.command("rebuild")
@click.argument("boards", nargs=-1)
@with_client()
def rebuild_index(client: Client, boards: Sequence[str]) -> None:
    """Rebuild the index from the standings, while the old one is still served."""
    for board, report in _run_board_action(client, boards, "rebuild", {}):
        click.echo(f"{board}: rebuilt from {report['rows']:,} standings")


def _run_board_action(
    client: Client, boards: Sequence[str], action: str, query: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each board's final report for `action`. Earlier reports update the progress display."""
    console = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description} shards"),
        MofNCompleteColumn(),
        TextColumn("{task.fields[rows]:,} rows"),
    )
    for board in boards or [board["name"] for board in client.boards()]:
        report: dict[str, Any] = {}
        with (
            client.stream("POST", build_path("boards", board, action), query) as response,
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            task = progress.add_task(board, rows=0)
            for line in response.iter_lines():
                report = msgspec.json.decode(line)
                if "code" in report:
                    raise click.ClickException(escape_control_characters(f"{board}: {report['detail']}"))
                progress.update(
                    task, completed=report["shards_done"], total=report["shards"], rows=report["rows"]
                )
        yield board, report
