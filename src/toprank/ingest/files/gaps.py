"""Decides whether a column's `+` values are gaps to the leader, as in +11.987, or signed, as in golf's +2."""

from collections.abc import Sequence
from decimal import Decimal
from itertools import dropwhile, islice
from operator import not_

from toprank.ingest.files.table import FileImportError
from toprank.rules.score import Number


class PlusValue(Decimal):
    """A value that was written with a plus."""


class SignStats:
    """Accumulates statistics on the signs of a column's values, which are added in file order."""

    def __init__(self) -> None:
        self.first_value: Number | None = None
        self.has_zero_after_nonzero = False
        """Whether a zero follows a nonzero value."""
        self._has_nonzero = False
        self.plus_count = 0
        self._first_plus_line = 0
        self._max_plus_value: Number = 0
        self.has_minus = False
        self._unsigned_count = 0
        self._lines_by_unsigned_value: dict[Number, int] = {}
        """The lines of the first two distinct nonzero values that have no sign."""

    def add(self, lines: Sequence[int], values: Sequence[Number]) -> None:
        if self.first_value is None:
            self.first_value = values[0]
        self.has_minus = self.has_minus or min(values) < 0
        self.has_zero_after_nonzero |= not all(values if self._has_nonzero else dropwhile(not_, values))
        self._has_nonzero |= any(values)
        value_types = list(map(type, values))
        if plus_count := value_types.count(PlusValue):
            self.plus_count += plus_count
            self._max_plus_value = max(
                self._max_plus_value, *(value for value in values if type(value) is PlusValue)
            )
            self._first_plus_line = self._first_plus_line or lines[value_types.index(PlusValue)]
        self._unsigned_count += len(values) - plus_count
        rows = zip(lines, values, value_types, strict=True)
        new_values = (
            (value, line)
            for line, value, value_type in rows
            if value and value_type is not PlusValue and value not in self._lines_by_unsigned_value
        )
        self._lines_by_unsigned_value.update(islice(new_values, 2 - len(self._lines_by_unsigned_value)))

    def find_leader_score(
        self, column: str, line_label: str, has_times: bool, has_fractions: bool, plus_mode: str | None
    ) -> Number:
        """Returns the value to add to each `PlusValue`, which is 0 if the plus is only a sign."""
        if plus_mode == "sign" or self.has_minus or not self._lines_by_unsigned_value:
            return 0
        location = f"{line_label} {self._first_plus_line}: column `{column}` has a value with a +"
        if plus_mode is None and not has_times:
            are_plus_values_small = self._max_plus_value * 4 < min(self._lines_by_unsigned_value)
            looks_like_gaps = (are_plus_values_small or self.plus_count >= self._unsigned_count) and (
                self.plus_count > 1 or has_fractions
            )
            if not looks_like_gaps or type(self.first_value) is PlusValue:
                return 0
            raise FileImportError(
                f"{location}, which could be a gap to the leader (--plus gap) or a positive number (--plus "
                "sign)"
            )
        if len(self._lines_by_unsigned_value) > 1:
            first_line, second_line = self._lines_by_unsigned_value.values()
            raise FileImportError(
                f"{location}, which is a gap, but {line_label}s {first_line} and {second_line} both have a "
                "full result that could be the leader's. If the file holds several races, separate them with "
                "--board-column or --lines; --plus sign reads the + as a sign"
            )
        return next(iter(self._lines_by_unsigned_value))
