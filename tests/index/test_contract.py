"""Contract tests that every index implementation must pass, using only the interface."""

import asyncio
import random
import uuid
from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence
from itertools import permutations

import pytest

from toprank.index.interface import Index, Shard, StaleIndexError, StaleReaderError
from toprank.index.memory import MemoryIndex
from toprank.index.redis import RedisIndex
from toprank.index.redis.shard import RedisShard
from toprank.rules.feed import Change, LogPosition, Step

VIEW = (1, "")


@pytest.fixture(params=["memory", "redis", "valkey", "redis_tls", "redis_cluster"])
def unopened_index(request: pytest.FixtureRequest) -> Index:
    if request.param == "memory":
        return MemoryIndex()
    return RedisIndex(request.getfixturevalue(request.param).url)


@pytest.fixture
async def index(unopened_index: Index) -> AsyncIterator[Index]:
    await unopened_index.open(uuid.uuid4().hex)
    yield unopened_index
    await unopened_index.close()


def build_log_position(position: int) -> LogPosition:
    return LogPosition(position, 1000 + position)


def build_step(position: int, *changes: Change, dropped: Sequence[int] = ()) -> Step:
    return Step(build_log_position(position - 1), build_log_position(position), list(changes), list(dropped))


def build_key(score: int, time: int, player: bytes) -> bytes:
    return score.to_bytes(8) + time.to_bytes(8) + player


def build_change(*keys: bytes, view: tuple[int, str] = VIEW) -> Change:
    return Change(*view, list(keys), [])


async def publish_changes(shard: Shard, position: int, *changes: Change) -> Shard:
    staging_index = await shard.create_staging_index(build_log_position(position))
    assert staging_index
    await staging_index.load_changes(changes)
    await staging_index.publish()
    return shard


async def read_keys(shard: Shard, min_position: int, view: tuple[int, str] = VIEW) -> list[bytes]:
    return (await shard.get_slice(view, min_position, 0, 0, 10_000, 0))[3]


async def read_segments(
    shard: Shard, min_position: int, players: Sequence[bytes], period: int = 1
) -> list[list[str] | None]:
    """Return each player's segments as a sorted list, because the index may join them in any order."""
    return [
        None if text is None else sorted(text.split("\n") if text else [])
        for text in await shard.get_segments(period, min_position, players)
    ]


KEYS = ANN, BOB, BOBBY, CAT, DAN = [
    build_key(1, 5, b"ann"),
    build_key(2, 1, b"bob"),
    build_key(2, 1, b"bobby"),
    build_key(2, 7, b"cat"),
    build_key(3, 0, b"dan"),
]


@pytest.fixture
async def shard(index: Index) -> Shard:
    return await publish_changes(index.get_shard(1, 16), 0, build_change(*reversed(KEYS)))


async def assert_every_read_raises(shard: Shard, min_position: int, error_type: type[Exception]) -> None:
    for read in (
        lambda: shard.find_players(VIEW, min_position, [b"ann"], 0),
        lambda: shard.count_keys_before(VIEW, min_position, [ANN]),
        lambda: shard.get_keys_at(VIEW, min_position, [0]),
        lambda: shard.get_slice(VIEW, min_position, 0, 0, 1, 0),
        lambda: shard.get_slices_around(VIEW, min_position, [b"ann"], 0, 1, 0),
        lambda: shard.get_segments(1, min_position, [b"ann"]),
    ):
        with pytest.raises(error_type):
            await read()


async def test_partition_is_initially_missing(index: Index) -> None:
    shard = index.get_shard(1, 16)
    assert index.get_shard(1, 16) is shard
    assert await shard.get_log_position() is None
    assert await shard.apply_step(build_step(1, build_change(ANN))) is None
    await assert_every_read_raises(shard, 0, StaleIndexError)


async def test_partitions_and_views_are_separate(index: Index, shard: Shard) -> None:
    other_shard = await publish_changes(index.get_shard(2, 16), 0, build_change(DAN))
    await shard.apply_step(
        build_step(
            1, build_change(build_key(9, 9, b"ann"), view=(1, "région:DE")), build_change(BOB, view=(2, ""))
        )
    )
    assert await shard.get_view_sizes() == {VIEW: 5, (1, "région:DE"): 1, (2, ""): 1}
    assert await read_keys(shard, 1) == KEYS
    assert await read_keys(other_shard, 0) == [DAN]


async def test_view_without_players_reads_as_empty(shard: Shard) -> None:
    view = (1, "nobody")
    assert await shard.find_players(view, 0, [b"ann"], 8) == (0, [b""], [0])
    assert await shard.count_keys_before(view, 0, [DAN]) == (0, [0])
    assert await shard.get_keys_at(view, 0, [0]) == (0, [b""])
    assert await shard.get_slice(view, 0, 3, 5, 5, 8) == (0, 0, 0, [])
    assert await shard.get_slice(view, 0, DAN, 5, 5, 0) == (0, 0, 0, [])
    assert await shard.get_slices_around(view, 0, [b"ann"], 5, 5, 0) == [None]


async def test_find_players_returns_keys_and_counts(shard: Shard) -> None:
    players = [b"cat", b"bo", b"ann", b"cat"]
    assert await shard.find_players(VIEW, 0, players, 0) == (5, [CAT, b"", ANN, CAT], [3, 0, 0, 3])
    assert await shard.find_players(VIEW, 0, [], 0) == (5, [], [])


async def test_tied_players_have_the_same_count(shard: Shard) -> None:
    players = [b"bob", b"bobby", b"cat", b"dan"]
    assert (await shard.find_players(VIEW, 0, players, 8))[2] == [1, 1, 1, 4]
    assert (await shard.find_players(VIEW, 0, players, 16))[2] == [1, 1, 3, 4]
    assert await shard.get_slice(VIEW, 0, 3, 0, 2, 8) == (5, 3, 1, [CAT, DAN])


async def test_count_keys_before_accepts_every_kind_of_probe(shard: Shard) -> None:
    probes = [BOB, BOB + b"\x01", build_key(2, 1, b"boa"), BOB[:8], CAT[:16], b"", b"\xff" * 8]
    assert await shard.count_keys_before(VIEW, 0, probes) == (5, [1, 2, 1, 1, 3, 0, 5])


async def test_get_keys_at_returns_an_empty_key_past_the_end(shard: Shard) -> None:
    assert await shard.get_keys_at(VIEW, 0, [4, 0, 5, 2**40]) == (5, [DAN, ANN, b"", b""])


async def test_slice_is_clamped_to_the_view(shard: Shard) -> None:
    assert await shard.get_slice(VIEW, 0, 1, 3, 2, 0) == (5, 1, 0, [ANN, BOB, BOBBY])
    assert await shard.get_slice(VIEW, 0, 99, 2, 2, 0) == (5, 5, 3, [CAT, DAN])
    assert await shard.get_slice(VIEW, 0, 99, 0, 2, 0) == (5, 5, 0, [])
    assert await shard.get_slice(VIEW, 0, 2, 0, 0, 8) == (5, 2, 0, [])
    assert await shard.get_slice(VIEW, 0, BOBBY + b"\x01", 0, 9, 0) == (5, 3, 3, [CAT, DAN])
    assert await shard.get_slices_around(VIEW, 0, [b"cat"], 1, 1, 0) == [(5, 3, 2, [BOBBY, CAT])]
    assert await shard.get_slices_around(VIEW, 0, [b"eve"], 1, 1, 0) == [None]


async def test_a_step_replaces_and_removes_keys(shard: Shard) -> None:
    updated_key = build_key(9, 0, b"ann")
    assert await shard.apply_step(
        build_step(1, Change(*VIEW, [updated_key, CAT], [b"bob", b"absent"]))
    ) == build_log_position(1)
    assert await read_keys(shard, 1) == [BOBBY, CAT, DAN, updated_key]


async def test_changes_to_one_view_apply_in_order(shard: Shard) -> None:
    view = (2, "")
    await shard.apply_step(
        build_step(1, build_change(ANN, view=view), Change(*view, [], [b"ann"]), build_change(BOB, view=view))
    )
    assert await read_keys(shard, 1, view) == [BOB]


async def test_view_sizes_omit_empty_views(shard: Shard) -> None:
    await shard.apply_step(
        build_step(1, Change(*VIEW, [], [key[16:] for key in KEYS]), Change(2, "", [], [b"ann"]))
    )
    assert await shard.get_view_sizes() == {}


async def test_a_step_applies_only_at_its_previous_log_position(shard: Shard) -> None:
    removal = Change(*VIEW, [], [b"ann"])
    assert await shard.apply_step(build_step(2, removal)) == build_log_position(0)
    assert await shard.apply_step(
        Step(LogPosition(0, 7), build_log_position(1), [removal], [])
    ) == build_log_position(0)
    assert await shard.apply_step(build_step(1)) == build_log_position(1)
    assert await shard.apply_step(build_step(1, removal)) == build_log_position(1)
    assert await read_keys(shard, 1) == KEYS


async def test_stale_index_rejects_reads(shard: Shard) -> None:
    await assert_every_read_raises(shard, 1, StaleIndexError)
    await shard.apply_step(build_step(1))
    assert await read_keys(shard, 0) == await read_keys(shard, 1) == KEYS


async def test_dropping_a_period_immediately_removes_all_its_segments(shard: Shard) -> None:
    await shard.apply_step(
        build_step(1, build_change(ANN, view=(1, "a")), build_change(ANN, view=(2, "")), dropped=[1, 77])
    )
    assert await shard.get_view_sizes() == {(2, ""): 1}
    assert await shard.find_players(VIEW, 1, [b"ann"], 0) == (0, [b""], [0])
    await assert_every_read_raises(shard, 0, StaleReaderError)


async def test_dropped_period_can_be_repopulated(shard: Shard) -> None:
    await shard.apply_step(build_step(1, dropped=[1]))
    await shard.apply_step(build_step(2, build_change(CAT)))
    assert await read_keys(shard, 2) == [CAT]


async def test_staging_index_is_invisible_until_published(shard: Shard) -> None:
    staging_index = await shard.create_staging_index(build_log_position(5))
    assert staging_index
    await staging_index.load_changes([build_change(ANN, BOB), build_change(ANN, view=(2, ""))])
    await staging_index.apply_step(build_step(6, Change(*VIEW, [CAT], [b"ann"]), dropped=[2]))
    await staging_index.apply_step(build_step(7))
    assert (await shard.get_log_position(), await read_keys(shard, 0)) == (build_log_position(0), KEYS)
    await staging_index.publish()
    await staging_index.discard()
    assert (await shard.get_log_position(), await read_keys(shard, 7)) == (build_log_position(7), [BOB, CAT])
    assert await shard.get_view_sizes() == {VIEW: 2}
    await assert_every_read_raises(shard, 6, StaleReaderError)


async def test_staging_index_rejects_an_out_of_order_step(shard: Shard) -> None:
    staging_index = await shard.create_staging_index(build_log_position(5))
    assert staging_index
    with pytest.raises(StaleIndexError):
        await staging_index.apply_step(build_step(7))


async def test_partition_has_at_most_one_staging_index(shard: Shard) -> None:
    staging_index = await shard.create_staging_index(build_log_position(5))
    assert staging_index
    assert await shard.create_staging_index(build_log_position(5)) is None
    await staging_index.discard()
    await publish_changes(shard, 6, build_change(DAN))
    with pytest.raises(StaleIndexError):
        await staging_index.publish()
    assert await read_keys(shard, 6) == [DAN]


async def test_dropping_a_partition_invalidates_its_staging_index(shard: Shard) -> None:
    staging_index = await shard.create_staging_index(build_log_position(5))
    assert staging_index
    await shard.drop()
    assert await shard.get_log_position() is None
    await assert_every_read_raises(shard, 0, StaleIndexError)
    for call in (
        lambda: staging_index.load_changes([build_change(ANN)]),
        lambda: staging_index.apply_step(build_step(6)),
        staging_index.publish,
    ):
        with pytest.raises(StaleIndexError):
            await call()
    assert await (await publish_changes(shard, 0)).get_view_sizes() == {}


async def test_get_segments_lists_the_segment_views_of_one_period(shard: Shard) -> None:
    await shard.apply_step(
        build_step(
            1,
            build_change(ANN, BOB, view=(1, "région:DE")),
            build_change(ANN, view=(1, "mode:a b")),
            build_change(ANN, view=(2, "")),
            build_change(ANN, view=(2, "région:FR")),
        )
    )
    players = [b"bob", b"cat", b"eve", b"bob"]
    assert await shard.get_segments(1, 1, players) == ["région:DE", "", None, "région:DE"]
    assert await read_segments(shard, 1, [b"ann"]) == [["mode:a b", "région:DE"]]
    assert await shard.get_segments(2, 1, [b"ann", b"bob"]) == ["région:FR", None]
    assert await shard.get_segments(3, 1, [b"ann"]) == [None]
    assert await shard.get_segments(1, 1, []) == []


async def test_segments_are_kept_when_a_key_changes(shard: Shard) -> None:
    view, updated_key = (1, "region:DE"), build_key(9, 0, b"ann")
    await shard.apply_step(build_step(1, build_change(ANN, view=view)))
    await shard.apply_step(build_step(2, build_change(updated_key), build_change(updated_key, view=view)))
    assert await shard.get_segments(1, 2, [b"ann"]) == ["region:DE"]
    assert await shard.find_players(VIEW, 2, [b"ann"], 0) == (5, [updated_key], [4])
    assert await shard.get_slices_around(VIEW, 2, [b"ann"], 1, 1, 0) == [(5, 4, 3, [DAN, updated_key])]


async def test_removing_a_segment_keeps_similar_segments_and_the_key(shard: Shard) -> None:
    key = b"\na:%\n".ljust(16) + b"eve"
    segments = ["a:%1", "aa:%", "a:%", "a:."]
    await shard.apply_step(
        build_step(1, *(build_change(key, view=(1, segment)) for segment in ["", *segments]))
    )
    await shard.apply_step(build_step(2, Change(1, "a:%", [], [b"eve"])))
    assert await read_segments(shard, 2, [b"eve"]) == [["a:%1", "a:.", "aa:%"]]
    assert (await shard.find_players(VIEW, 2, [b"eve"], 0))[1] == [key]


async def test_segments_do_not_depend_on_the_order_of_changes_in_a_step(shard: Shard) -> None:
    changes = [
        Change(*VIEW, [ANN, CAT], [b"bob"]),
        Change(1, "region:DE", [], [b"ann", b"bob"]),
        Change(1, "region:FR", [ANN, CAT], []),
    ]
    for ordered_changes in permutations(changes):
        await publish_changes(shard, 0, build_change(ANN, BOB, view=(1, "region:DE")), build_change(ANN, BOB))
        await shard.apply_step(build_step(1, *ordered_changes))
        assert await shard.get_segments(1, 1, [b"ann", b"bob", b"cat"]) == ["region:FR", None, "region:FR"]
        await shard.apply_step(build_step(2, build_change(BOB)))
        assert await shard.get_segments(1, 2, [b"bob"]) == [""]


async def test_dropping_a_period_removes_its_players_segments(shard: Shard) -> None:
    await shard.apply_step(build_step(1, build_change(ANN, view=(1, "region:DE"))))
    await shard.apply_step(build_step(2, dropped=[1]))
    assert await shard.get_segments(1, 2, [b"ann"]) == [None]
    await shard.apply_step(build_step(3, build_change(ANN)))
    assert await shard.get_segments(1, 3, [b"ann"]) == [""]


@pytest.mark.parametrize("segment", ["", "region:DE"])
async def test_segments_read_with_keys_equal_those_read_alone(shard: Shard, segment: str) -> None:
    await shard.apply_step(build_step(1, build_change(BOB, view=(1, "region:DE"))))
    expected_segments, known_segments = {b"ann": "", b"bob": "region:DE", b"eve": None}, {}
    await shard.find_players((1, segment), 1, list(expected_segments), 0, known_segments)
    reads_segments = isinstance(shard, RedisShard) and not segment
    assert known_segments == (expected_segments if reads_segments else {})


async def test_concurrent_reads_each_get_their_own_result(shard: Shard) -> None:
    await shard.apply_step(build_step(1, build_change(BOB, view=(1, "region:DE"))))
    results = await asyncio.gather(
        shard.find_players(VIEW, 1, [b"cat", b"eve"], 0),
        shard.find_players(VIEW, 1, [], 0),
        shard.find_players(VIEW, 1, [b"dan"], 0),
        shard.find_players(VIEW, 1, [b"cat"], 8),
        shard.count_keys_before(VIEW, 1, [DAN, ANN]),
        shard.count_keys_before(VIEW, 1, [BOB]),
        shard.get_keys_at(VIEW, 1, [4, 0]),
        shard.get_keys_at(VIEW, 1, [1]),
        shard.get_segments(1, 1, [b"ann", b"eve"]),
        shard.get_segments(1, 1, [b"bob"]),
        shard.get_slices_around(VIEW, 1, [b"eve", b"ann"], 1, 1, 0),
        shard.get_slices_around(VIEW, 1, [b"bob"], 1, 1, 0),
    )
    assert results == [
        (5, [CAT, b""], [3, 0]),
        (5, [], []),
        (5, [DAN], [4]),
        (5, [CAT], [1]),
        (5, [4, 0]),
        (5, [1]),
        (5, [DAN, ANN]),
        (5, [BOB]),
        ["", None],
        ["region:DE"],
        [None, (5, 0, 0, [ANN])],
        [(5, 1, 0, [ANN, BOB])],
    ]
    first_keys, second_keys = await asyncio.gather(read_keys(shard, 1), read_keys(shard, 1))
    first_keys.clear()
    assert second_keys == KEYS


@pytest.mark.parametrize("head_bytes", [16, 48])
async def test_segments_match_a_model_of_the_views(index: Index, head_bytes: int) -> None:
    """Views change independently, as in a rebuild, and steps are large enough to be applied in parts."""
    rng = random.Random(head_bytes)
    players = [b"player%d" % number for number in range(1500)]
    segments = ["a:1", "a:12", "b:" + "x" * 128, "b:é"]
    model: dict[tuple[int, str], dict[bytes, bytes]] = {
        (period, segment): {} for period in (1, 2) for segment in ["", *segments]
    }

    def generate_changes() -> list[Change]:
        changes = []
        for view in rng.choices(list(model), k=12):
            sampled_players = rng.sample(players, rng.choice([3, 500, 1400]))
            added_count = rng.randrange(len(sampled_players) + 1)
            added = {player: rng.randbytes(head_bytes) + player for player in sampled_players[:added_count]}
            changes.append(Change(*view, list(added.values()), sampled_players[added_count:]))
            model[view] |= added
            for player in sampled_players[added_count:]:
                model[view].pop(player, None)
        return changes

    shard = index.get_shard(1, head_bytes)
    staging_index = await shard.create_staging_index(build_log_position(0))
    assert staging_index
    for position in (1, 2):
        await staging_index.apply_step(build_step(position, *generate_changes()))
        await staging_index.load_changes(generate_changes())
    await staging_index.publish()
    for position in range(3, 8):
        await shard.apply_step(build_step(position, *generate_changes()))
        assert await shard.get_view_sizes() == {view: len(keys) for view, keys in model.items() if keys}
        for period in (1, 2):
            keys_by_player = model[period, ""]
            assert await read_segments(shard, position, players, period) == [
                [segment for segment in segments if player in model[period, segment]]
                if player in keys_by_player
                else None
                for player in players
            ]
            assert await read_keys(shard, position, (period, "")) == sorted(keys_by_player.values())


@pytest.mark.parametrize("head_bytes", [16, 24, 32, 40, 48])
async def test_read_results_match_a_sorted_list(index: Index, head_bytes: int) -> None:
    rng = random.Random(head_bytes)
    players = sorted({bytes(rng.choices(b" a\xff", k=rng.randint(1, 128))) for _ in range(1500)})
    head_parts = [bytes(8), b"\xff" * 8, b"\x7f" + bytes(7), b"\x80" + bytes(7), bytes(7) + b"\x01"]
    shard = await publish_changes(index.get_shard(1, head_bytes), 0)
    keys_by_player: dict[bytes, bytes] = {}
    for position in range(1, 9):
        sampled_players = rng.sample(players, 700)
        added = {
            player: b"".join(rng.choices(head_parts, k=head_bytes // 8)) + player
            for player in sampled_players[:550]
        }
        await shard.apply_step(
            build_step(position, Change(*VIEW, list(added.values()), sampled_players[550:]))
        )
        keys_by_player = {
            player: key
            for player, key in (keys_by_player | added).items()
            if player not in sampled_players[550:]
        }
        keys = sorted(keys_by_player.values())
        size, tie_bytes = len(keys), rng.choice([0, 8, head_bytes])

        expected_keys = [keys_by_player.get(player, b"") for player in players]
        counts = [bisect_left(keys, key[: tie_bytes or None]) for key in expected_keys]
        assert await shard.find_players(VIEW, position, players, tie_bytes) == (size, expected_keys, counts)
        probes = [probe for key in keys[::7] for probe in (key, key + b"\x01", key[:8], key[:head_bytes])]
        assert await shard.count_keys_before(VIEW, position, probes) == (
            size,
            [bisect_left(keys, key) for key in probes],
        )
        assert await shard.get_keys_at(VIEW, position, range(size + 1)) == (size, [*keys, b""])
        assert await read_keys(shard, position) == keys
        for offset in rng.sample(range(size), 20):
            before_count, after_count = rng.randrange(70), rng.randrange(1, 70)
            page = keys[max(offset - before_count, 0) : offset + after_count]
            expected = (size, offset, bisect_left(keys, page[0][: tie_bytes or None]), page)
            assert (
                await shard.get_slice(VIEW, position, offset, before_count, after_count, tie_bytes)
                == expected
            )
            assert (
                await shard.get_slice(VIEW, position, keys[offset], before_count, after_count, tie_bytes)
                == expected
            )
            anchors = [keys[offset][head_bytes:], b"absent"] * 3
            assert (
                await shard.get_slices_around(VIEW, position, anchors, before_count, after_count, tie_bytes)
                == [expected, None] * 3
            )
