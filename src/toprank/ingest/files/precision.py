"""Infers the number of decimals that a column needs, ignoring the rounding noise of binary floats."""

import struct
from collections.abc import Sequence
from decimal import Context, Decimal, localcontext
from itertools import repeat

from toprank.rules import limits
from toprank.rules.score import MAX_INT64, Number

MIN_NOISY_DECIMALS = 7
_DOUBLE_DIGITS = 15
"""Every decimal number of this many significant digits survives conversion to a 64-bit float."""
_WIDE_CONTEXT = Context(prec=200)


def remove_float_noise(value: Decimal) -> Decimal:
    """Rounds both 119.96000000000001 and the 32-bit float 119.95999908447266 to 119.96."""
    if not _has_float_precision(value, 17):
        return value
    if abs(value) < MAX_INT64 and _round_to_float32(value) == float(value):
        roundings = (Context(prec=digits).normalize(value) for digits in range(1, 10))
        return next(rounded for rounded in roundings if _round_to_float32(rounded) == float(value))
    rounded_value = Context(prec=12).normalize(value)  # Sums accumulate an error of several digits.
    return (
        rounded_value
        if len(rounded_value.as_tuple().digits) <= 8
        else Context(prec=_DOUBLE_DIGITS).normalize(value)
    )


class PrecisionStats:
    """Accumulates the magnitude and decimals of a column's values, after `remove_float_noise`."""

    def __init__(self) -> None:
        self.max_magnitude: Number = 0
        self.max_magnitude_line = 0
        self.most_precise_cell: tuple[int, Number] = (0, 0)
        """The line and the value of the cell that needs the most decimals."""
        self.exact_decimals = 0
        self._float_decimals = 0
        self._max_float_magnitude = Decimal()

    @property
    def decimals(self) -> int:
        """The decimals needed. Floats get only as many as leave `max_magnitude` 15 significant digits."""
        max_decimals = _DOUBLE_DIGITS - 1 - Decimal(self.max_magnitude).adjusted()
        is_residue = self._max_float_magnitude * 10**12 < self.max_magnitude  # Such as 0.1 + 0.2 - 0.3.
        float_decimals = 0 if is_residue else min(self._float_decimals, max_decimals)
        return min(max(self.exact_decimals, float_decimals), limits.MAX_DECIMALS)

    def add(self, lines: Sequence[int], values: Sequence[Number]) -> None:
        for extreme in (min(values), max(values)):
            if (magnitude := max(extreme, -extreme)) > self.max_magnitude:
                self.max_magnitude, self.max_magnitude_line = magnitude, lines[values.index(extreme)]
        with localcontext(_WIDE_CONTEXT):
            if list(map(round, values, repeat(self.exact_decimals))) == values:
                return
        for line, value in zip(lines, map(Decimal, values), strict=True):
            decimals = _count_decimals(value)
            is_float = decimals > limits.MAX_DECIMALS or _has_float_precision(value, _DOUBLE_DIGITS)
            if decimals > self.exact_decimals and is_float:
                self._float_decimals = max(self._float_decimals, decimals)
                self._max_float_magnitude = max(self._max_float_magnitude, abs(value))
            elif decimals > self.exact_decimals:
                self.exact_decimals, self.most_precise_cell = decimals, (line, value)


def _count_decimals(value: Decimal) -> int:
    exponent = _WIDE_CONTEXT.normalize(value).as_tuple().exponent
    return max(-exponent, 0) if isinstance(exponent, int) else 0


def _has_float_precision(value: Decimal, max_digits: int) -> bool:
    decimals = _count_decimals(value)
    return decimals >= MIN_NOISY_DECIMALS and 13 <= value.adjusted() + 1 + decimals <= max_digits


def _round_to_float32(value: Decimal) -> float:
    rounded: float = struct.unpack("f", struct.pack("f", value))[0]
    return rounded
