"""Exact scores: 64-bit integers scaled by a board's `decimals`. Floats are never used."""

import decimal
from decimal import Decimal

from toprank.problem import build_field_error, quote_value

Number = int | Decimal

MIN_INT64 = -(2**63)
MAX_INT64 = 2**63 - 1

_EXACT_CONTEXT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)


def scale_number(value: Number, decimals: int, field: str) -> int:
    """Convert a submitted number to a stored integer: 1.25 with `decimals=1` becomes 12."""
    if type(value) is int:
        scaled: int = value * 10**decimals
    else:
        scaled = scale_bound(value, decimals, field, decimal.ROUND_HALF_EVEN)
        if decimals == 0 and scaled != value and MIN_INT64 <= scaled <= MAX_INT64:
            raise build_field_error(
                field, f"must be a whole number, since its `decimals` is 0, got {quote_value(value)}"
            )
    if not MIN_INT64 <= scaled <= MAX_INT64:
        min_value, max_value = unscale_number(MIN_INT64, decimals), unscale_number(MAX_INT64, decimals)
        raise build_field_error(
            field, f"must be between {min_value} and {max_value}, got {quote_value(value)}"
        )
    return scaled


def scale_bound(value: Number, decimals: int, field: str, rounding: str) -> int:
    """Like `scale_number`, for a bound that is only compared with scores and may exceed their range."""
    number = Decimal(value)
    if not number.is_finite():
        raise build_field_error(field, f"must be a finite number, got {quote_value(value)}")
    if number and number.adjusted() > 19:  # Avoid expanding a number like 1e999999999.
        return MAX_INT64 + 1 if number > 0 else MIN_INT64 - 1
    return (
        int(number.scaleb(decimals, _EXACT_CONTEXT).to_integral_value(rounding, _EXACT_CONTEXT))
        if number
        else 0
    )


def scale_range(min_score: Number | None, max_score: Number | None, decimals: int) -> tuple[int, int]:
    """Convert the `min` and `max` parameters to an inclusive range of scaled scores."""
    return (
        MIN_INT64 if min_score is None else scale_bound(min_score, decimals, "min", decimal.ROUND_CEILING),
        MAX_INT64 if max_score is None else scale_bound(max_score, decimals, "max", decimal.ROUND_FLOOR),
    )


def unscale_number(scaled: int, decimals: int) -> Number:
    return Decimal(scaled).scaleb(-decimals, _EXACT_CONTEXT) if decimals else scaled
