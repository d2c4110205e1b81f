"""Parsing and validation of a file's rows, without a server."""

import io
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

import msgspec
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ingest.files.helpers import check_file
from toprank.ingest.files.column import FormatDetector
from toprank.ingest.files.numbers import NumberColumn
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.table import CHUNK_ROWS, FileImportError
from toprank.ingest.files.text import TextColumn
from toprank.rules.board import Board, BoardRecord
from toprank.rules.definition import Definition
from toprank.rules.times import to_microseconds

NOW = to_microseconds(datetime(2026, 6, 1, 12, tzinfo=UTC))
EXPECTED_ROWS = [("007", Decimal("1234.5")), ("1e-7", Decimal("-0.25")), ("Zoë K", 83)]


@pytest.fixture
def read_file(tmp_path):
    """Returns a function that parses a file into its valid rows and its errors by line."""

    def read_file(content, rules=None, **option_values):
        file, options = tmp_path / "scores", ImportOptions(**option_values)
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        definition = msgspec.convert({"decimals": 3} if rules is None else rules, Definition)
        board = Board(
            BoardRecord(
                1, "b", 1, definition, [window.name for window in definition.list_window_definitions()]
            )
        )
        with check_file(file, board, options, NOW) as result:
            rows = [row for chunk in result.reader.read() for row in zip(*chunk.values.values(), strict=True)]
            return rows, dict(result.first_errors)

    return read_file


def build_workbook(*sheets, formats=()):
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.remove(workbook.active)
    for number, rows in enumerate(sheets, 1):
        sheet = workbook.create_sheet(f"Week {number}")
        for row in rows:
            sheet.append(row)
        for cell, number_format in formats:
            sheet[cell].number_format = number_format
    workbook.save(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "player,score\n007,1234.5\n1e-7,-0.25\nZoë K,83\n",
        "\ufeffplayer,score\r\n007,1234.5\r\n1e-7,-0.25\r\nZoë K,83",
        "player,score\r007,1234.5\r1e-7,-0.25\rZoë K,83\r",
        "sep=;\nPlayer ; SCORE\n007;1.234,5\n1e-7;-0,25\nZoë K;83\n;\n",
        "player\tscore\n007\t1\u00a0234,5\n1e-7\t\u22120,25\nZoe\u0308\u00a0K\t1:23\n",
        '["Results"]\nplayer,score\n007,1234.5\n1e-7,-0.25\nZoë K,83\n',
        'Spring cup, round 2\n\nscore,player,\n"1,234.5",007,\n\n  \n,,\n-2.5E-1, 1e-7 ,\n83.0,Zoë K,\n',
        'player, note, score\n007, "a, b", 20:34.5\n1e-7, "two\nlines", \'-0.25\n'
        "Zoë K, , \uff18\uff13\uff0e0\n",
        '{"player":"007","score":1234.5}\n\n{"score":"-0.25","player":"1e-7"}\r\n'
        '{"player":"Zoë K","score":83}',
        build_workbook(
            [["Notes"]],
            [["Cup"], [], ["Player", "Score"], [7, 1234.5], ["1e-7", "-0,25"], [], ["Zoë K", time(0, 1, 23)]],
            formats=[("A4", "000")],
        ),
        '[{"player":"007","score":1234.5},{"player":"1e-7","score":-0.25},{"player":"Zoë K","score":83}]',
        '\ufeff{\r\n"tasks": ["a"], "judges": [{"name": "x"}], "data": {"rows": [\r\n'
        '{"player":"007","score":"20m 34.5s"},\r\n{"player":"1e-7","score":-0.25,"solves":[{"at":1}]},\r\n'
        '{"player":"Zoë K","score":83}\r\n]}}',
    ],
    ids=range(12),
)
def test_all_file_formats_parse_to_the_same_rows(read_file, content):
    assert read_file(content) == (EXPECTED_ROWS, {})


def test_non_utf8_file_requires_the_encoding_option(read_file):
    content = "player,score\nZoë,1\n".encode("cp1252")
    with pytest.raises(FileImportError, match=r"not utf-8 .*--encoding"):
        read_file(content)
    assert read_file(content, encoding="cp1252") == ([("Zoë", 1)], {})


@pytest.mark.parametrize(
    ("cells", "scores"),
    [
        (["1,234", "5,5"], ["1.234", "5.5"]),
        (["1,234", "1,234,567"], ["1234", "1234567"]),
        (["1.234", "5,5"], ["1234", "5.5"]),
        (["1.234", "1.234.567"], ["1234", "1234567"]),
        (["1.234", "2.500"], ["1.234", "2.5"]),
        (["1,234", "0,234"], ["1.234", "0.234"]),
        (["1:02:03.5", "-0:01,5", "90:00"], ["3723.5", "-1.5", "5400"]),
        (["59,125", "1:23,456"], ["59.125", "83.456"]),
        (["1M 59.96S", "58.4S", "26H 35M 25S"], ["119.96", "58.4", "95725"]),
        (["5m", "1h02m03s", "2d 3h", "850ms", "1 min 5,5 sec"], ["300", "3723", "183600", "0.85", "65.5"]),
        (["PT1M59.96S", "P1DT2H"], ["119.96", "93600"]),
        (["1'23\"456", "4h 32' 10''", "12'05\""], ["83.456", "16330", "725"]),
        (["1:00", "+0.5", "+ 1:02", "+1' 05''", "1:00"], ["60", "60.5", "122", "125", "60"]),
        (["+3.5", "1:00"], ["63.5", "60"]),
        (["-3", "0", "+2", "4"], ["-3", "0", "2", "4"]),
        (["0:00", "+0:05"], ["0", "5"]),
        (["7", "+3", "5"], ["7", "3", "5"]),
        (["9007199254740.993"], ["9007199254740.993"]),
    ],
)
def test_decimal_mark_is_detected_from_the_column(read_file, cells, scores):
    rows, errors = read_file("player\tscore\n" + "".join(f"a\t{cell}\n" for cell in cells))
    assert ([score for _, score in rows], errors) == (list(map(Decimal, scores)), {})


def test_decimal_mark_detected_in_a_later_chunk_applies_to_earlier_chunks(read_file):
    rows, errors = read_file(
        "player\tscore\n" + "a\t1.234\n" * CHUNK_ROWS + "b\t0,5\n", {"decimals": 1, "min_score": 0}
    )
    assert (rows[0], rows[-1], errors) == (("a", 1234), ("b", Decimal("0.5")), {})


@pytest.mark.parametrize(
    "content",
    ['player,score\na,5\nb,"1,000"\n', "player;score\na;5\nb;1.000\n", "player,score\na,5\nb,1.000\n"],
)
def test_ambiguous_number_requires_the_decimal_mark_option(read_file, content):
    with pytest.raises(
        FileImportError, match=r"line 3: column `score` has '1.000', which could be .*--decimal-mark"
    ):
        read_file(content, {}, skip_bad=True)
    scores = {
        read_file(content, {}, decimal_mark=decimal_mark)[0][1][1] for decimal_mark in ("point", "comma")
    }
    assert scores == {1, 1000}


def test_decimal_mark_is_resolved_by_other_columns_or_board_decimals(read_file):
    rules = {"decimals": 1, "tiebreakers": [{"name": "coins"}]}
    assert read_file("player;score;coins\na;1,5;2.000\n", rules) == ([("a", Decimal("1.5"), 2000)], {})
    assert read_file("player;score\na;83,456\n") == ([("a", Decimal("83.456"))], {})


def test_numeric_workbook_cells_ignore_the_decimal_mark(read_file):
    rows = [
        ["player", "score"],
        ["a", 1.234],
        ["b", "0,5"],
        ["c", 0.1 + 0.2],
        ["d", timedelta(hours=25, seconds=1.5)],
    ]
    assert [str(score) for _, score in read_file(build_workbook(rows))[0]] == [
        "1.234",
        "0.5",
        "0.3",
        "90001.500000",
    ]


def test_two_matching_sheets_require_the_sheet_option(read_file):
    content = build_workbook([["player", "score"], ["a", 1]], [["player", "score"], ["b", 2]])
    with pytest.raises(FileImportError, match="--sheet from 'Week 1', 'Week 2'"):
        read_file(content)
    assert read_file(content, sheet="Week 2") == ([("b", 2)], {})


@pytest.mark.parametrize(
    "cell",
    [
        "2026-03-14T14:30:00Z",
        "2026-03-14 15:30",
        "2026/3/14 15:30:00",
        "14.03.2026, 15:30",
        "14. 3. 2026 15:30",
        "3/14/2026 3:30 PM",
        "14 Mar 2026 15:30",
        "March 14, 2026 3:30pm",
        "Sat Mar 14 2026 16:30:00 GMT+0200",
        "Sat, 14 Mar 2026 14:30:00 GMT",
        "2026-03-14 14:30:00 UTC",
        "1773498600",
        "1773498600000",
        "46095.6458333333",
    ],
)
def test_dates_are_parsed_in_the_board_timezone(read_file, cell):
    rows, errors = read_file(f"player\tscore\tat\na\t1\t{cell}\n", {"timezone": "Europe/Berlin"})
    assert (rows, errors) == ([("a", 1, datetime(2026, 3, 14, 14, 30, tzinfo=UTC))], {})


def test_date_order_is_resolved_by_the_column_or_the_option(read_file):
    def read_first_date(extra_rows="", cell="03/04/2026", **options):
        return read_file(f"player,score,at\na,1,{cell}\n{extra_rows}", **options)[0][0][2].date().isoformat()

    with pytest.raises(FileImportError, match=r"line 2: column `at` has '03/04/2026', .*--date-order"):
        read_first_date()
    assert read_first_date("b,1,13/04/2026") == read_first_date(date_order="day-first") == "2026-04-03"
    assert (
        read_first_date("b,1,04/13/2026")
        == read_first_date(cell="3/4/26", date_order="month-first")
        == "2026-03-04"
    )
    assert read_first_date(cell="26/03/04", date_order="year-first") == "2026-03-04"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("b,,2026-01-01", "`score` is empty"),
        ("b,n/a,2026-01-01", "`score` must be a number"),
        ("b,1_0,2026-01-01", "`score` must be a number"),
        ("b,1:75,2026-01-01", "`score` must be a number"),
        ("b,8.95m,2026-01-01", "`score` must be a number"),
        ("b,5M,2026-01-01", "`score` must be a number"),
        ("b,5'11\",2026-01-01", "`score` must be a number"),
        ("b,1.23457E+11,2026-01-01", "which a spreadsheet has rounded"),
        ("#N/A,1,2026-01-01", "a spreadsheet's error"),
        ("#WERT!,1,2026-01-01", "a spreadsheet's error"),
        ("1e+05,1,2026-01-01", "a spreadsheet has shortened"),
        ("b,1.5,2026-01-01", "`score` must be a whole number"),
        ("b,9223372036854775808,2026-01-01", "`score` must be between"),
        ("b,101,2026-01-01", "`max_score` is 100"),
        (",1,2026-01-01", "`player` is empty"),
        ("..,1,2026-01-01", "`player` may not be"),
        ("é" * 65 + ",1,2026-01-01", "`player` must be 1 to 128 bytes"),
        ("b\x1b[31m,1,2026-01-01", "control characters"),
        ("b,1,5,2026-01-01", "it has 4 cells"),
        ("b,1", "`at` is empty"),
        ("b,1,March 2026", "lacks the year, the month or the day"),
        ("b,1,10:30", "`at` must be a date"),
        ("b,1.23.456,2026-01-01", "column `score` has '1.23.456', whose points do not group"),
        ("b,1 23 456,2026-01-01", "must be a number"),
        ("b,1,31/02/2026", "no such day"),
        ("b,1,03/04/26", "--date-order"),
        ("b,1,2026-01-01 10:00 CST", "CST is not the same everywhere"),
        ("b,1,2026-06-01T12:06Z", "5 minutes ahead"),
        ("Total,7,2026-01-01", "sum of the scores above"),
    ],
)
def test_invalid_row_error_has_line_and_cause(read_file, row, cause):
    rows, errors = read_file(
        f'Title\nplayer,score,at\n"a\n",7,2026-01-01\n{row}\nTotal,1,2026-01-01\nz,1,2026-01-01\n',
        {"max_score": 100},
    )
    assert ([player for player, *_ in rows], list(errors)) == (["a", "Total", "z"], [5])
    assert cause in errors[5]


def test_mixed_formats_are_row_errors(read_file):
    _, errors = read_file("player;score;at\na;1,5;13/01/2026\nb;1.5;13/01/2026\nc;1;01/13/2026\n")
    assert (
        "--decimal-mark point, but '1,5' in line 2" in errors[3] and "--date-order month-first" in errors[4]
    )


def test_closed_periods_are_detected_before_sending(read_file):
    content, rules = "player,score,at\na,1,2026-06-01\nb,1,2026-05-31\n", {"windows": ["daily", "all"]}
    assert (
        read_file(content, rules)[1]
        == read_file(content, rules, only_windows=["daily"], backfill=True)[1]
        == {}
    )
    assert "closed period of daily; --backfill" in read_file(content, rules, only_windows=["daily"])[1][3]
    with pytest.raises(FileImportError, match="outside cup"):
        read_file("player,score\na,1\n", {"windows": [{"name": "cup", "end": "2026-01-01T00:00:00Z"}]})


def test_repeated_id_with_different_content_is_a_row_error(read_file):
    rows = "a,-1,m1\nb,5,m1\na,-1.0,m1\n" + "".join(f"c,1,{n}\n" for n in range(CHUNK_ROWS)) + "a,-2,m1\n"
    assert read_file("player,score,match\n" + rows, id="match")[1] == {
        CHUNK_ROWS + 5: "column `match` repeats this player's id of line 2, with other content"
    }


def test_segment_with_too_many_values_is_rejected(read_file):
    with pytest.raises(FileImportError, match="`region` has more values"):
        read_file(
            "player,score,region\n" + "".join(f"a,1,{n}\n" for n in range(100_001)), {"segments": ["region"]}
        )


def test_exported_ids_are_read_verbatim(read_file):
    content = "rank,player,score,at,name\n1, a,'-1,2026-01-01,'=1+1\n2,''@b,-2,2026-01-01,'tis\n"
    assert [(row[0], row[1], row[3]) for row in read_file(content)[0]] == [
        (" a", -1, "=1+1"),
        ("'@b", -2, "'tis"),
    ]


def test_json_field_may_first_appear_on_any_line(read_file):
    unnamed_lines = '{"player":7,"score":1}\n' * CHUNK_ROWS
    rows, errors = read_file(
        unnamed_lines + '{"player":"b","score":2,"name":"Bo"}\n{"player":[],"score":2}\n{"player"\n'
    )
    assert (rows[0], rows[-1]) == (("7", 1, None), ("b", 2, "Bo"))
    assert list(errors) == [CHUNK_ROWS + 2, CHUNK_ROWS + 3]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("Cup\nteam;points\na;1\n", "no column is named 'player' or 'score'; .* 'team', 'points'"),
        ("player,score,score\na,1,2\n", "2 columns are named 'score'"),
        ('player,score,note\na,1,\nb,2,"oops\nc,3,\n', "line 3: a quote is not closed"),
        ('[\n {"player": "a", "score": 1},', "starts like one JSON document, but is not valid"),
        ('{\n"player": "a", "score": 1}', "has no array of objects"),
        ("[" * 100_000, "nests too deeply"),
        (b"PK\x03\x04 cut short", "not a readable .xlsx"),
    ],
)
def test_malformed_file_error_states_the_cause(read_file, content, message):
    with pytest.raises(FileImportError, match=message):
        read_file(content)


@given(
    st.lists(st.text("019.,-\n", max_size=6), min_size=1, max_size=2),
    st.sampled_from([None, 0, 2]),
    st.sampled_from(["point", "comma"]),
)
def test_number_fast_path_matches_read_cell(cells, decimals, decimal_mark):
    column = NumberColumn(
        "score",
        decimals,
        FormatDetector("score", "line", "--decimal-mark", "point", decimal_mark),
        is_point_ambiguous=False,
    )
    fast_path_values = column.read_fast_path(cells)
    assert fast_path_values is None or fast_path_values == [column.read_cell(cell, 1) for cell in cells]


@given(
    st.lists(st.text("a #.'=\u0308\u00a0\t", max_size=4), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
)
def test_text_fast_path_matches_read_cell(cells, use_heuristics, is_optional):
    column = TextColumn(
        "player", use_heuristics=use_heuristics, unescape_formulas=True, is_optional=is_optional
    )
    fast_path_values = column.read_fast_path(cells)
    assert fast_path_values is None or fast_path_values == [column.read_cell(cell, 1) for cell in cells]


@pytest.mark.parametrize(("cell", "value"), [("1,23,456", 123456), ("1.234.567", 1234567)])
def test_valid_grouping_is_read(read_file, cell, value):
    assert read_file(f"player;score\na;{cell}\n") == ([("a", value)], {})


@pytest.mark.parametrize("row_count", [2, CHUNK_ROWS - 2])
def test_trailing_summary_rows_are_rejected_regardless_of_score(read_file, row_count):
    content = "player,score\n" + "a,5\n" * row_count + "Total:,3\nAverage,4\n,\n"
    rows, errors = read_file(content)
    assert (len(rows), list(errors)) == (row_count, [row_count + 2, row_count + 3])
    assert "--verbatim" in errors[row_count + 2]
    assert read_file(content, verbatim=True)[1] == read_file(content + "b,1\n")[1] == {}
