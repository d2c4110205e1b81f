"""Reads an array of objects from a JSON document, with a streaming parser."""

import re
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TextIO

import ijson
import msgspec

from toprank.ingest.files.json_lines import JsonLinesTable
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import FileImportError, Record, format_names, normalize_column_name
from toprank.problem import quote_value

_MAX_LINE_CHARACTERS = 1_000_000
_MAX_PATH_CHARACTERS = 1000
_MAX_ARRAYS = 1000
_BUFFER_BYTES = 2048
"""ijson parses a complete buffer before it yields events, so this size bounds the cost of deep nesting."""


def is_json_document(text: TextIO, options: ImportOptions) -> bool:
    text.seek(0)
    head = text.read(_MAX_LINE_CHARACTERS).strip()
    if re.match(r"\[\s*[\[{\]]", head):
        return True
    if not re.match(r'\{\s*"', head):
        return False
    first_line, *other_lines = re.split(r"\s*[\r\n]", head, maxsplit=1)
    if other_lines:
        return first_line.endswith(("{", "[", ",", ":"))
    try:
        fields = {
            normalize_column_name(name): value for name, value in msgspec.json.decode(first_line).items()
        }
    except (msgspec.DecodeError, RecursionError):
        return True
    # A single line is a JSON Lines row if it has a player field, and no array of objects outside `metadata`
    # has one too.
    player = normalize_column_name(options.players[0]).partition(".")[0]
    other_values = repr([value for name, value in fields.items() if name != "metadata"]).lower()
    return "[{" in other_values[1:] and (player not in fields or f"'{player}':" in other_values)


class JsonDocumentTable(JsonLinesTable):
    line_label = "item"

    def __init__(self, text: TextIO, size: int, options: ImportOptions) -> None:
        self._text = text
        self.path = self._select_array(options)
        super().__init__(text, size, options)

    def _read_objects(self) -> Iterator[Record]:
        for number, item in enumerate(self._parse_stream(ijson.items, self.path), 1):
            yield number, item if isinstance(item, dict) else "it is not a JSON object"

    def _parse_stream(self, parser: Any, *arguments: str) -> Iterator[Any]:
        self._text.seek(0)
        source = SimpleNamespace(read=lambda size: self._text.read(size).encode())
        try:
            yield from parser(source, *arguments, buf_size=_BUFFER_BYTES)
        except UnicodeError:
            raise
        except (ijson.JSONError, ArithmeticError, ValueError) as error:
            cause = quote_value(" ".join(str(error).split()))
            raise FileImportError(
                f"the file starts like one JSON document, but is not valid: {cause}"
            ) from None

    def _select_array(self, options: ImportOptions) -> str:
        """Returns the ijson prefix of the array's items. Arrays at the same path count as several tables."""
        required_keys = {normalize_column_name(name).partition(".")[0] for name in options.required_columns}
        fields_by_path: dict[str, set[str]] = {}
        array_counts: Counter[str] = Counter()
        for prefix, event, value in self._parse_stream(ijson.parse):
            if event == "map_key" and prefix in fields_by_path:
                if value not in fields_by_path[prefix] and len(fields_by_path[prefix]) < _MAX_ARRAYS:
                    fields_by_path[prefix].add(value)
            elif len(prefix) > _MAX_PATH_CHARACTERS:
                raise FileImportError(
                    f"the JSON nests too deeply: a path exceeds {_MAX_PATH_CHARACTERS} characters"
                )
            elif event == "start_array":
                path = f"{prefix}.item".removeprefix(".")
                if path in fields_by_path or len(fields_by_path) < _MAX_ARRAYS:
                    array_counts[path] += 1
                    fields_by_path.setdefault(path, set())
        paths_by_name = {
            ".".join(part for part in path.split(".") if part != "item"): path
            for path in fields_by_path
            if fields_by_path[path]
        }
        if not paths_by_name:
            raise FileImportError("the JSON document has no array of objects")
        if options.array is not None:
            if options.array not in paths_by_name:
                raise FileImportError(
                    f"no array is at {quote_value(options.array)}; there are "
                    f"{format_names(list(paths_by_name))}"
                )
            paths_by_name = {options.array: paths_by_name[options.array]}
        matches = [
            name
            for name, path in paths_by_name.items()
            if required_keys
            <= {normalize_column_name(field).partition(".")[0] for field in fields_by_path[path]}
        ]
        if len(matches) > 1 or (len(paths_by_name) > 1 and not matches):
            choices = ", ".join(map(quote_value, (matches or list(paths_by_name))[:30]))
            raise FileImportError(f"the JSON document has several tables; choose with --array from {choices}")
        name = matches[0] if matches else next(iter(paths_by_name))
        if (count := array_counts[paths_by_name[name]]) > 1 and not options.merge_tables:
            raise FileImportError(
                f"the JSON document has {count:,} tables at {quote_value(name)}; --merge-tables "
                "ranks them together"
            )
        return paths_by_name[name]
