"""The base class of column parsers, and the detection of a column's number or date format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

from toprank.ingest.files.table import RereadRequiredError
from toprank.problem import Problem, build_field_error, quote_value

T = TypeVar("T")


class Column(ABC):
    def __init__(self, name: str) -> None:
        self.name = name

    def read_cells(self, lines: Sequence[int], cells: Sequence[str], errors: dict[int, str]) -> Sequence[Any]:
        """Returns None for an invalid cell, and adds its message to `errors` unless the line has one."""
        values = self.read_fast_path(cells) if cells else []
        if values is not None:
            return values
        values = []
        for line, cell in zip(lines, cells, strict=True):
            try:
                values.append(self.read_cell(cell, line))
            except Problem as problem:
                values.append(None)
                errors.setdefault(line, f"column {problem.detail}")
        return values

    @abstractmethod
    def read_fast_path(self, cells: Sequence[str]) -> Sequence[Any] | None:
        """Returns what `read_cell` would return for each cell, or None if the fast path does not apply."""

    @abstractmethod
    def read_cell(self, cell: str, line: int) -> Any: ...


class FormatDetector:
    """Detects a column's format from the first cell that is valid in only one format."""

    def __init__(
        self, column_name: str, line_label: str, option: str, initial_format: str, explicit_format: str | None
    ) -> None:
        self._column_name = column_name
        self._line_label = line_label
        self._option = option
        self.format_name = self.initial_format = explicit_format or initial_format
        self.is_resolved = explicit_format is not None
        self.is_explicit = explicit_format is not None
        self._reason = f"{option} is {explicit_format}"
        self.ambiguity: tuple[int, str, str] | None = None
        """The line, text and error message of the first ambiguous cell, until the format is resolved."""

    def set_format(self, format_name: str, reason: str) -> None:
        is_changed = format_name != self.format_name
        self.format_name, self.is_resolved, self._reason, self.ambiguity = format_name, True, reason, None
        if is_changed:
            raise RereadRequiredError

    def select_value(self, values_by_format: dict[str, T], cell: str, line: int) -> T:
        """Returns the value in the column's format. `values_by_format` has each valid parse of `cell`."""
        if not self.is_resolved and len(values_by_format) == 1:
            (only_format,) = values_by_format
            self.set_format(
                only_format, f"{quote_value(cell)} in {self._line_label} {line} implies {only_format}"
            )
        elif not self.is_resolved and self.ambiguity is None and len(set(values_by_format.values())) > 1:
            alternatives = " or ".join(
                f"{value} ({self._option} {format_name})" for format_name, value in values_by_format.items()
            )
            self.ambiguity = (
                line,
                cell,
                f"column `{self._column_name}` has {quote_value(cell)}, which could be {alternatives}",
            )
        if self.format_name not in values_by_format:
            required_option = f"{self._option} {' or '.join(values_by_format)}"
            raise build_field_error(
                self._column_name,
                f"has {quote_value(cell)}, which needs {required_option}, but {self._reason}",
            )
        return values_by_format[self.format_name]
