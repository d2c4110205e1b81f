"""`toprank top` and `toprank boards`."""

from collections.abc import Iterable
from contextlib import closing, suppress
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import click
from rich.console import Group
from rich.live import Live
from rich.table import Table

from toprank.cli.connect import with_client
from toprank.cli.tables import build_console, build_literal_text, build_table
from toprank.client import Client, Entry, Page
from toprank.client.responses import Json, Number
from toprank.rules import limits


@click.command("top")
@click.argument("board")
@click.option("--window", help="The board's first window by default.")
@click.option("--period", help="current, previous, or a date or time inside it.")
@click.option("--segment", metavar="NAME:VALUE", help="Only these players, such as region:DE.")
@click.option(
    "--limit", type=click.IntRange(1, limits.MAX_PAGE_ROWS), default=10, show_default=True, help="Rows."
)
@click.option("--around", metavar="PLAYER", help="Half the rows on either side of this player.")
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@with_client()
def show_top(
    client: Client, board: str, limit: int, around: str | None, period: str | None, watch: bool, **view: Any
) -> None:
    """Show a board's best players, or those around one."""
    if watch and period not in (None, "current"):
        raise click.UsageError("--watch follows the current period, so it takes no --period")
    definition, radius = client.board(board), min(limit // 2, limits.MAX_RADIUS)
    if watch:
        pages = (
            client.watch_top(board, limit, **view)
            if around is None
            else client.watch_around(board, around, radius, **view)
        )
        with suppress(KeyboardInterrupt), closing(pages):
            _show_live(_render_page(page, definition, around) for page in pages)
    else:
        page = (
            client.top(board, limit, period=period, **view)
            if around is None
            else client.around(board, around, radius, period=period, **view)
        )
        build_console().print(_render_page(page, definition, around))


@click.command("boards")
@with_client()
def list_boards(client: Client) -> None:
    """List the boards."""
    table = build_table(["board", "title", "operator", "order", "windows", "segments"])
    for board in client.boards():
        windows = [window if isinstance(window, str) else window["name"] for window in board["windows"]]
        cells = board["name"], board["title"] or "", board["operator"], board["order"]
        table.add_row(*map(build_literal_text, (*cells, ", ".join(windows), ", ".join(board["segments"]))))
    if table.row_count:
        build_console().print(table)
    else:
        click.echo("No boards yet.")


def format_score(score: Number, definition: Json) -> str:
    text = f"{Decimal(score):.{definition['decimals']}f}"
    if definition["format"] != "time":
        return text
    integer_part, point, fraction = text.removeprefix("-").partition(".")
    minutes, seconds = divmod(int(integer_part), 60)
    hours_and_minutes = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{'-' if score < 0 else ''}{hours_and_minutes}:{seconds:02}{point}{fraction}"


def _show_live(frames: Iterable[Group]) -> None:
    console = build_console()
    if not console.is_interactive:
        for frame in frames:
            console.print(frame, "")
        return
    with Live(console=console, auto_refresh=False) as live:
        for frame in frames:
            live.update(frame, refresh=True)


def _render_page(page: Page, definition: Json, around: str | None) -> Group:
    heading = build_literal_text(_format_heading(page, definition))
    heading.stylize("bold")
    if not page.entries:
        return Group(
            heading,
            build_literal_text("No scores yet." if around is None else f"{around} is not ranked yet."),
        )
    return Group(heading, build_entry_table(page.entries, definition, around))


def build_entry_table(entries: list[Entry], definition: Json, highlighted_player: str | None = None) -> Table:
    tiebreakers = [tiebreaker["name"] for tiebreaker in definition["tiebreakers"]]
    has_names = any(entry.name for entry in entries)
    table = build_table(
        ["rank", "player", *["name"] * has_names, "score", *tiebreakers, *definition["segments"]]
    )
    for column_index in (0, *range(2 + has_names, 3 + has_names + len(tiebreakers))):
        table.columns[column_index].justify = "right"
    for entry in entries:
        table.add_row(
            *map(build_literal_text, _format_entry_cells(entry, definition, has_names)),
            style="reverse" if entry.player == highlighted_player else None,
        )
    return table


def _format_entry_cells(entry: Entry, definition: Json, has_names: bool) -> Iterable[str]:
    yield from (str(entry.rank), entry.player, *[entry.name or ""] * has_names)
    yield format_score(entry.score, definition)
    yield from (f"{Decimal(value):f}" for value in entry.tiebreakers)
    yield from (entry.segments.get(name, "") for name in definition["segments"])


def _format_heading(page: Page, definition: Json) -> str:
    period = page.period
    start = (
        period.start and f"from {period.start.astimezone(ZoneInfo(definition['timezone'])):%Y-%m-%d %H:%M %Z}"
    )
    player_count_text = f"{page.total:,} player{'' if page.total == 1 else 's'}"
    parts = (
        definition["title"] or page.board,
        page.window,
        start,
        period.closed and "closed",
        page.segment,
        player_count_text,
        page.stale and "out of date",
    )
    return ", ".join(part for part in parts if part)
