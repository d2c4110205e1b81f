from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toprank.problem import Problem
from toprank.rules.score import MAX_INT64, MIN_INT64, scale_bound, scale_number, unscale_number


@pytest.mark.parametrize(
    ("text", "decimals", "scaled"),
    [
        ("1.25", 1, 12),
        ("1.35", 1, 14),
        ("-1.25", 1, -12),
        ("1.25" + "0" * 60 + "1", 1, 13),
        ("12.000", 0, 12),
        ("1e18", 0, 10**18),
        ("9007199254740993", 0, 2**53 + 1),
        ("9.2233720368547758074", 18, MAX_INT64),
        ("-9.2233720368547758085", 18, MIN_INT64),
        ("1e-999999999999", 3, 0),
        ("0e999999999999", 3, 0),
    ],
)
def test_scores_are_exact_and_round_half_to_even(text, decimals, scaled):
    assert scale_number(Decimal(text), decimals, "score") == scaled


@pytest.mark.parametrize(
    ("value", "decimals", "cause"),
    [
        (MAX_INT64 + 1, 0, "between"),
        (MIN_INT64 - 1, 0, "between"),
        (10, 18, "between"),
        (Decimal("9.2233720368547758075"), 18, "between"),
        (Decimal("1e999999999999"), 0, "between"),
        (Decimal("-1e999999999999"), 2, "between"),
        (Decimal("1.5"), 0, "whole number"),
        (Decimal("1e-999999999999"), 0, "whole number"),
        (Decimal("NaN"), 0, "finite"),
        (Decimal("sNaN"), 2, "finite"),
        (Decimal("-Infinity"), 2, "finite"),
    ],
)
def test_unrepresentable_score_is_rejected(value, decimals, cause):
    with pytest.raises(Problem, match=f"`score` must be.*{cause}"):
        scale_number(value, decimals, "score")


@given(st.integers(-(10**30), 10**30), st.integers(-35, 2), st.integers(1, 18))
def test_scaling_agrees_with_fractions(digits, exponent, decimals):
    value = Decimal(f"{digits}e{exponent}")
    expected = round(Fraction(value) * 10**decimals)
    if MIN_INT64 <= expected <= MAX_INT64:
        assert scale_number(value, decimals, "score") == expected
    else:
        with pytest.raises(Problem):
            scale_number(value, decimals, "score")


@given(st.integers(MIN_INT64, MAX_INT64), st.integers(0, 18))
def test_scaled_score_round_trips(scaled, decimals):
    assert Fraction(unscale_number(scaled, decimals)) == Fraction(scaled, 10**decimals)
    assert scale_number(unscale_number(scaled, decimals), decimals, "score") == scaled


def test_bound_uses_the_rounding_mode_and_may_exceed_the_score_range():
    assert scale_bound(Decimal("1.21"), 1, "min", ROUND_CEILING) == 13
    assert scale_bound(Decimal("1.29"), 1, "max", ROUND_FLOOR) == 12
    assert scale_bound(Decimal("1e999999999"), 1, "max", ROUND_FLOOR) > MAX_INT64
    assert scale_bound(Decimal("-1e999999999"), 1, "min", ROUND_CEILING) < MIN_INT64
