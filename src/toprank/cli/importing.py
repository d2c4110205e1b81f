"""`toprank import`."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec
from click.core import ParameterSource
from rich.console import Console
from rich.progress import Progress

from toprank.cli.boards import build_entry_table
from toprank.cli.connect import escape_control_characters, with_client
from toprank.cli.tables import build_console
from toprank.client import Client, ToprankError
from toprank.ingest.files.column_mapping import parse_segment_option
from toprank.ingest.files.importer import BoardPlan, Importer, InvalidRowsError
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.sender import ImportCounts
from toprank.ingest.files.sources import REDIS_SCHEMES
from toprank.ingest.files.table import FileImportError, format_names, pluralize
from toprank.problem import Problem, quote_value
from toprank.rules import limits


def _parse_lines(_context: click.Context, _option: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"([1-9]\d{0,14})-(\d{1,15})?", text)
    if not match or not (lines := range(int(match[1]), int(match[2] or 10**15) + 1)):
        raise click.BadParameter(f"expected FIRST-LAST or FIRST-, such as 1-20, got {quote_value(text)}")
    return lines


def _check_encoding(_context: click.Context, _option: click.Parameter, encoding: str) -> str:
    try:
        "".encode(encoding)
    except LookupError as error:
        raise click.BadParameter(str(error)) from None
    return encoding


def _check_segments(
    _context: click.Context, _option: click.Parameter, segments: tuple[str, ...]
) -> tuple[str, ...]:
    names = [parse_segment_option(text)[0] for text in segments]
    for name in names:
        if names.count(name) > 1:
            raise click.BadParameter(f"the segment {name!r} is given more than once")
    return segments


@click.command("import", context_settings={"show_default": False})
@click.argument("board")
@click.argument("source", metavar="FILE")
@click.option(
    "--player",
    "players",
    metavar="COL",
    multiple=True,
    default=["player"],
    help="Player ids. Repeat it to join columns.  [default: player]",
)
@click.option("--player-prefix", metavar="TEXT", default="", help="Put this before every player id.")
@click.option(
    "--score", metavar="COL", default="score", show_default=True, help="Numbers, or times like 1:23.456."
)
@click.option("--count", is_flag=True, help="Score 1 for each row, on a sum board.")
@click.option(
    "--tiebreaker",
    "tiebreakers",
    metavar="COL[:asc]",
    multiple=True,
    help="Repeat it for each of the board's tiebreakers.",
)
@click.option(
    "--segment",
    "segments",
    metavar="NAME=COL",
    multiple=True,
    callback=_check_segments,
    help="A segment's values.",
)
@click.option("--id", metavar="COL", help="Submission ids.  [default: the file's hash and the line]")
@click.option("--at", metavar="COL", help="When each was played; '' for none.  [default: at, if present]")
@click.option("--name", metavar="COL", help="Players' names; '' for none.  [default: name, if present]")
@click.option(
    "--position", metavar="COL", help="Published ranks to check; '' for none.  [default: pos or rank]"
)
@click.option("--board-column", metavar="COL", help="Import into BOARD-VALUE, for each of its values.")
@click.option(
    "--dry-run", is_flag=True, help="Show the columns, the board and its first ranks; change nothing."
)
@click.option("--only-window", "only_windows", metavar="W", multiple=True, help="Count only in this window.")
@click.option("--backfill", is_flag=True, help="Also write into closed periods. Needs an admin key.")
@click.option("--skip-bad", is_flag=True, help="Import the good rows, and list the others.")
@click.option("--rename", is_flag=True, help="Let the file change players' names.")
@click.option("--segment-changes", is_flag=True, help="Let most players have several values of a segment.")
@click.option(
    "--repeats",
    type=click.Choice(["replace", "skip", "count"]),
    help="What to do if the file mostly repeats an earlier import.",
)
@click.option(
    "--encoding", default=ImportOptions.encoding, callback=_check_encoding, help="UTF-8 by default."
)
@click.option("--decimal-mark", type=click.Choice(["point", "comma"]), help="How to read 1,234 and 1.234.")
@click.option(
    "--date-order",
    type=click.Choice(["day-first", "month-first", "year-first"]),
    help="How to read 03/04/2026.",
)
@click.option("--plus", type=click.Choice(["gap", "sign"]), help="Whether +1.5 is a gap to the leader.")
@click.option(
    "--header/--no-header", default=None, help="Without a header, the columns are named 1, 2 and so on."
)
@click.option("--lines", metavar="FIRST-LAST", callback=_parse_lines, help="Read only these lines, or rows.")
@click.option("--merge-tables", is_flag=True, help="Rank all of the file's tables together.")
@click.option("--array", metavar="PATH", help="The JSON document's array, if several fit.")
@click.option("--sheet", help="The workbook's sheet, if several fit.")
@click.option("--key", help="The sorted set, if FILE is a redis:// URL.")
@click.option("--verbatim", is_flag=True, help="Take cells as they are, even if they look damaged.")
@click.option("--create", is_flag=True, help="Make a board that fits the file, unless it exists.")
@click.option(
    "--operator", type=click.Choice(["best", "sum", "latest"]), help="Of a new board.  [default: best]"
)
@click.option("--order", type=click.Choice(["desc", "asc"]), help="Of a new board.  [default: asc for times]")
@click.option(
    "--ties", type=click.Choice(["earliest", "shared"]), help="Of a new board.  [default: earliest]"
)
@click.option(
    "--decimals", type=click.IntRange(0, limits.MAX_DECIMALS), help="Of a new board.  [default: as needed]"
)
@click.option("--timezone", help="Of a new board.  [default: UTC]")
@with_client("--api-key", retries=8, timeout_seconds=120)
def import_scores(client: Client, board: str, source: str, dry_run: bool, **option_values: Any) -> None:
    """Import scores from CSV, TSV, JSON, JSON Lines or xlsx, or from a Redis sorted set.

    FILE may be - for standard input. Every row is checked before any is sent, and running the same import
    again counts nothing twice.
    """
    options = ImportOptions(**option_values)
    if source.startswith(REDIS_SCHEMES) != (options.key is not None):
        raise click.UsageError("--key and a redis:// URL go together. For an API key, use --api-key.")
    if options.count and click.get_current_context().get_parameter_source("score") != ParameterSource.DEFAULT:
        raise click.UsageError("--count scores 1 for each row, so it takes no --score.")
    if options.key is None and source != "-" and not os.path.exists(source):  # noqa: PTH110 (never raises)
        hint = "; the board comes first, then the file" if os.path.isfile(board) else ""  # noqa: PTH113
        raise click.ClickException(f"the file {source!r} does not exist{hint}")
    try:
        with Importer(client, options) as importer:
            with _show_progress("Checking") as on_progress:
                import_plan = importer.build_plan(board, source, on_progress)
            for description in dict.fromkeys(map(_describe_columns, import_plan.boards)):
                _print_warning(description)
            if import_plan.warning:
                _print_warning(f"Warning: {import_plan.warning}.")
            rejected_count = 0
            for plan in import_plan.boards:
                for warning in plan.warnings:
                    _print_warning(f"Warning for {plan.name}: {warning}.")
                if dry_run:
                    _show_preview(importer, plan)
                else:
                    rejected_count += _run_plan(importer, plan, options).rejected
    except (FileImportError, Problem) as error:
        if isinstance(error, InvalidRowsError) and len(error.errors) > 1:
            for message in error.errors:
                _print_warning(message)
        raise click.ClickException(escape_control_characters(str(error))) from None
    if dry_run:
        click.echo("Nothing was changed, because of --dry-run.")
    if rejected_count:
        raise click.exceptions.Exit(1)


def _describe_columns(plan: BoardPlan) -> str:
    parts = [
        field_name if [field_name] == columns else f"{field_name} from {' and '.join(map(repr, columns))}"
        for field_name, columns in plan.reader.mapping.get_columns_by_field().items()
    ]
    unused_names = format_names(plan.reader.mapping.get_unused_columns())
    return f"Columns: {', '.join(parts)}." + (f" Not used: {unused_names}." if unused_names else "")


def _show_preview(importer: Importer, plan: BoardPlan) -> None:
    if plan.new_board_rules:
        click.echo(f"Would create {plan.name}: {json.dumps(plan.new_board_rules)}")
    _print_summary(plan, plan.expected_counts, "to import")
    click.echo("The first ranks of this file's rows alone:")
    build_console().print(
        build_entry_table(importer.preview_ranks(plan), msgspec.to_builtins(plan.definition))
    )


def _run_plan(importer: Importer, plan: BoardPlan, options: ImportOptions) -> ImportCounts:
    if plan.new_board_rules:
        importer.create_board(plan)
        click.echo(f"Created {plan.name}: {json.dumps(plan.new_board_rules)}")
    try:
        with _show_progress("Sending") as on_progress:
            counts = importer.run(plan, on_progress, _print_warning)
    except (ToprankError, KeyboardInterrupt):
        _print_warning("The import stopped. Run it again to resume: nothing is counted twice.")
        raise
    _print_summary(plan, counts, "imported")
    for window, count in counts.missed.items():
        click.echo(f"{count:,} did not count in {window}, which has no open period for their time.")
    if counts.missed and not options.backfill:
        action = "import only them, without --id," if options.id else "run the import again"
        click.echo(
            f"Closed periods needed --backfill. To add those rows now, {action} "
            "with --backfill and --only-window, for one window at a time."
        )
    return counts


def _print_summary(plan: BoardPlan, counts: ImportCounts, accepted_label: str) -> None:
    counts_by_label = {
        "already there": counts.duplicates,
        "held for review": counts.held,
        "still voided": counts.voided,
        "skipped": counts.skipped,
        "refused by the server": counts.rejected,
        "of an earlier import voided": counts.replaced,
        "restored": counts.restored,
    }
    details = "".join(f", {count:,} {label}" for label, count in counts_by_label.items() if count)
    click.echo(f"{plan.name}: {counts.accepted:,} {accepted_label}{details}.")
    players = plan.players
    summary = f"{pluralize(players.row_count, 'row')} made {pluralize(players.player_count, 'player')}."
    if players.multi_row_player_count:
        examples = ", ".join(
            f"{quote_value(player)} has {count:,} rows" for player, count in players.examples
        )
        unlisted_count = players.multi_row_player_count - len(players.examples)
        summary += f" {examples}{f', and {unlisted_count:,} more have several' if unlisted_count else ''}."
        summary += " If different people share an id, import into a new board, and repeat --player."
    click.echo(escape_control_characters(summary))


@contextmanager
def _show_progress(label: str) -> Iterator[Callable[[float], None]]:
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task(label, total=None)
        yield lambda fraction: progress.update(task, total=1, completed=fraction)


def _print_warning(message: str) -> None:
    click.echo(escape_control_characters(message), file=sys.stderr)
