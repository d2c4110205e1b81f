"""Files with no header, several tables or several boards."""

import io
import json
from decimal import Decimal

import openpyxl
import pytest

from toprank.ingest.files.table import CHUNK_ROWS

NO_HEADER = "AAA;10920\nBBB;800\nCCC;0\n"
MEN = "Men\nplayer,score\nbo,5\ned,3\n"


@pytest.mark.parametrize("options", ["", "--player AAA --score 10920"])
def test_file_without_header_keeps_its_first_row(import_with_create, assert_rejected, get_ranking, options):
    assert "--no-header --player 1 --score 2" in assert_rejected(NO_HEADER, options)
    import_with_create(NO_HEADER, "--no-header --player 1 --score 2")
    assert get_ranking() == [("AAA", 10920), ("BBB", 800), ("CCC", 0)]


def test_suggested_columns_ignore_a_rank_and_a_decimal_comma(
    import_with_create, assert_rejected, get_ranking
):
    content = "1;Lee, Sam;10,5\n2;Bo;8\n"
    assert "--no-header --player 2 --score 3" in assert_rejected(content)
    import_with_create(content, "--no-header --player 2 --score 3")
    assert get_ranking() == [("Lee, Sam", 10.5), ("Bo", 8)]


def test_workbook_may_have_no_header(import_with_create, get_ranking):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["AAA", 9])
    workbook.active.append(["BBB", 8])
    workbook.save(buffer)
    import_with_create(buffer.getvalue(), "--no-header --player 1 --score 2")
    assert get_ranking() == [("AAA", 9), ("BBB", 8)]


@pytest.mark.parametrize(("name", "option"), [("2024", ""), ("5000", "--header")])
def test_number_may_name_a_column(import_with_create, get_ranking, name, option):
    import_with_create(f"player,{name}\nana,7\n", f"--score {name} {option}")
    assert get_ranking() == [("ana", 7)]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_document_with_one_array_of_objects_is_a_table(import_with_create, get_ranking, indent):
    standings = [{"pos": 1, "team": "red", "score": 880}, {"pos": 2, "team": "blue", "score": 410}]
    import_with_create(json.dumps({"standings": standings}, indent=indent), "--player team")
    assert get_ranking() == [("red", 880), ("blue", 410)]


def test_json_document_with_several_tables_requires_an_option(
    import_with_create, assert_rejected, get_ranking
):
    bo, ana = [{"user": {"id": "bo"}, "score": 1}], [{"user": {"id": "ana"}, "score": 2}]
    content = json.dumps({"men": bo, "results": {"women": ana}})
    assert "--array from 'men', 'results.women'" in assert_rejected(content, "--player user.id")
    import_with_create(content, "--player user.id --array results.women")
    content = json.dumps([{"rows": bo}, {"rows": ana}])
    assert "2 tables at 'rows'; --merge-tables" in assert_rejected(content, "--player user.id")
    import_with_create(content, "--player user.id --merge-tables", suffix="-all")
    assert (get_ranking(), get_ranking("-all")) == ([("ana", 2)], [("ana", 2), ("bo", 1)])


def test_one_json_line_with_an_array_in_its_metadata_is_a_row(import_with_create, get_ranking):
    import_with_create('{"metadata": {"laps": [{"player": "x", "score": 1}]}, "player": "ana", "score": 2}\n')
    import_with_create(
        '{"player": "me", "score": 9, "results": [{"player": "bo", "score": 1}]}', suffix="-document"
    )
    assert (get_ranking(), get_ranking("-document")) == ([("ana", 2)], [("bo", 1)])


def test_count_scores_each_row_as_one(import_with_create, run_import, get_ranking):
    content = "scorer,minute\nAna,19\nBo,40\nAna,43\n"
    import_with_create(content, "--player scorer --operator sum --count")
    assert get_ranking() == [("Ana", 2), ("Bo", 1)]
    import_with_create("scorer\nAna\nAna\n", "--player scorer --count", suffix="-one-column")
    assert get_ranking("-one-column") == [("Ana", 2)]
    assert "needs the operator sum" in import_with_create(
        content, "--player scorer --count --operator best", exit_code=1
    )
    assert "takes no --score" in import_with_create(
        content, "--player scorer --count --score minute", exit_code=2
    )


@pytest.mark.parametrize(
    ("separator", "line"),
    [("\nWomen\nplayer,score\n", 7), ("Player,Score\n", 5), (",\nWomen,\n", 7), ("Women\nplayer,score\n", 6)],
)
@pytest.mark.parametrize("option", ["", "--skip-bad"])
def test_second_table_is_rejected(import_with_create, assert_rejected, get_ranking, separator, line, option):
    content = MEN + separator + "ana,4\n"
    assert f"--lines 1-4 or --lines {line}-, or rank both" in assert_rejected(content, option)
    import_with_create(content, "--lines 1-4", suffix="-men")
    import_with_create(content, f"--lines {line}-", suffix="-women")
    import_with_create(content, "--merge-tables")
    assert (get_ranking("-men"), get_ranking("-women")) == ([("bo", 5), ("ed", 3)], [("ana", 4)])
    assert get_ranking() == [("bo", 5), ("ana", 4), ("ed", 3)]


@pytest.mark.parametrize(
    "header", ["score,player", "\nteam,points", "team,points", "club,goals", "\nTeam,2025"]
)
def test_table_with_other_columns_is_never_merged(assert_rejected, header):
    output = assert_rejected(f"{MEN}{header}\n7,9\n", "--merge-tables --skip-bad")
    assert "a second table starts" in output and "--merge-tables" not in output


def test_second_table_is_read_by_its_own_header(import_with_create, get_ranking):
    import_with_create(MEN + "\nscore,player\n7,9\n", "--lines 6-")
    assert get_ranking() == [("9", 7)]


def test_second_header_is_detected_in_a_later_chunk_with_count(assert_rejected):
    content = "player,minute\n" + "a,1\n" * CHUNK_ROWS + "player,minute\nb,2\n"
    assert f"starts at line {CHUNK_ROWS + 2}" in assert_rejected(content, "--count")


def test_empty_rows_and_footnotes_do_not_start_a_table(import_with_create, get_ranking):
    assert "2 imported, 2 skipped" in import_with_create(
        "player,score\nbo,5\n\ncy,DNF\ned,3\n\nSigned by the jury\n", "--skip-bad"
    )
    assert get_ranking() == [("bo", 5), ("ed", 3)]


def test_row_that_resembles_a_title_is_not_dropped(import_with_create, assert_rejected, get_ranking):
    content = "player,score\nana,3\n\nbo,absent\ncy,2\n"
    assert "--merge-tables" in assert_rejected(content)
    assert "skipped line 4" in import_with_create(content, "--merge-tables --skip-bad")
    import_with_create("player,team\nana,reds\n\ncy,\nana,reds\n", "--count", suffix="-count")
    assert (get_ranking(), get_ranking("-count")) == ([("ana", 3), ("cy", 2)], [("ana", 2), ("cy", 1)])


def test_header_is_an_invalid_row_with_no_header_option(import_with_create):
    assert "line 1: column `2`" in import_with_create(
        "player,score\nana,3\n", "--no-header --player 1 --score 2", exit_code=1
    )


def test_restarting_positions_are_treated_as_a_second_table(import_with_create, assert_rejected, get_ranking):
    content = "pos,player,score\n1,bo,5\n2,ed,3\n1,ana,4\n"
    assert "starts again at 1 in line 4" in assert_rejected(content)
    import_with_create(content, "--merge-tables")
    assert get_ranking() == [("bo", 5), ("ana", 4), ("ed", 3)]


def test_each_board_of_a_file_gets_its_own_rules(import_with_create, client, board, get_ranking):
    content = (
        "event;player;score;at\nLong jump;ana;7,010;03/04/2024\nCôte d'Azur;ana;1:05;03/04/2024\n"
        "Long jump;bo;7,100;03/04/2024\nCôte d'Azur;bo;59,5;13/04/2024\n"
    )
    import_with_create(content, "--board-column event")
    assert get_ranking("-Long-jump") == [("bo", Decimal("7.1")), ("ana", Decimal("7.01"))]
    assert get_ranking("-Cote-d-Azur") == [("bo", 59.5), ("ana", 65)]
    assert client.entry(f"{board}-Long-jump", "bo").at.month == 4
    assert import_with_create(content, "--board-column event").count("0 imported, 2 already there") == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a b,x,1\nA-b,y,2\n", "'a b' and 'A-b' differ only in"),
        ("a,x,1\n東京,y,2\n", "cannot name a board"),
        ("a,x,1\n,y,2\n", "line 3: column `track` is empty"),
        ("a,x,1\nb,y,2x\n", "line 3: column `score`"),
        ("".join(f"{number},x,1\n" for number in range(1001)), "more than 1,000 values"),
    ],
    ids=range(5),
)
def test_no_board_is_created_unless_all_are_valid(assert_rejected, rows, message):
    assert message in assert_rejected("track,player,score\n" + rows, "--board-column track")


@pytest.mark.parametrize("operator", ["best", "sum", "latest"])
@pytest.mark.parametrize("ties", ["earliest", "shared"])
def test_dry_run_ranks_match_the_imported_ranks(import_with_create, client, board, operator, ties):
    content = "player,score,laps,note\n" + "".join(f"p{n % 13},{n * 7 % 5},{n % 2},x\n" for n in range(40))
    options = f"--operator {operator} --ties {ties} --tiebreaker laps:asc"
    output = import_with_create(content, options + " --dry-run")
    assert board not in [definition["name"] for definition in client.boards()]
    assert "tiebreaker 1 from 'laps'. Not used: 'note'" in output and "40 rows made 13 players" in output
    rules = output.partition(f"Would create {board}: ")[2].splitlines()[0]
    assert (
        f"Created {board}: {rules}" in import_with_create(content, options)
        and client.board(board)["ties"] == ties
    )
    expected = [
        f"{entry.rank} {entry.player} {entry.score} {entry.tiebreakers[0]}"
        for entry in client.top(board, 10).entries
    ]
    assert [" ".join(line.split()) for line in output.splitlines()[-11:-1]] == expected
