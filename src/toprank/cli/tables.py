"""Terminal tables that display untrusted text."""

import sys
from collections.abc import Sequence
from io import TextIOWrapper

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from toprank.cli.connect import escape_control_characters


def build_table(headers: Sequence[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(build_literal_text(header), overflow="fold")
    return table


def build_literal_text(text: str) -> Text:
    # Rich interprets markup and :emoji: codes in a `str`, but not in a `Text`.
    return Text(escape_control_characters(text))


def build_console() -> Console:
    if isinstance(sys.stdout, TextIOWrapper):
        # The locale's encoding may be unable to encode a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # Do not wrap ids and scores when the output is a pipe.
    return console
