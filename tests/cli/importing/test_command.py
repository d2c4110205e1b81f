import json
from decimal import Decimal

import pytest

from toprank.ingest.files.table import CHUNK_ROWS

LEAGUE = """match,date,team,points,Goal Difference,goals
m1,2024-08-10,Reds,3,1,1
m1,2024-08-10,Blues,0,-1,0
m2,2024-08-17,Blues,3,1,3
m2,2024-08-17,Greens,0,-1,2
m3,2024-08-24,Greens,3,2,2
m3,2024-08-24,Reds,0,-2,0
"""


def test_reimporting_matches_leaves_the_league_table_unchanged(run_import, get_ranking, tmp_path):
    (file := tmp_path / "league.csv").write_text(LEAGUE)
    options = (
        "--player team --score points --tiebreaker goal_difference --tiebreaker goals --create --operator sum"
    )
    assert "6 imported." in run_import(None, *options.split(), source=str(file))
    assert "0 imported, 6 already there." in run_import(LEAGUE, *options.split())
    assert get_ranking() == [("Greens", 3, 1, 4), ("Blues", 3, 0, 3), ("Reds", 3, -1, 1)]


def test_tiebreakers_are_matched_by_name(run_import, client, board, get_ranking):
    client.put_board(board, operator="sum", tiebreakers=[{"name": "goal_difference"}, {"name": "goals"}])
    options = ["--player", "team", "--score", "points", "--id", "match"]
    run_import(LEAGUE, *options)
    assert "6 already there" in run_import(
        LEAGUE + "\n", *options, "--tiebreaker", "goals", "--tiebreaker", "Goal Difference"
    )
    assert get_ranking()[0] == ("Greens", 3, 1, 4)


def test_create_infers_board_rules_from_the_file(run_import, client, board, get_ranking):
    content = "Driver;Lap;Fuel;Land\nana;1:23,456;1,5;DE\nbo;59,9;2;FR\n"
    options = "--player driver --score lap --tiebreaker fuel:asc --segment region=land --create"
    printed_rules = json.loads(
        run_import(content, *options.split()).partition(f"Created {board}: ")[2].splitlines()[0]
    )
    assert printed_rules.items() <= client.board(board).items()
    assert (printed_rules["format"], printed_rules["order"], printed_rules["decimals"]) == ("time", "asc", 3)
    assert printed_rules["tiebreakers"] == [{"name": "fuel", "order": "asc", "decimals": 1}]
    assert get_ranking(segment="region:DE") == [("ana", Decimal("83.456"), Decimal("1.5"))]
    assert "exists with the operator best" in run_import(
        content, *options.split(), "--operator", "sum", exit_code=1
    )


def test_ties_rank_in_file_order_across_batches(run_import, get_ranking):
    players = [f"p{n * 7919 % 100_003}" for n in range(CHUNK_ROWS + 500)]
    run_import("player,score\n" + "".join(f"{player},1\n" for player in players), "--create")
    assert get_ranking() == [(player, 1) for player in players]


def test_invalid_row_aborts_the_import_without_skip_bad(run_import, client, board, get_ranking):
    content = "player,score,id\na,1,x\nb,DNF\x1b[2J,x\na,2,x\n"
    output = run_import(content, "--create", "--id", "id", exit_code=1)
    assert "line 3: column `score`" in output and "line 4: column `id`" in output and "\x1b" not in output
    assert board not in [definition["name"] for definition in client.boards()]
    output = run_import(content, "--create", "--id", "id", "--skip-bad")
    assert "skipped line 3" in output and "skipped line 4" in output and "1 imported, 2 skipped." in output
    assert get_ranking() == [("a", 1)]


def test_rows_rejected_by_the_server_are_listed(run_import, client, board):
    client.put_board(board)
    client.submit(board, "a", 5, id="m1")
    output = run_import("player,score,id\nb,1,m1\na,6,m1\n", "--id", "id", exit_code=1)
    assert "the server refused line 3" in output and "1 imported, 1 refused by the server." in output


def test_closed_periods_are_written_only_with_backfill(run_import, client, board, get_ranking):
    client.put_board(board, windows=["all", "daily"], timezone="Asia/Tokyo")
    assert "1 did not count in daily" in run_import("player,score,at\na,1,2024-03-01 00:30\n")
    run_import("player,score,at\nb,2,2024-03-01 00:30\n", "--backfill", "--only-window", "daily")
    assert (get_ranking(), get_ranking(window="daily", period="2024-03-01")) == ([("a", 1)], [("b", 2)])


def test_api_entries_round_trip_through_import(run_import, client, board):
    client.put_board(board, decimals=2, tiebreakers=[{"name": "time"}], segments=["region"])
    entries = [
        {
            "rank": 1,
            "player": " =a",
            "score": 2.25,
            "at": "2024-01-01T00:00:00.000001Z",
            "tiebreakers": [2**53 + 1],
            "segments": {"region": "DE"},
            "metadata": {"fuel": 0.5},
            "name": "Ana",
        },
        {"rank": 2, "player": board, "score": 1.5, "at": "2024-01-02T00:00:00Z", "tiebreakers": [3]},
    ]
    run_import("".join(json.dumps(entry) + "\n" for entry in entries))
    assert client.request("GET", f"/v1/boards/{board}/top")["entries"] == entries


def test_sorted_set_keeps_its_order_and_can_be_imported_again(run_import, redis, board, get_ranking):
    redis.call("ZADD", board, 5, "a", 5, "b", "0.1", "007", 2**53, "big")
    options = ["--key", board, "--create", "--operator", "sum"]
    run_import(None, *options, source=redis.url)
    assert get_ranking() == [("big", 2**53), ("b", 5), ("a", 5), ("007", Decimal("0.1"))]
    redis.call("ZADD", board, 7, "a", "inf", "z")
    assert "rank 1: column `score` must be a finite number" in run_import(
        None, *options, source=redis.url, exit_code=1
    )
    run_import(None, *options, "--skip-bad", source=redis.url)
    assert get_ranking() == [("big", 2**53), ("a", 7), ("b", 5), ("007", Decimal("0.1"))]
    assert "'absent' does not exist" in run_import(None, "--key", "absent", source=redis.url, exit_code=1)


def test_reimporting_a_sorted_set_keeps_voided_members_voided(run_import, redis, client, board, get_ranking):
    redis.call("ZADD", board, 999_999, "cheat", 5, "a")
    run_import(None, "--key", board, "--create", source=redis.url)
    client.void_matching(board, player="cheat")
    assert "1 imported, 1 still voided" in run_import(None, "--key", board, source=redis.url)
    assert get_ranking() == [("a", 5)]


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ([], 1, "--create makes it"),
        (["--key", "secret"], 2, "--api-key"),
        (["--create", "--encoding", "klingon"], 2, "unknown encoding"),
        (["--create", "--at", "when"], 1, "no column is named 'when'"),
        (["--create", "--timezone", "Mars"], 1, "IANA"),
        (["--create", "--api-key", "wrong"], 1, "TOPRANK_KEY"),
    ],
)
def test_invalid_option_prints_an_error_message(run_import, options, exit_code, message):
    assert message in run_import("player,score\na,1\n", *options, exit_code=exit_code)


def test_rows_that_missed_a_closed_period_can_be_added_later(run_import, client, board, get_ranking):
    client.put_board(board, operator="sum", windows=["all", "daily"])
    content = "player,score,at\na,1,2024-03-01 00:30\n"
    assert "needed --backfill" in run_import(content)
    assert "needed" not in run_import(content + "\n", "--backfill", "--only-window", "daily")
    assert get_ranking() == get_ranking(window="daily", period="2024-03-01") == [("a", 1)]


@pytest.mark.parametrize(
    ("rules", "warning_count"), [({}, 1), ({"order": "asc"}, 0), ({"format": "time"}, 0)]
)
def test_durations_on_a_descending_number_board_print_a_warning(
    run_import, client, board, rules, warning_count
):
    client.put_board(board, decimals=3, **rules)
    assert run_import("player,score\na,1:23.456\nb,1:24.000\n").count("longest ranks first") == warning_count


def test_missing_file_is_reported_before_missing_board(run_import):
    assert "the file 'laps' does not exist" in run_import(None, source="laps", exit_code=1)
