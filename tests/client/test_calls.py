import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from stack import Toprank
from stack.service import wait_until
from toprank.client import AsyncClient, Client, Score, ToprankError, responses
from toprank.engine import responses as server_responses


def list_player_ids(entries):
    return [entry.player for entry in entries]


@pytest.fixture
def populated_board(client, board):
    client.submit_batch(
        Score(board, f"p{n}", 100 - n, segments={"region": "DE" if n % 2 else "FR"}) for n in range(7)
    )
    return board


@pytest.mark.parametrize(
    ("decimals", "score"),
    [(0, 2**63 - 1), (0, -(2**53) - 1), (3, Decimal("9007199254740.993")), (18, Decimal("1e-18"))],
)
def test_scores_round_trip_without_precision_loss(client, board, decimals, score):
    client.put_board(board, decimals=decimals, max_score=score)
    assert client.submit(board, "ana", score).standings["all"].score == score
    assert client.entry(board, "ana").score == score
    assert client.board(board)["max_score"] == score
    assert client.request("GET", f"/v1/boards/{board}/top?limit=1")["entries"][0]["score"] == score


@pytest.mark.parametrize("player", ["a/b", "a%2Fb", "50% ?#&+", "../x", "Zoë 🎮", "007"])
def test_special_characters_are_escaped_in_path_and_query(client, board, player):
    client.submit(board, player, 1, segments={"region": player})
    assert client.entry(board, player, segment=f"region:{player}").player == player


@pytest.mark.parametrize("friend", ["..", ".", ""])
def test_dot_and_empty_ids_are_rejected_in_path(client, friend):
    with pytest.raises(ToprankError) as raised:
        client.remove_friend("ana", friend)
    assert (raised.value.status, raised.value.code) == (None, "invalid")


def test_read_calls_return_expected_ranks(client, populated_board):
    assert list_player_ids(client.top(populated_board, 2, from_rank=2).entries) == ["p1", "p2"]
    assert list_player_ids(client.around(populated_board, "p3", 1).entries) == ["p2", "p3", "p4"]
    assert list_player_ids(client.lookup(populated_board, ["p5", "nobody", "p1"]).entries) == ["p1", "p5"]
    assert client.range(populated_board, 95, 97, limit=1).matches == 3
    assert list_player_ids(client.entries_between(populated_board, max=95)) == ["p5", "p6"]
    assert client.rank(populated_board, 1000).rank == 1
    assert client.screen(populated_board, "p6").me.rank == 7
    assert sum(bucket.count for bucket in client.distribution(populated_board, 3).buckets) == 7
    assert [(entry.board, entry.rank) for entry in client.standings("p2", populated_board)] == [
        (populated_board, 3)
    ]


def test_iterators_follow_cursors(client, populated_board):
    assert list_player_ids(client.entries(populated_board, page_size=2, from_rank=2)) == [
        f"p{n}" for n in range(1, 7)
    ]
    assert list_player_ids(client.entries(populated_board, page_size=1, segment="region:DE")) == [
        "p1",
        "p3",
        "p5",
    ]
    client.submit_batch(Score(populated_board, "ana", n) for n in range(250))
    assert [submission.score for submission in client.history(populated_board, "ana")] == list(
        reversed(range(250))
    )


def test_revision_change_between_pages_raises_error(client, board):
    client.put_board(board, windows=["daily"])
    at = datetime(2024, 3, 1, 12, tzinfo=UTC)
    client.submit_batch([Score(board, player, 1, at=at) for player in "ab"], backfill=True)
    assert [period.closed for period in client.periods(board)] == [False, True]
    entries = client.entries(board, period=date(2024, 3, 1), page_size=1)
    next(entries)
    client.submit_batch([Score(board, "c", 1, at=at)], backfill=True)
    with pytest.raises(ToprankError, match="revision_changed"):
        next(entries)


async def test_async_client_supports_calls_iterators_and_errors(server, populated_board):
    async with AsyncClient(server.url, server.key) as client:
        assert (await client.submit(populated_board, "ana", 500)).standings["all"].rank == 1
        assert len([entry async for entry in client.entries(populated_board, page_size=3)]) == 8
        with pytest.raises(ToprankError) as raised:
            await client.entry(populated_board, "nobody")
    assert (raised.value.status, raised.value.code) == (404, "not_ranked")
    assert "nobody" in raised.value.detail


@pytest.mark.parametrize(("score_count", "metadata"), [(10_002, None), (2_400, {"pad": "x" * 2000})])
def test_batch_is_split_to_fit_request_limits(client, board, score_count, metadata):
    scores = [Score(board, "ana", 1, metadata=metadata) for _ in range(score_count - 1)]
    receipt = client.submit_batch([*scores, Score(board, "ana", "0.5")])
    assert (receipt.accepted, [item.index for item in receipt.rejected]) == (
        score_count - 1,
        [score_count - 1],
    )


def test_generated_ids_are_unique_and_time_ordered(client, board):
    ids = [client.submit(board, "ana", 1, id=None).id for _ in range(5)]
    assert ids == sorted(set(ids))


def test_board_is_patched_listed_and_deleted(client, board):
    assert client.patch_board(board, title="Arcade")["operator"] == "sum"
    assert {definition["name"]: definition["title"] for definition in client.boards()}[board] == "Arcade"
    client.delete_board(board)
    with pytest.raises(ToprankError, match="board_not_found"):
        client.board(board)


def test_profiles_and_friend_lists_are_updated(client, populated_board):
    player = f"{populated_board}-me"
    client.submit(populated_board, player, 1)
    client.set_profile(player, name="Ana", avatar="a.png")
    client.set_profile(player, avatar=None)
    assert client.profile(player) == responses.Player(player, "Ana")
    client.set_friends(player, ["p1", "p2"])
    client.add_friend(player, "p3")
    client.remove_friend(player, "p2")
    assert list(client.friends(player)) == ["p1", "p3"]
    assert [entry.global_rank for entry in client.among_friends(populated_board, player).entries] == [2, 4, 8]


@pytest.mark.parametrize(
    ("url", "key"),
    [("localhost:8080", None), ("http://127.0.0.1:port", None), ("http://127.0.0.1", "se\ncret")],
)
def test_invalid_url_or_key_is_rejected_without_leaking_key(url, key):
    with pytest.raises(ToprankError, match="invalid") as raised:
        Client(url, key)
    assert "cret" not in str(raised.value)


@pytest.mark.parametrize(
    "name", ["Entry", "BoardEntry", "Page", "Screen", "Distribution", "Receipt", "BatchReceipt"]
)
def test_response_types_have_every_server_field(name):
    assert set(getattr(server_responses, name).__struct_fields__) <= set(
        getattr(responses, name).__struct_fields__
    )


def test_client_and_its_commands_import_no_server_modules():
    code = "import sys, toprank.client, toprank.cli.boards, toprank.cli.importing; print(*sys.modules)"
    loaded_modules = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "toprank.client" in loaded_modules
    assert not loaded_modules & {"numpy", "numba", "toprank.engine", "toprank.server", "toprank.store"}


def test_approximate_option_estimates_deep_rank(client, board):
    client.put_board(board, shards=2)
    client.submit_batch(Score(board, n, -n) for n in range(1, 30_001))
    assert not client.entry(board, 29_000).approximate

    def get_approximate_entry():
        return client.entry(board, 29_000, approximate=True)

    wait_until(lambda: get_approximate_entry().approximate, "an estimate", 20)
    assert get_approximate_entry().rank == pytest.approx(29_000, rel=0.02)


def test_queue_option_writes_synchronously_without_kafka(client, board):
    assert client.submit(board, "ana", 1, queue=True).status == "accepted"
    receipt = client.submit_batch([Score(board, "ana", 1)], queue=True)
    assert (receipt.accepted, receipt.queued) == (1, 0)


def test_scores_can_be_queued_in_kafka(kafka):
    arguments = ["--kafka", kafka.url, "--kafka-prefix", "python-client", "--kafka-partitions", "1"]
    with Toprank(args=arguments) as server, Client(server.url, server.key) as client:
        client.put_board("b", operator="sum")
        assert client.submit("b", "ana", 1, queue=True).status == "queued"
        receipt = client.submit_batch([Score("b", "ana", 2), Score("absent", "ana", 4)], queue=True)
        assert (receipt.queued, [item.index for item in receipt.rejected]) == (1, [1])
        wait_until(lambda: [entry.score for entry in client.entries("b")] == [3], "both scores", 60)


def test_string_as_list_and_dict_as_score_are_rejected(client, board):
    for call, expected_message in [
        (lambda: client.set_friends("ana", "bob"), "`friends` must be a list"),
        (lambda: client.lookup(board, "ana"), "`players` must be a list"),
        (lambda: client.rank(board, 1, "12"), "`tiebreakers` must be a list"),
        (lambda: client.submit_batch([{"board": board, "player": "ana", "score": 1}]), "must be Score"),
    ]:
        with pytest.raises(ToprankError, match=expected_message):
            call()
