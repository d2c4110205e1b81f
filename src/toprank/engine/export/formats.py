"""Encodes entries as CSV or JSON Lines, in the formats that `toprank import` reads."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from toprank.engine.responses import Entry
from toprank.rules.board import Board
from toprank.rules.score import Number

_FORMULA_PATTERN = re.compile(r"^(?='*[=+\-@])", re.MULTILINE)
_encode_lines = msgspec.json.Encoder(decimal_format="number").encode_lines


class JsonLinesFormat:
    media_type = "application/x-ndjson"
    includes_metadata = True

    def encode_header(self, board: Board) -> bytes:
        return b""

    def encode_entries(self, board: Board, entries: list[Entry]) -> bytes:
        return _encode_lines(entries)


class CsvFormat:
    media_type = "text/csv; charset=utf-8"
    includes_metadata = False

    def encode_header(self, board: Board) -> bytes:
        """A tiebreaker or segment with the same name as another column is named by its path in an entry."""
        definition = board.definition
        custom_columns = [
            (tiebreaker.name, f"tiebreakers.{number}")
            for number, tiebreaker in enumerate(definition.tiebreakers, 1)
        ]
        custom_columns += [(name, f"segments.{name}") for name in definition.segments]
        name_counts = Counter(
            ["rank", "player", "score", "at", "name", *(name.lower() for name, _ in custom_columns)]
        )
        names = [name if name_counts[name.lower()] == 1 else path for name, path in custom_columns]
        return _encode_rows([["rank", "player", "score", *names, "at", "name"]])

    def encode_entries(self, board: Board, entries: list[Entry]) -> bytes:
        definition = board.definition
        columns: list[list[str]] = [
            [str(entry.rank) for entry in entries],
            _escape_texts([entry.player for entry in entries]),
            _format_numbers([entry.score for entry in entries], definition.decimals),
        ]
        tiebreakers = zip(*(entry.tiebreakers or () for entry in entries), strict=True)
        for tiebreaker in definition.tiebreakers:
            columns.append(_format_numbers(next(tiebreakers), tiebreaker.decimals))
        for name in definition.segments:
            columns.append(
                _escape_texts([entry.segments.get(name, "") if entry.segments else "" for entry in entries])
            )
        columns.append(msgspec.to_builtins([entry.at for entry in entries]))
        columns.append(_escape_texts([entry.name or "" for entry in entries]))
        return _encode_rows(zip(*columns, strict=True))


FORMATS: dict[str, CsvFormat | JsonLinesFormat] = {"csv": CsvFormat(), "jsonl": JsonLinesFormat()}


def _escape_texts(cells: list[str]) -> list[str]:
    """Quotes `cells`, and prefixes an apostrophe to any that a spreadsheet would evaluate as a formula.

    No cell may contain a line break.
    """
    text = "\n".join(cells)
    if any(prefix in text for prefix in "=+-@"):
        cells = _FORMULA_PATTERN.sub("'", text).split("\n")
    if "," in text or '"' in text:
        cells = [
            '"' + cell.replace('"', '""') + '"' if "," in cell or '"' in cell else cell for cell in cells
        ]
    return cells


def _format_numbers(values: Sequence[Number], decimals: int) -> list[str]:
    return [f"{value:f}" for value in values] if decimals else list(map(str, values))


def _encode_rows(rows: Iterable[Iterable[str]]) -> bytes:
    """Only cells from `_escape_texts` can need quotes. The csv module would scan every character twice."""
    return "\n".join([*map(",".join, rows), ""]).encode()
