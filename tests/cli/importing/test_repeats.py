"""Importing a file again, or another file with the same rows."""

import hashlib
import json
import random
from collections import Counter
from datetime import UTC, datetime

import pytest

from toprank.client import Score
from toprank.ingest.files.table import CHUNK_ROWS

ROWS = ["ana,3", "bo,1", "ana,3", "cy,2"]
TOTALS = {"ana": 6, "bo": 1, "cy": 2}


def build_file(rows, header="player,score"):
    return "\n".join([header, *rows]) + "\n"


@pytest.fixture
def import_to_sum_board(import_with_create):
    return lambda content, options="", **run_options: import_with_create(
        content, "--operator sum " + options, **run_options
    )


@pytest.fixture
def get_totals(get_ranking):
    return lambda: dict(get_ranking())


@pytest.fixture
def import_with_legacy_ids(client, board):
    """Imports with the ids of 0.1.0: the first 12 digits of the file's SHA-256, and the line number."""

    def import_with_legacy_ids(content):
        client.put_board(board, operator="sum")
        fingerprint = hashlib.sha256(content.encode()).hexdigest()[:12]
        rows = enumerate((row.split(",") for row in content.splitlines()[1:]), 2)
        client.submit_batch(Score(board, row[0], int(row[1]), f"{fingerprint}-{line}") for line, row in rows)

    return import_with_legacy_ids


@pytest.mark.parametrize(
    "grown_rows",
    [[*ROWS, "ana,3"], ["ana,3", *ROWS], [*ROWS[:2], "ana,3", *ROWS[2:]]],
    ids=["appended", "prepended", "inserted"],
)
def test_file_that_has_grown_counts_only_its_new_rows(import_to_sum_board, get_totals, grown_rows):
    import_to_sum_board(build_file(ROWS).rstrip())
    assert "1 imported, 4 already there" in import_to_sum_board(build_file(grown_rows))
    assert get_totals() == TOTALS | {"ana": 9}


@pytest.mark.parametrize("is_prepended", [False, True])
def test_file_can_grow_by_more_than_its_size(import_to_sum_board, get_totals, is_prepended):
    import_to_sum_board(build_file(ROWS))
    new_rows = ["ana,3", *(f"p{number},1" for number in range(CHUNK_ROWS))]
    assert "4 already there" in import_to_sum_board(
        build_file(new_rows + ROWS if is_prepended else ROWS + new_rows)
    )
    assert get_totals()["ana"] == 9


def test_reimporting_an_earlier_version_imports_no_rows(import_to_sum_board, get_totals):
    versions = [build_file(ROWS[:count]) for count in (1, 2, 3, 4)]
    for version in versions:
        assert ": 1 imported" in import_to_sum_board(version)
    for version in versions:
        assert ": 0 imported" in import_to_sum_board(version)
    assert get_totals() == TOTALS


def test_file_can_grow_in_another_format(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(["ana,3.0,m1", "bo,1,m1"], "player,score,match"))
    rows = [("ana", 3, "m1"), ("bo", 1, "m1"), ("ana", 3, "m2")]
    import_to_sum_board(
        json.dumps([{"match": match, "player": player, "score": score} for player, score, match in rows])
    )
    assert get_totals() == {"ana": 6, "bo": 1}


def test_corrected_invalid_rows_are_imported_as_new_rows(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(["ana,3", "bo,one", "ana,3", "cy,2"]), "--skip-bad")
    assert "1 imported, 3 already there" in import_to_sum_board(build_file(ROWS))
    assert get_totals() == TOTALS


def test_concatenation_of_earlier_files_imports_only_new_rows(import_to_sum_board, get_totals):
    weeks = [[f"p{week}-{number},{number}" for number in range(3)] for week in range(4)]
    for rows in weeks[:3]:
        import_to_sum_board(build_file(rows))
    season = [row for rows in weeks for row in rows]
    assert "3 imported, 9 already there" in import_to_sum_board(build_file(season))
    assert "1 imported, 12 already there" in import_to_sum_board(build_file([*season, "p0-1,1"]))
    assert sum(get_totals().values()) == 13


@pytest.mark.parametrize(
    ("first_rows", "second_rows"),
    [(["ana,3", "bo,1"], ["ana,3", "cy,2"]), (ROWS, ["ana,3", "bo,1", "di,4", "ed,5"]), (["bo,1"], ROWS)],
)
def test_different_files_that_share_rows_count_in_full(
    import_to_sum_board, get_totals, first_rows, second_rows
):
    import_to_sum_board(build_file(first_rows))
    assert "already there" not in import_to_sum_board(build_file(second_rows))
    expected = Counter()
    for row in first_rows + second_rows:
        expected[row.split(",")[0]] += int(row.split(",")[1])
    assert get_totals() == expected


def test_unused_column_distinguishes_equal_results(import_to_sum_board, get_totals):
    for week in (1, 2, 3):
        import_to_sum_board(build_file([f"p{number},1,{week}" for number in range(20)], "player,score,week"))
    assert set(get_totals().values()) == {3}


def test_growing_match_list_is_imported_for_home_and_for_away(import_to_sum_board, get_totals):
    matches = ["reds,blues,3,0", "blues,reds,1,1", "reds,blues,0,3"]
    for count in (2, 3, 3):
        for side in ("home", "away"):
            import_to_sum_board(
                build_file(matches[:count], "home,away,home points,away points"),
                f"--player {side} --score {side}_points",
            )
    assert get_totals() == {"reds": 4, "blues": 4}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("replace", {"ana": 6, "bo": 5, "cy": 2}),
        ("skip", {"ana": 6, "bo": 6, "cy": 2}),
        ("count", {"ana": 12, "bo": 6, "cy": 4}),
    ],
)
def test_edited_file_is_rejected_without_the_repeats_option(
    import_to_sum_board, get_totals, option, expected
):
    import_to_sum_board(build_file(ROWS))
    edited_version = build_file(["ana,3", "bo,5", "ana,3", "cy,2"])
    output = import_to_sum_board(edited_version, exit_code=1)
    assert "3 of this file's 4 rows" in output and "'bo' with 1" in output and f"--repeats {option}" in output
    import_to_sum_board(edited_version, f"--repeats {option} --dry-run")
    assert get_totals() == TOTALS
    for options in (f"--repeats {option}", f"--repeats {option}", ""):
        import_to_sum_board(edited_version, options)
        assert get_totals() == expected


@pytest.mark.parametrize("edited_version", [[*ROWS, "dee,7"], ROWS[1:], ["ana,9", *ROWS[1:], "di,7"]])
def test_edit_is_detected_after_rows_were_appended(import_to_sum_board, get_totals, edited_version):
    import_to_sum_board(build_file(ROWS))
    import_to_sum_board(build_file([*ROWS, "di,7"]))
    assert "--repeats replace" in import_to_sum_board(build_file(edited_version), exit_code=1)
    assert get_totals() == TOTALS | {"di": 7}


def test_file_with_reformatted_unused_cells_is_rejected(import_to_sum_board, get_totals):
    rows = [f"p{number % 4},{number % 3}" for number in range(12)]
    import_to_sum_board(build_file([f"{row},2024-01-06" for row in rows], "player,score,date"))
    reformatted = build_file([f"{row},06/01/2024" for row in [*rows, "p0,5"]], "player,score,date")
    assert "12 of this file's 13 rows" in import_to_sum_board(reformatted, exit_code=1)
    assert "1 imported, 12 already there" in import_to_sum_board(reformatted, "--repeats skip")
    assert sum(get_totals().values()) == 17


def test_same_file_with_other_options_is_rejected(import_to_sum_board, get_totals):
    content = build_file(["ana,3,2024-01-06", "bo,1,2024-01-06"], "player,score,date")
    import_to_sum_board(content)
    assert "imported before with other options" in import_to_sum_board(content, "--at date", exit_code=1)
    assert "2 imported, 2 of an earlier import voided" in import_to_sum_board(
        content, "--at date --repeats replace"
    )
    assert "0 imported, 2 already there" in import_to_sum_board(content, "--at date")
    assert get_totals() == {"ana": 3, "bo": 1}


def test_switching_to_explicit_ids_creates_no_duplicates(import_to_sum_board, get_totals):
    rows = ["ana,3,m1", "bo,1,m1"]
    import_to_sum_board(build_file(rows, "player,score,match"))
    import_to_sum_board(build_file([*rows, "ana,3,m2"], "player,score,match"), "--id match")
    assert get_totals() == {"ana": 6, "bo": 1}


@pytest.mark.parametrize("unused_cell", ["", ",x"])
def test_import_with_legacy_ids_is_recognised(
    import_to_sum_board, get_totals, import_with_legacy_ids, unused_cell
):
    rows, header = [row + unused_cell for row in ROWS], "player,score" + unused_cell
    import_with_legacy_ids(build_file(rows, header))
    assert "0 imported, 4 already there" in import_to_sum_board(build_file(rows, header))
    import_to_sum_board(build_file([*rows[:3], "cy,9" + unused_cell], header), exit_code=1)
    assert "1 imported, 4 already there" in import_to_sum_board(
        build_file([*rows, "bo,1" + unused_cell], header)
    )
    assert get_totals() == TOTALS | {"bo": 2}


def test_voided_row_stays_voided_when_the_file_grows(import_to_sum_board, client, board, get_totals):
    import_to_sum_board(build_file(ROWS))
    client.void_matching(board, player="bo")
    assert "1 imported, 3 already there, 1 still voided" in import_to_sum_board(build_file(["di,4", *ROWS]))
    assert get_totals() == {"ana": 6, "cy": 2, "di": 4}


def test_new_row_equal_to_a_replaced_row_is_imported(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(ROWS))
    import_to_sum_board(build_file(edited_version := ["ana,3", "bo,5", "ana,3", "cy,2"]), "--repeats replace")
    import_to_sum_board(build_file([*edited_version, "bo,1"]))
    assert get_totals()["bo"] == 6


def test_corrected_file_counts_in_full_after_its_import_was_voided(
    import_to_sum_board, client, board, get_totals
):
    import_to_sum_board(build_file(ROWS))
    client.void_matching(board, all=True)
    import_to_sum_board(build_file([*ROWS[:3], "cy,4"]))
    assert get_totals() == TOTALS | {"cy": 4}


def test_edited_file_on_a_best_board_warns_and_replace_corrects_it(import_with_create, get_totals):
    import_with_create(build_file(["ana,999", "bo,1", "cy,2"]))
    edited_version = build_file(["ana,99", "bo,1", "cy,2"])
    assert "--repeats replace voids those" in import_with_create(edited_version)
    assert "0 imported" in import_with_create(edited_version)
    import_with_create(edited_version, "--repeats replace")
    assert get_totals() == {"ana": 99, "bo": 1, "cy": 2}


def test_latest_board_accepts_a_revert_to_an_earlier_value(import_with_create, get_totals):
    for rows in (["ana,5"], ["ana,7"], ["ana,5", "di,1"]):
        import_with_create(build_file(["bo,1", "cy,2", *rows]), "--operator latest")
    assert get_totals()["ana"] == 5


@pytest.mark.parametrize(("option", "expected"), [("replace", 5), ("skip", 7)])
def test_explicit_option_requires_only_one_shared_row(import_to_sum_board, get_totals, option, expected):
    import_to_sum_board(build_file(["ana,3", "bo,1", "cy,2"]))
    import_to_sum_board(build_file(["ana,3", "bo,4", "cy,5"]), f"--repeats {option}")
    assert (get_totals()["ana"], get_totals()["cy"]) == (3, expected)


def test_replace_is_rejected_if_no_import_shares_a_row(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(ROWS))
    assert "has none to replace" in import_to_sum_board(
        build_file(["ana,9"]), "--repeats replace", exit_code=1
    )
    assert get_totals() == TOTALS


def test_replacement_can_be_reverted(import_to_sum_board, get_totals):
    edited_version = ["ana,3", "bo,5", "ana,3", "cy,2"]
    import_to_sum_board(build_file(ROWS))
    for rows, expected in [(edited_version, 5), (ROWS, 1), (edited_version, 5), ([*ROWS, "di,1"], 1)]:
        import_to_sum_board(build_file(rows), "--repeats replace")
        assert get_totals()["bo"] == expected


def test_multi_board_file_is_compared_across_all_boards(import_to_sum_board, get_ranking):
    rows, header = ["ana,3,a", "bo,1,a", "cy,2,a", "ed,1,b"], "player,score,level"
    import_to_sum_board(build_file([*rows, "di,5,b"], header), "--board-column level")
    edited_version = build_file([*rows, "di,6,b", "di,1,c"], header)
    import_to_sum_board(edited_version, "--board-column level", exit_code=1)
    import_to_sum_board(edited_version, "--board-column level --repeats replace")
    assert (get_ranking("-a")[0], get_ranking("-b"), get_ranking("-c")) == (
        ("ana", 3),
        [("di", 6), ("ed", 1)],
        [("di", 1)],
    )


def test_extended_file_is_recognised_without_the_original_window_options(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(ROWS), "--only-window all --only-window weekly")
    import_to_sum_board(build_file([*ROWS, "di,1"]))
    assert get_totals() == TOTALS | {"di": 1}


def test_backfill_of_the_same_file_adds_only_the_rows_that_missed_the_window(
    import_to_sum_board, client, board, get_ranking
):
    client.put_board(board, operator="sum", windows=["all", "daily"])
    content = build_file(["ana,1,2024-03-01", f"bo,2,{datetime.now(UTC):%Y-%m-%d}"], "player,score,at")
    import_to_sum_board(content)
    assert "1 imported, 1 already there" in import_to_sum_board(content, "--backfill --only-window daily")
    assert "0 imported" in import_to_sum_board(content, "--backfill --only-window daily")
    assert get_ranking() == [("bo", 2), ("ana", 1)]
    assert get_ranking(window="daily", period="2024-03-01") == [("ana", 1)]


def test_repeats_count_imports_all_rows_of_another_score_column(import_to_sum_board, get_totals):
    content = build_file(["ana,3,3", "bo,1,2"], "player,first,second")
    import_to_sum_board(content, "--score first")
    import_to_sum_board(content, "--score second", exit_code=1)
    for _ in range(2):
        import_to_sum_board(content, "--score second --repeats count")
        assert get_totals() == {"ana": 6, "bo": 3}


def test_file_continues_the_import_that_has_most_of_its_rows(import_to_sum_board, get_totals):
    import_to_sum_board(build_file(ROWS[:2]))
    import_to_sum_board(build_file(ROWS), "--repeats count")
    assert "1 imported, 4 already there" in import_to_sum_board(build_file([*ROWS, "di,1"]))
    assert get_totals() == {"ana": 9, "bo": 2, "cy": 2, "di": 1}


def test_rows_match_after_their_times_are_truncated_to_minutes(import_to_sum_board, get_totals):
    import_to_sum_board(build_file([f"{row},2024-03-14 09:00:27" for row in ROWS], "player,score,at"))
    import_to_sum_board(build_file([f"{row},3/14/2024 9:00" for row in [*ROWS, "di,1"]], "player,score,at"))
    assert get_totals() == TOTALS | {"di": 1}


@pytest.mark.parametrize(
    ("first_rows", "second_rows"),
    [
        (["ana,1,", "bo,1,", "ana,1,"], ["bo,1,", "cy,1,", "ana,1,", "ana,1,", "di,1,"]),
        (["ana,3,", "cy,2,"], ["ana,3,", "bo,1,", "cy,2,", "di,1,", "ed,1,"]),
        ([f"p{n},{n}," for n in range(9)], [f"p{n},{n or 99}," for n in range(17)]),
        ([f"p{n},{n},2024-01-06" for n in range(4)], [f"p{n},{n},6/1/2024" for n in range(9)]),
    ],
    ids=["another order", "scattered", "edited and grown", "reformatted and grown"],
)
def test_ambiguous_overlap_is_rejected(import_to_sum_board, first_rows, second_rows):
    import_to_sum_board(build_file(first_rows, "player,score,note"))
    assert "--repeats count" in import_to_sum_board(build_file(second_rows, "player,score,note"), exit_code=1)


def test_single_row_matching_a_legacy_import_is_not_a_repeat(
    import_to_sum_board, get_totals, import_with_legacy_ids
):
    import_with_legacy_ids(build_file(["ana,3,1"], "player,score,match"))
    import_to_sum_board(build_file(["ana,3,2", "bo,1,2"], "player,score,match"))
    assert get_totals() == {"ana": 6, "bo": 1}


@pytest.mark.parametrize("seed", range(6))
def test_totals_match_the_file_after_random_appends_and_edits(
    import_to_sum_board, client, board, get_totals, seed
):
    rng = random.Random(seed)
    client.put_board(board, operator="sum", shards=1 + seed % 3)
    match_numbers = iter(range(1000))

    def build_rows(count):
        return [
            (f"p{rng.randrange(5)}", rng.randrange(1, 4), next(match_numbers) * (seed % 2))
            for _ in range(count)
        ]

    rows = build_rows(12)
    for step in ["append", *rng.choices(["append", "append", "edit", "same"], k=12)]:
        if step == "append":
            rows += build_rows(rng.randrange(1, 4))
        elif step == "edit":
            rows[rng.randrange(len(rows))] = (f"p{rng.randrange(5)}", 100 + next(match_numbers), 0)
        content = build_file([",".join(map(str, row)) for row in rows], "player,score,match")
        if step == "edit":
            import_to_sum_board(content, exit_code=1)
        import_to_sum_board(content, "--repeats replace" if step == "edit" else "")
        expected = Counter()
        for player, score, _ in rows:
            expected[player] += score
        assert get_totals() == expected
