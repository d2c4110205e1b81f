"""Maps a table's columns to the fields of a submission."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError, Table, format_names, normalize_column_name
from toprank.problem import quote_value
from toprank.rules.definition import Definition

_POSITION_COLUMN_NAME = re.compile(
    r"(?:(?:fin|finish|finishing|final|overall) ?)?(?:position|pos|rank|ranking|place|pl)\.?"
    r"|overall|rk|platz|rang"
)


@dataclass(frozen=True)
class ColumnMapping:
    players: list[str]
    score: str | None
    """If None, each row scores 1."""
    tiebreakers: list[str | None]
    """In the order of the board's tiebreakers. None adds zero on a sum board."""
    segments: dict[str, str]
    id: str | None
    at: str | None
    name: str | None
    metadata: str | None
    position: str | None
    """The column of published ranks, against which the board's order is checked."""
    board: str | None
    columns: list[str]
    """All columns of the table, including the unused ones."""

    def get_columns_by_field(self) -> dict[str, list[str]]:
        """Returns the used columns, keyed by the field that they are mapped to."""
        columns_by_field = {
            "score": self.score,
            **{f"tiebreaker {number}": column for number, column in enumerate(self.tiebreakers, 1)},
            **{f"segment {name}": column for name, column in self.segments.items()},
            **{
                field_name: getattr(self, field_name)
                for field_name in ("id", "at", "name", "metadata", "board", "position")
            },
        }
        return {"player": self.players} | {
            field_name: [column] for field_name, column in columns_by_field.items() if column
        }

    def get_unused_columns(self) -> list[str]:
        used_columns = {column for columns in self.get_columns_by_field().values() for column in columns}
        return [column for column in self.columns if column not in used_columns]


def build_column_mapping(table: Table, definition: Definition, options: ImportOptions) -> ColumnMapping:
    """A field that no option maps defaults to the column with the same name, if there is one."""

    def find_optional_column(requested: str | None, default: str | None) -> str | None:
        if requested is None:
            return default and table.find_column(default)
        return table.require_column(requested) if requested else None

    requested_segments = dict(map(parse_segment_option, options.segments))
    if unknown_names := [name for name in requested_segments if name not in definition.segments]:
        board_segments = format_names(definition.segments) or "none"
        raise FileImportError(
            f"--segment names {quote_value(unknown_names[0])}, but the board's segments are: {board_segments}"
        )
    segments = {
        name: table.find_column(f"segments.{requested_segments.get(name, name)}")
        or find_optional_column(requested_segments.get(name), name)
        for name in definition.segments
    }
    mapping = ColumnMapping(
        list(map(table.require_column, options.players)),
        None if options.count else table.require_column(options.score),
        _map_tiebreakers(
            table, definition, [parse_tiebreaker_option(text)[0] for text in options.tiebreakers]
        ),
        {name: column for name, column in segments.items() if column},
        find_optional_column(options.id, None),
        find_optional_column(options.at, "at"),
        find_optional_column(
            options.name, None if "name" in map(normalize_column_name, options.players) else "name"
        ),
        "metadata" if table.has_metadata and "metadata" in table.columns else None,
        find_optional_column(options.position, None),
        find_optional_column(options.board_column, None),
        list(table.columns),
    )
    if options.position is not None or options.count:
        return mapping
    # The score column can itself be the position column, in which case a wrong order is most likely.
    columns = (*mapping.get_unused_columns(), mapping.score or "")
    position_columns = (
        column for column in columns if _POSITION_COLUMN_NAME.fullmatch(normalize_column_name(column))
    )
    return replace(mapping, position=next(position_columns, None))


def list_named_columns(options: ImportOptions) -> list[str]:
    return [
        *options.required_columns,
        *(parse_tiebreaker_option(text)[0] for text in options.tiebreakers),
        *(parse_segment_option(text)[1] for text in options.segments),
        *filter(None, (options.id, options.at, options.name, options.position, options.board_column)),
    ]


def parse_tiebreaker_option(text: str) -> tuple[str, str | None]:
    """Parses `time:asc` into the column name and the order, which is optional."""
    column, _, order = text.rpartition(":")
    return (column, order) if order in ("asc", "desc") and column else (text, None)


def parse_segment_option(text: str) -> tuple[str, str]:
    """Parses `region=Country` into the segment name and the column name."""
    name, _, column = text.partition("=")
    return name, column or name


def build_tiebreaker_name(column: str) -> str:
    return re.sub(r"[^a-z0-9.-]+", "_", normalize_column_name(column)).strip("_.-")[:64]


def _map_tiebreakers(
    table: Table, definition: Definition, requested_columns: Sequence[str]
) -> list[str | None]:
    names = [tiebreaker.name for tiebreaker in definition.tiebreakers]
    if requested_columns and len(requested_columns) != len(names):
        raise FileImportError(
            f"the board has {len(names)} tiebreakers ({', '.join(names) or 'none'}), "
            f"and --tiebreaker names {len(requested_columns)}"
        )
    columns_by_name = {build_tiebreaker_name(column): column for column in requested_columns}
    if set(columns_by_name) == set(map(build_tiebreaker_name, names)):
        requested_columns = (
            [columns_by_name[build_tiebreaker_name(name)] for name in names]
            if len(columns_by_name) == len(names)
            else requested_columns
        )
    columns = [
        table.find_column(f"tiebreakers.{number}") or table.find_column(name)
        for number, name in enumerate(requested_columns or names, 1)
    ]
    for name, column in zip(requested_columns or names, columns, strict=True):
        if column is None and (requested_columns or definition.operator != "sum"):
            raise FileImportError(
                f"no column is named {quote_value(name)}; choose with --tiebreaker from "
                f"{format_names(table.columns)}"
            )
    return columns
