from hypothesis import given
from hypothesis import strategies as st

from toprank.rules.key import KeyFormat, build_successor_probe
from toprank.rules.score import MAX_INT64, MIN_INT64
from toprank.rules.times import MAX_TIME, MIN_TIME

values = st.sampled_from([MIN_INT64, -1, 0, 1, MAX_INT64]) | st.integers(MIN_INT64, MAX_INT64)
times = st.sampled_from([-1, 0, 1]) | st.integers(MIN_TIME, MAX_TIME)
players = st.text("aB é😀", min_size=1, max_size=3).map(str.encode)


@st.composite
def boards(draw):
    orders = draw(st.lists(st.sampled_from(["asc", "desc"]), min_size=1, max_size=5))
    entries = st.tuples(st.tuples(*[values] * len(orders)), times, players)
    return orders, draw(st.lists(entries, max_size=12))


@given(boards())
def test_keys_sort_by_columns_then_time_then_player(board):
    orders, entries = board

    def get_reference_key(entry):
        columns, at, player = entry
        signed = [-value if order == "desc" else value for value, order in zip(columns, orders, strict=True)]
        return signed, at, player

    assert sorted(entries, key=lambda entry: KeyFormat(orders).pack(*entry)) == sorted(
        entries, key=get_reference_key
    )


@given(boards())
def test_unpack_inverts_pack(board):
    orders, entries = board
    key_format = KeyFormat(orders)
    keys = [key_format.pack(*entry) for entry in entries]
    assert (
        key_format.unpack_all(keys)
        == [key_format.unpack(key) for key in keys]
        == [(*columns, at) for columns, at, _ in entries]
    )
    assert [key[key_format.head_bytes :] for key in keys] == [player for _, _, player in entries]


@given(boards(), values | st.just(MIN_INT64 - 1), values | st.just(MAX_INT64 + 1))
def test_probes_enclose_exactly_their_keys(board, min_score, max_score):
    orders, entries = board
    key_format = KeyFormat(orders)
    keys = [key_format.pack(*entry) for entry in entries]
    first, last = key_format.build_range_probes(min_score, max_score)
    for key, (columns, _, _) in zip(keys, entries, strict=True):
        assert (first <= key < last) == (min_score <= columns[0] <= max_score)
        assert (
            key_format.build_probe_before(columns)
            < key
            < key_format.build_probe_after(columns)
            <= key_format.end_probe
        )
        assert not any(key < other_key <= build_successor_probe(key) for other_key in keys)


def test_key_layout_is_stable():
    key = KeyFormat(["desc", "asc"]).pack((1, -1), 2, b"a")
    assert key.hex(" ", -8) == "7ffffffffffffffe 7fffffffffffffff 8000000000000002 61"
