"""Parses ids, segment values, names and metadata. Ids remain strings, so 007 and 7 are different."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from unicodedata import is_normalized, normalize

import msgspec

from toprank.ingest.files.column import Column
from toprank.ingest.files.table import NumericCell
from toprank.problem import build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.text import Metadata, check_id, check_text, encode_metadata

_ESCAPED_FORMULA = re.compile(r"'+[=+\-@]")
_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d\d+")
_NO_BREAK_SPACE = re.compile("[\u00a0\u202f]")
SPREADSHEET_DIGITS = 15
"""A spreadsheet keeps this many significant digits of a number."""
# Matches Excel's errors in its common locales, the #### of a too narrow cell, and LibreOffice's errors.
is_error_cell = re.compile(r"#(?:N/?[ABDV]|[¡¿]?[A-ZÀ-Ý/0]{3,}[!?]|#+)|Err:5\d\d").fullmatch
TRUNCATED_ID_MESSAGE = (
    "a long id that a spreadsheet has shortened, so its last digits are lost; "
    "export the file again with that column as text"
)
_decode_metadata = msgspec.json.Decoder(Metadata, float_hook=Decimal).decode


class TextColumn(Column):
    """Parses ids, segment values or names.

    `use_heuristics` strips outer whitespace, normalizes no-break spaces and accents, and rejects cells that a
    spreadsheet has corrupted. `unescape_formulas` removes the leading apostrophe that stops a spreadsheet
    from evaluating a cell as a formula.
    """

    def __init__(
        self,
        name: str,
        *,
        use_heuristics: bool,
        unescape_formulas: bool,
        is_optional: bool = False,
        is_id: bool = True,
    ):
        super().__init__(name)
        self._use_heuristics = use_heuristics
        self._unescape_formulas = unescape_formulas
        self._is_optional = is_optional
        self._is_id = is_id

    def read_fast_path(self, cells: Sequence[str]) -> Sequence[str | None] | None:
        joined = "".join(cells)
        if not joined.isprintable() or (self._use_heuristics and not is_normalized("NFC", joined)):
            return None
        if self._may_be_corrupted(cells, joined) and any(map(self._find_corruption, cells)):
            return None
        if self._unescape_formulas and "'" in joined and _ESCAPED_FORMULA.search(joined):
            values = list(map(self._normalize_cell, cells))
        else:
            values = list(map(str.strip if self._use_heuristics else str, cells))
        sizes = map(len, values if joined.isascii() else map(str.encode, values))
        if max(sizes) > limits.MAX_ID_BYTES or ("." in joined and ("." in values or ".." in values)):
            return None
        if all(values):
            return values
        return [value or None for value in values] if self._is_optional else None

    def read_cell(self, cell: str, line: int) -> str | None:
        text = self._normalize_cell(cell)
        if not text and not self._is_optional:
            raise build_field_error(self.name, "is empty")
        if not text:
            return None
        if corruption := self._find_corruption(cell):
            raise build_field_error(self.name, f"has {quote_value(cell)}, {corruption}")
        return (
            check_id(text, self.name)
            if self._is_id
            else check_text(text, self.name, limits.MAX_NAME_CHARACTERS)
        )

    def _may_be_corrupted(self, cells: Sequence[str], joined: str) -> bool:
        return any(text in joined for text in ("#", "Err:", "+")) or NumericCell in set(map(type, cells))

    def _find_corruption(self, cell: str) -> str | None:
        """Describes how a spreadsheet or a float corrupted `cell`, which could merge distinct values."""
        text, is_number = cell.strip(), type(cell) is NumericCell
        if self._use_heuristics and is_error_cell(text):
            return "which is a spreadsheet's error; correct the formula, or pass --verbatim if it is correct"
        is_scientific = (self._use_heuristics or is_number) and _SCIENTIFIC_NOTATION.fullmatch(text)
        is_rounded = self._use_heuristics and is_number and text.isdigit() and len(text) > SPREADSHEET_DIGITS
        return TRUNCATED_ID_MESSAGE if self._is_id and (is_scientific or is_rounded) else None

    def _normalize_cell(self, cell: str) -> str:
        text = normalize("NFC", _NO_BREAK_SPACE.sub(" ", cell).strip()) if self._use_heuristics else str(cell)
        return text[1:] if self._unescape_formulas and _ESCAPED_FORMULA.match(text) else text


def join_ids(parts: Iterable[str | None]) -> str:
    """Joins `parts` with CSV quoting, so that different parts never produce the same id."""
    texts = [
        '"{}"'.format(part.replace('"', '""')) if part and ("," in part or '"' in part) else part or ""
        for part in parts
    ]
    while texts and not texts[-1]:
        texts.pop()
    return ", ".join(texts)


class MetadataColumn(Column):
    def read_fast_path(self, cells: Sequence[str]) -> Sequence[None] | None:
        return None if any(cells) else [None] * len(cells)

    def read_cell(self, cell: str, line: int) -> Metadata | None:
        try:
            metadata = _decode_metadata(cell) if cell else None
        except msgspec.DecodeError:
            raise build_field_error(self.name, "must be a JSON object") from None
        encode_metadata(metadata)
        return metadata
