"""Derives the rules of the board that `--create` creates, and checks a board's rules against the file."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from toprank.ingest.files.column_mapping import (
    build_tiebreaker_name,
    parse_segment_option,
    parse_tiebreaker_option,
)
from toprank.ingest.files.numbers import NumberColumn
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.rows import RowReader
from toprank.ingest.files.table import FileImportError
from toprank.rules.decoding import convert_validation_error
from toprank.rules.definition import Definition, check_definition

_ASCENDING_COLUMN_NAME = re.compile("time|seconds|millis|duration|strokes", re.IGNORECASE)


def get_explicit_rules(options: ImportOptions) -> dict[str, Any]:
    rules = {name: getattr(options, name) for name in ("operator", "order", "ties", "decimals", "timezone")}
    if options.count:
        if options.operator not in (None, "sum"):
            raise FileImportError(f"--count needs the operator sum, got --operator {options.operator}")
        rules["operator"] = "sum"
    return {name: value for name, value in rules.items() if value is not None}


def build_initial_definition(options: ImportOptions, now: int) -> Definition:
    """Builds a definition from `options` alone, which is sufficient to validate the rows."""
    names = [build_tiebreaker_name(parse_tiebreaker_option(text)[0]) for text in options.tiebreakers]
    fields = {
        **get_explicit_rules(options),
        "tiebreakers": [{"name": name or f"tiebreaker{number}"} for number, name in enumerate(names, 1)],
        "segments": [parse_segment_option(text)[0] for text in options.segments],
        "windows": list(options.only_windows) or ["all"],
    }
    try:
        definition = msgspec.convert(fields, Definition)
    except msgspec.ValidationError as error:
        cause = convert_validation_error(error, Definition, fields)
        raise FileImportError(f"no board can be made from these options: {cause}") from None
    check_definition(definition, now)
    return definition


def infer_rules(definition: Definition, options: ImportOptions, reader: RowReader) -> dict[str, Any]:
    """Returns the rules of `definition`, with the orders, decimals and format inferred from all rows."""
    columns = zip(definition.tiebreakers, options.tiebreakers, reader.number_columns[1:], strict=True)
    return {
        "operator": definition.operator,
        "order": options.order or get_default_order(reader.score_column),
        "ties": definition.ties,
        "decimals": reader.score_column.decimals,
        "format": "time" if reader.score_column.has_times else "number",
        "tiebreakers": [
            {
                "name": tiebreaker.name,
                "order": parse_tiebreaker_option(text)[1] or get_default_order(column),
                "decimals": column.decimals,
            }
            for tiebreaker, text, column in columns
        ],
        "segments": definition.segments,
        "windows": definition.windows,
        "timezone": definition.timezone,
    }


def require_same_rules(definition: Definition, options: ImportOptions) -> None:
    """Rejects options that contradict `definition`.

    `--create` does not modify an existing board, so that an import can be repeated.
    """
    for name, value in get_explicit_rules(options).items():
        if getattr(definition, name) != value:
            raise FileImportError(
                f"the board exists with the {name} {getattr(definition, name)}, not {value}"
            )
    for text, tiebreaker in zip(options.tiebreakers, definition.tiebreakers, strict=False):
        if parse_tiebreaker_option(text)[1] not in (None, tiebreaker.order):
            raise FileImportError(
                f"the board exists with the tiebreaker {tiebreaker.name}:{tiebreaker.order}"
            )


def list_warnings(definition: Definition, reader: RowReader, is_order_default: bool) -> Iterator[str]:
    """Yields a warning for each rule of the board that may not match the file's values."""
    if (
        is_order_default
        and definition.order == "desc"
        and _ASCENDING_COLUMN_NAME.search(reader.score_column.name)
    ):
        yield (
            f"the highest `{reader.score_column.name}` ranks first; if the lowest wins, create it with "
            "--order asc"
        )
    if reader.score_column.has_times and (definition.order, definition.format) == ("desc", "number"):
        yield "the scores are times, and the board has the order desc, so the longest ranks first"
    if (
        reader.score_column.has_times
        and reader.score_column.sign_stats.first_value == 0
        and reader.score_column.leader_score is None
    ):
        yield "the first row has a time of zero; if that stands for no result, void it"
    for column in reader.number_columns:
        if column.explicit_decimals is not None and column.precision_stats.exact_decimals > column.decimals:
            line, value = column.precision_stats.most_precise_cell
            yield (
                f"column `{column.name}` is rounded to the board's {column.decimals} decimals, "
                f"as is {value} in {reader.table.line_label} {line}"
            )


def get_default_order(column: NumberColumn) -> str:
    return "asc" if column.has_times or column.leader_score else "desc"
