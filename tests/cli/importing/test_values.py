"""Cells that need interpretation: gaps, float noise, durations and published positions."""

from decimal import Decimal

import pytest

from toprank.ingest.files.table import CHUNK_ROWS

GAPS = "pos,driver,time\n1,Ana,1:33:56.736\n2,Bo,+11.987\n3,Cy,+1:12.647\n"


def build_file(*cells):
    return "player,score\n" + "".join(f"p{index},{cell}\n" for index, cell in enumerate(cells))


def test_plus_time_is_a_gap_to_the_leader(import_with_create, get_ranking):
    import_with_create(GAPS, "--player driver --score time")
    assert get_ranking() == [
        ("Ana", Decimal("5636.736")),
        ("Bo", Decimal("5648.723")),
        ("Cy", Decimal("5709.383")),
    ]


def test_boards_bounds_apply_to_the_full_time(run_import, client, board, get_ranking):
    client.put_board(board, order="asc", decimals=3, min_score=5000)
    run_import(GAPS, "--player", "driver", "--score", "time")
    assert [player for player, _ in get_ranking()] == ["Ana", "Bo", "Cy"]


def test_gap_can_be_in_a_later_chunk_than_the_leader(import_with_create, get_ranking):
    import_with_create(build_file("1:00", *["60"] * CHUNK_ROWS, "+5"))
    assert get_ranking()[-1] == (f"p{CHUNK_ROWS + 1}", 65)


def test_each_race_of_a_file_has_its_own_leader(import_with_create, assert_rejected, get_ranking):
    content = "race,player,score\na,Ana,1:00\na,Bo,+5\nb,Bo,2:00\nb,Ana,+1\n"
    assert "line 3: column `score` has a value with a +" in assert_rejected(content)
    import_with_create(content, "--board-column race")
    assert (get_ranking("-a"), get_ranking("-b")) == ([("Ana", 60), ("Bo", 65)], [("Bo", 120), ("Ana", 121)])


def test_ambiguous_plus_values_require_the_plus_option(import_with_create, assert_rejected, get_ranking):
    content = build_file("58.5", "+0.25", "+1")
    assert "(--plus gap) or a positive number (--plus sign)" in assert_rejected(content)
    assert "--plus gap" in assert_rejected(build_file("58.4", "+0.3", "59.9", "60.1"))
    import_with_create(content, "--plus gap")
    import_with_create(content, "--plus sign", suffix="-sign")
    assert get_ranking() == [("p0", 58.5), ("p1", 58.75), ("p2", 59.5)]
    assert get_ranking("-sign") == [("p0", 58.5), ("p2", 1), ("p1", 0.25)]


def test_float_noise_does_not_break_ties(import_with_create, client, board, get_ranking):
    content = "player,score\nAna,119.96000000000001\nBo,117.97999999999999\nCy,117.98\n"
    import_with_create(content, "--order asc")
    assert client.board(board)["decimals"] == 2
    assert get_ranking() == [("Bo", Decimal("117.98")), ("Cy", Decimal("117.98")), ("Ana", Decimal("119.96"))]
    assert "3 already there" in import_with_create(content, "--order asc")


@pytest.mark.parametrize(
    ("cells", "decimals", "top_score"),
    [
        (["3.0000000000000004", "2"], 0, "3"),
        (["119.95999908447266", "1"], 2, "119.96"),
        (["0.09999999999999432", "0"], 1, "0.1"),
        (["117.979999999999", "0"], 2, "117.98"),
        (["123456789.12000002", "0"], 2, "123456789.12"),
        (["2.5", "5.551115123125783e-17"], 1, "2.5"),
        (["5000", "0.3333333333333333"], 11, "5000"),
        (["0.123456789012345", "0"], 15, "0.123456789012345"),
        (["1.000000000000000001", "1"], 18, "1.000000000000000001"),
        (["9007199254740.993", "1"], 3, "9007199254740.993"),
    ],
)
def test_inferred_decimals_ignore_float_noise(
    import_with_create, client, board, get_ranking, cells, decimals, top_score
):
    import_with_create(build_file(*cells))
    assert (client.board(board)["decimals"], get_ranking()[0][1]) == (decimals, Decimal(top_score))
    assert "0 imported, 2 already there" in import_with_create(build_file(*cells))


def test_skipped_row_does_not_set_the_decimals(import_with_create, client, board):
    import_with_create(build_file("4", "5", "4") + "Average,4.3333\n", "--skip-bad")
    assert client.board(board)["decimals"] == 0


def test_overflow_error_names_the_row_with_the_most_decimals(assert_rejected):
    output = assert_rejected(build_file("50000", "1.000000000000000001", "7"))
    assert "Error: line 3: column `score` has '1.000000000000000001'" in output and "--decimals" in output


def test_rounding_to_an_existing_board_prints_a_warning(run_import, client, board):
    client.put_board(board, decimals=1)
    assert "rounded to the board's 1 decimals, as is 1.25 in line 3" in run_import(build_file("1.5", "1.25"))


def test_times_with_units_are_seconds(import_with_create, get_ranking):
    import_with_create("player,time\nAna,1M 59.96S\nBo,58.4S\nCy,26H 35M 25S\n", "--score time")
    assert get_ranking() == [("Bo", Decimal("58.4")), ("Ana", Decimal("119.96")), ("Cy", 95725)]


@pytest.mark.parametrize("leading_cells", [[], ["0"]])
def test_zero_duration_is_an_invalid_row(import_with_create, get_ranking, leading_cells):
    content = build_file(*leading_cells, "31:24", "0:00:00", "32:00")
    assert "column `score` is a time of zero" in import_with_create(content, exit_code=1)
    import_with_create(content, "--skip-bad")
    assert [score for _, score in get_ranking()] == [1884, 1920]


def test_disqualified_position_is_an_invalid_row(import_with_create, get_ranking):
    content = "pos,player,score\n1,ana,31:24\nDSQ,bo,29:00\n"
    output = import_with_create(content, exit_code=1)
    assert "line 3: column `pos` has 'DSQ'" in output and "--skip-bad" in output
    import_with_create(content, "--skip-bad")
    assert get_ranking() == [("ana", 1884)]


def test_empty_tiebreaker_adds_zero_only_to_a_sum(import_with_create, assert_rejected, get_ranking):
    content = "team,points,gd,date\nReds,3,2,2024-01-06\nBlues,3,1,2024-01-06\nReds,-2,,2024-02-26\n"
    options = "--player team --score points --tiebreaker gd --at date"
    assert "line 4: column `gd` is empty" in assert_rejected(content, options)
    import_with_create(content, options + " --operator sum")
    assert get_ranking() == [("Blues", 3, 1), ("Reds", 1, 2)]


@pytest.mark.parametrize("row", ["bo,DNF", "bo,", "Total,12", "Source: the timekeeper"])
def test_skip_bad_is_suggested_for_a_row_without_a_result(import_with_create, row):
    assert "--skip-bad imports the others" in import_with_create(
        f"player,score\nana,5\ncy,7\n{row}\n", exit_code=1
    )


@pytest.mark.parametrize(
    "content",
    [
        build_file("1:00", "+1 lap"),
        build_file("1:00", "s.t."),
        build_file("-2", "E"),
        build_file("-", "+0:05", "+0:07"),
        build_file("5", "12 pts"),
        "player,score\nana,5\n,7\n",
        "player,score\nana,5\nLee, Sam,7\n",
        "pos,player,score\n1,ana,\n2,bo,5\n",
        "player,score,at\nana,5,2024-01-01\nbo,0,yesterday\n",
        '{"player": "ana", "score": 5}\n{"player": "bo", "score": 7\n',
    ],
)
def test_skip_bad_is_not_suggested_where_it_would_drop_a_result(assert_rejected, content):
    assert "Nothing was imported, because of 1 of" in assert_rejected(content)


def test_new_board_is_rejected_if_its_order_reverses_the_positions(
    import_with_create, assert_rejected, get_ranking
):
    content = "Place,player,score\nT1,ana,68\nT1,bo,68\n3rd,cy,71\n"
    assert "pass --order asc" in assert_rejected(content)
    assert "Warning" not in import_with_create(content, "--order asc")
    assert [player for player, _ in get_ranking()] == ["ana", "bo", "cy"]
    assert "in the order asc, not desc" in import_with_create(content, "--order desc", suffix="-desc")


def test_new_board_is_rejected_if_a_few_rows_contradict_the_positions(
    import_with_create, assert_rejected, get_ranking
):
    content = "pos,player,score\n1,ana,1:33:56\n2,bo,11.9\n3,cy,1:12\n4,di,1:30\n"
    assert "lines 2 and 3 can rank the other way round" in assert_rejected(content)
    import_with_create(content, "--score pos --order asc")
    assert [player for player, _ in get_ranking()] == ["ana", "bo", "cy", "di"]
    assert "Warning" not in import_with_create(content, "--position ''", suffix="-ignored")


def test_tie_that_would_rank_against_the_published_order_prints_a_warning(import_with_create):
    assert "lines 2 and 3 can rank the other way round" in import_with_create(
        "player,score,rank\nana,30,2\nbo,30,1\n"
    )


def test_numeric_column_with_a_duration_name_prints_a_warning(import_with_create):
    assert "if the lowest wins" in import_with_create("player,seconds\nana,58.4\n", "--score seconds")
