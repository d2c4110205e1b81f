"""Different people keep different ids, and no player is renamed without `--rename`."""

import io

import openpyxl
import pytest

SPRING = "bib,name,time\n{0}1,Ana Adler,31:24\n{0}2,Bo Berg,31:30\n"
AUTUMN = "bib,name,time\n{0}1,Cy Cole,40:02\n{0}2,Di Dunn,41:15\n"
RACE = "--player bib --score time"
SAME_NAME = "pos,runner,club,time\n1,Sam Lee,North,31:24\n2,Bo Berg,North,32:00\n3,Sam Lee,South,45:10\n"
TRACKS = "player,track,time\nAna,short,0:30\nBo,long,1:20\nAna,long,1:35\n"


@pytest.fixture
def get_names(client, board):
    return lambda suffix="": [entry.name for entry in client.entries(board + suffix)]


def test_renaming_existing_players_requires_the_rename_option(
    import_with_create, assert_rejected, get_names, board
):
    import_with_create(SPRING.format(board), RACE)
    output = assert_rejected(AUTUMN.format(board), RACE, suffix="-autumn")
    assert "rename 2 players" in output and "--player-prefix" in output and "--rename" in output
    import_with_create(AUTUMN.format(board), RACE + " --player-prefix autumn-", suffix="-autumn")
    assert (get_names(), get_names("-autumn")) == (["Ana Adler", "Bo Berg"], ["Cy Cole", "Di Dunn"])
    import_with_create(AUTUMN.format(board), RACE + " --rename", suffix="-renamed")
    assert get_names() == ["Cy Cole", "Di Dunn"]


def test_duplicate_row_renames_only_with_the_rename_option(import_with_create, client, get_names, board):
    import_with_create(SPRING.format(board), RACE)
    client.set_profile(f"{board}1", name="Moderated")
    assert "1 imported, 2 already there" in import_with_create(
        SPRING.format(board) + f"{board}3,Ed,50:00\n", RACE
    )
    assert get_names() == ["Moderated", "Bo Berg", "Ed"]
    import_with_create(SPRING.format(board), RACE + " --rename")
    assert get_names() == ["Ana Adler", "Bo Berg", "Ed"]


@pytest.mark.parametrize("option", ["", "--board-column race"])
def test_one_id_with_two_names_is_rejected(import_with_create, assert_rejected, client, board, option):
    content = f"race,bib,name,time\nmen,{board},Bo,31:24\nwomen,{board},Ana,31:30\n"
    assert "line 3: the player" in assert_rejected(content, f"{RACE} {option}")
    import_with_create(content, f"{RACE} {option} --player race")
    assert [profile.name for profile in client.profiles([f"{board}, men", f"{board}, women"])] == [
        "Bo",
        "Ana",
    ]


def test_summary_lists_players_with_multiple_rows(import_with_create, get_ranking):
    output = import_with_create(SAME_NAME, "--player runner --score time")
    assert "3 rows made 2 players. 'Sam Lee' has 2 rows." in output
    assert "3 rows made 3 players.\n" in import_with_create(
        SAME_NAME, "--player runner --player club --score time", suffix="-2"
    )
    assert get_ranking("-2") == [("Sam Lee, North", 1884), ("Bo Berg, North", 1920), ("Sam Lee, South", 2710)]


def test_summary_counts_the_multi_row_players_beyond_its_examples(import_with_create):
    content = "player,score\n" + "".join(f"p{index % 12},1\n" for index in range(24))
    assert "has 2 rows, and 2 more have several." in import_with_create(content)


def test_joined_player_columns_produce_distinct_ids(import_with_create, get_ranking):
    import_with_create(
        'a,b,score\n"x, y",z,4\nx,"y, z",3\nx,,2\n,x,1\n', "--player a --player b --player-prefix p:"
    )
    assert [player for player, _ in get_ranking()] == ['p:"x, y", z', 'p:x, "y, z"', "p:x", "p:, x"]


def test_segment_is_rejected_if_half_of_the_players_have_several_values(
    import_with_create, assert_rejected, get_ranking
):
    assert "--board-column 'track'" in assert_rejected(TRACKS, "--score time --segment track=track")
    import_with_create(TRACKS, "--score time --board-column track")
    assert (get_ranking("-short"), get_ranking("-long")) == ([("Ana", 30)], [("Bo", 80), ("Ana", 95)])
    import_with_create(TRACKS, "--score time --segment track=track --segment-changes")
    assert get_ranking(segment="track:long") == [("Ana", 30), ("Bo", 80)]


def test_segment_changes_of_a_few_players_print_a_warning(import_with_create):
    assert "for 1 of 3 players" in import_with_create(
        TRACKS + "Cy,long,2:00\n", "--score time --segment track=track"
    )


@pytest.mark.parametrize(
    "content",
    [
        "player,score\n4.58305E+17,900\n4.58305E+17,500\n6.68036E+17,700\n",
        "player;score\n4,58305E+17;900\nana;5\n",
        "player,score\n458305123456789000,9\n458305123456789000,5\n668036987654321000,7\n",
        '{"player": 4.58305e+17, "score": 900}\n',
    ],
)
def test_truncated_ids_are_rejected(assert_rejected, content):
    assert "a spreadsheet has shortened" in assert_rejected(content)


def test_long_id_in_a_numeric_workbook_cell_is_rejected(assert_rejected):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for row in ["player", "score"], ["76561198000000001", 2], [76561198000000002, 1]:
        workbook.active.append(row)
    workbook.save(buffer)
    assert "row 3: column `player`" in assert_rejected(buffer.getvalue())


def test_intact_long_ids_are_imported(import_with_create, get_ranking):
    players = ["458305123456789000", "458305123456789001", "668036987654321000", "668036987654322000"]
    import_with_create("player,score\n" + "".join(f"{player},1\n" for player in players))
    assert [player for player, _ in get_ranking()] == players


@pytest.mark.parametrize("row", ["#N/A,5,DE,Bo", "bo,5,#REF!,Bo", "bo,5,DE,#NAME?", "bo,#DIV/0!,DE,Bo"])
def test_error_cell_is_rejected_in_any_column(assert_rejected, row):
    assert "line 3" in assert_rejected(f"player,score,region,name\nana,1,DE,\n{row}\n", "--segment region")


def test_verbatim_imports_ids_that_look_corrupted(import_with_create, get_ranking):
    import_with_create("player,score\n#WIN!,2\n1E+17,1\n", "--verbatim")
    assert get_ranking() == [("#WIN!", 2), ("1E+17", 1)]
