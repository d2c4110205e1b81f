"""Seeded Hypothesis strategies for malformed and boundary input.

`FUZZ_EFFORT=20 FUZZ_SEED=7 pytest tests/robustness` runs more examples, with another seed.
"""

import json
import os

import hypothesis
from hypothesis import strategies as st

from toprank.problem import Problem

EFFORT = int(os.environ.get("FUZZ_EFFORT", 1))
SEED = int(os.environ.get("FUZZ_SEED", 1))


def fuzz(example_count, *strategies, **named_strategies):
    def decorate(test):
        test = hypothesis.given(*strategies, **named_strategies)(test)
        return hypothesis.seed(SEED)(hypothesis.settings(max_examples=example_count * EFFORT)(test))

    return decorate


def parse_or_reject(parse, *arguments):
    """Returns the result of `parse`, or None if it raises a well-formed 4xx `Problem`."""
    try:
        return parse(*arguments)
    except Problem as problem:
        check_rejection(problem.status, problem.detail)
        return None


def check_rejection(status, detail):
    assert 400 <= status < 500, detail
    assert 0 < len(detail.encode()) < 4000


def check_response(response):
    if not response.is_success:
        check_rejection(response.status_code, response.json()["detail"])


class RawJson(str):
    """Text that `to_json` emits unchanged, for JSON that no encoder would produce."""


def to_json(value):
    if isinstance(value, RawJson):
        return value
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(name)}:{to_json(item)}" for name, item in value.items()) + "}"
    return "[" + ",".join(map(to_json, value)) + "]" if isinstance(value, list) else json.dumps(value)


NUMBERS = [
    *("0", "-0", "0.5", "1e3", "0e999999999", "1e999999999", "-1e999999999", "1e-999999999"),
    *("1e999999999999999999", "1e-1999999999999999997", "1e99999999999999999999", "1e-99999999999999999999"),
    *(str(sign * 2**63 + step) for sign in (1, -1) for step in (-1, 0, 1)),
    *("9" * 4300, "9" * 5000, "0." + "9" * 5000, "NaN", "sNaN", "-Infinity", "1_0", "٣", "²", "0x10", ""),
]
TIMES = [
    *("0001-01-01T00:00:00Z", "0001-01-01T00:00:00+23:59", "1000-01-01T00:00:00+23:59", "0000-01-01"),
    *(
        "9999-12-31T23:59:59.999999-23:59",
        "8999-12-31T23:59:59.9999999-23:59",
        "9999-12-31T23:59:59.9999999Z",
    ),
    *("2016-12-31T23:59:60Z", "2026-03-29T02:30:00", "2026-02-30", "2026-W53-7", "2026-01-01T24:00:00Z"),
]
TEXTS = ["", ".", "..", "\x00", "a\x00b", "\ud800", "\udfff\ud800", "\x85", "\ufeff", "é" * 65, "x" * 5000]
NESTED_JSON = [
    opening * depth + "1" + closing * depth
    for opening, closing in (("[", "]"), ('{"a":', "}"))
    for depth in (31, 33, 400, 900, 5000)
]

numbers = st.sampled_from(NUMBERS) | st.integers().map(str) | st.decimals().map(str)
times = st.sampled_from(TIMES) | st.builds(
    lambda timestamp, zone: timestamp.isoformat() + zone, st.datetimes(), st.sampled_from(["Z", "", "+14:00"])
)
texts = st.sampled_from(TEXTS) | st.text(st.characters(), max_size=12)
values = st.recursive(
    st.one_of(
        st.sampled_from([None, True]),
        numbers,
        numbers.map(RawJson),
        times,
        texts,
        st.sampled_from(NESTED_JSON).map(RawJson),
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)


@st.composite
def mutated_json(draw, valid_value):
    """`valid_value` as JSON with one node replaced, which covers more of a parser than random bytes do."""

    def mutate(value):
        keys = list(value) if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
        if not keys or draw(st.integers(0, 9)) == 9:
            return draw(values)
        copy, key = value.copy(), draw(st.sampled_from(keys))
        copy[key] = mutate(value[key])
        return copy

    return to_json(mutate(valid_value))


@st.composite
def corrupted_bytes(draw, valid_value):
    """`valid_value` with up to three short byte ranges replaced, and possibly truncated."""
    data = bytearray(valid_value)
    for _ in range(draw(st.integers(1, 3))):
        offset = draw(st.integers(0, len(data)))
        data[offset : offset + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data[: draw(st.none() | st.integers(0, len(data)))])


def corrupted_messages(valid_value):
    return mutated_json(valid_value).map(str.encode) | corrupted_bytes(to_json(valid_value).encode())
