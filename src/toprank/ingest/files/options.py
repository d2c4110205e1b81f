"""The import's options. Each field corresponds to the `toprank import` option of the same name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ImportOptions:
    players: Sequence[str] = ("player",)
    player_prefix: str = ""
    score: str = "score"
    count: bool = False
    tiebreakers: Sequence[str] = ()
    segments: Sequence[str] = ()
    id: str | None = None
    at: str | None = None
    name: str | None = None
    position: str | None = None
    board_column: str | None = None

    only_windows: Sequence[str] = ()
    backfill: bool = False
    skip_bad: bool = False
    rename: bool = False
    segment_changes: bool = False
    repeats: Literal["replace", "skip", "count"] | None = None

    encoding: str = "utf-8-sig"
    decimal_mark: str | None = None
    date_order: str | None = None
    plus: str | None = None
    header: bool | None = None
    lines: range | None = None
    merge_tables: bool = False
    sheet: str | None = None
    array: str | None = None
    key: str | None = None
    verbatim: bool = False

    create: bool = False
    operator: str | None = None
    order: str | None = None
    ties: str | None = None
    decimals: int | None = None
    timezone: str | None = None

    @property
    def required_columns(self) -> list[str]:
        """The column names that identify a header, a sheet or a JSON array as the table to import."""
        return [*self.players] if self.count else [*self.players, self.score]
