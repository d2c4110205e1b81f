"""For any file, an import parses it, reports its invalid rows, or raises `FileImportError`."""

import csv
import io
import re
import zipfile
from datetime import UTC, datetime, time
from tempfile import NamedTemporaryFile

import openpyxl
import pytest
from hypothesis import strategies as st

from tests.ingest.files.helpers import check_file
from tests.robustness.boards import NOW, parse_board
from tests.robustness.fuzzing import (
    RawJson,
    corrupted_bytes,
    corrupted_messages,
    fuzz,
    numbers,
    texts,
    times,
    to_json,
)
from toprank.client.exchange import encode_json
from toprank.engine.write.pending_score import Origin, validate_score
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.sender import build_scores
from toprank.ingest.files.table import FileImportError
from toprank.rules.decoding import decode_json
from toprank.rules.submission import BoardScore

BOARD = parse_board('{"decimals": 2, "segments": ["region"], "timezone": "Europe/Berlin"}')
HEADER = ["player", "score", "id", "at", "name", "region"]
ROW = ["ana", "12.5", "m1", "2026-03-14 10:30", "Ana", "DE"]
ENTRY = {**dict(zip(HEADER, ROW, strict=True)), "score": 12.5, "metadata": {"level": 3}}


def check_import(content, is_new_board=False, **option_values):
    """Asserts that the server would accept every valid row. Returns the result or the error message."""
    options = ImportOptions(**{"id": "id", **option_values})
    with NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        try:
            with check_file(file.name, BOARD, options, NOW, is_new_board) as result:
                reader = result.reader
                scores = [
                    score
                    for rows in reader.read()
                    for score in build_scores(reader, rows, rows.values[reader.id_column])
                ]
        except FileImportError as error:
            assert 0 < len(str(error)) < 5000
            return str(error)
    assert all(0 < len(message) < 2000 for _, message in result.first_errors)
    for score in () if is_new_board else scores:
        assert (
            validate_score(BOARD, decode_json(encode_json(score), BoardScore), NOW, Origin()).player
            == score.player
        )
    return result


def build_text_strategy(*choices):
    return st.lists(st.sampled_from(choices), max_size=7).map("".join)


number_like_texts = build_text_strategy(
    *"0159.,:-+e '٣", "000", "59", "9999", "\n", "m", "s", "h", '"', "0" * 13
)
date_like_texts = build_text_strategy(
    *"1/.-: TZ+٣", "2026", "03", "31", "99", "0001", "9999", "Mar", "PM", "UTC", "10:30", "1e9", "9" * 30, "h"
)
any_cell = st.one_of(numbers, times, texts, number_like_texts, date_like_texts)
rows = st.tuples(
    st.just("ana") | st.just("Total") | texts,
    st.just("1") | numbers | number_like_texts,
    st.just("m1"),
    st.just(ROW[3]) | times | date_like_texts | numbers,
) | st.lists(any_cell, max_size=7)


@fuzz(
    300,
    st.lists(rows, min_size=1, max_size=3),
    st.sampled_from(",;\t"),
    st.booleans(),
    st.sampled_from([None, "day-first", "year-first"]),
)
def test_fuzzed_cells_are_parsed_or_rejected(rows, delimiter, is_new_board, date_order):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([HEADER, *rows])
    assert check_import(text.getvalue().encode(errors="replace"), is_new_board, date_order=date_order)


@fuzz(
    150,
    corrupted_bytes(f'{",".join(HEADER)}\r\n{",".join(ROW)}\r\n"b,o",+2AA-,\\ud800,2026-01-01\r\n'.encode()),
    st.sampled_from(["utf-8-sig", "utf-16", "cp1252", "utf-7", "raw-unicode-escape"]),
)
def test_fuzzed_text_files_are_parsed_or_rejected(content, encoding):
    assert check_import(content, encoding=encoding)


@fuzz(300, corrupted_messages(ENTRY), st.booleans(), st.booleans())
def test_fuzzed_json_lines_are_parsed_or_rejected(line, is_first, is_new_board):
    assert check_import(b"".join([] if is_first else [to_json(ENTRY).encode(), b"\n"]) + line, is_new_board)


@fuzz(200, corrupted_messages({"rows": [ENTRY, ENTRY]}), st.booleans())
def test_fuzzed_json_documents_are_parsed_or_rejected(document, is_new_board):
    assert check_import(document, is_new_board)


def build_workbook_parts():
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    played_at = datetime(2026, 3, 14, tzinfo=UTC).replace(tzinfo=None)
    for row in HEADER, ROW, [7, 2.5, True, played_at], ["cy", time(0, 1, 23), "m3", played_at]:
        workbook.active.append(row)
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as archive:
        # The omitted parts contain the save time, or nothing that the importer reads.
        return {name: archive.read(name) for name in archive.namelist() if not re.search("Props|theme", name)}


def build_zip(parts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in parts.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


PARTS = build_workbook_parts()
SHEET = "xl/worksheets/sheet1.xml"


@st.composite
def corrupted_workbooks(draw):
    name = draw(st.just(SHEET) | st.sampled_from(sorted(PARTS)))
    value = draw(st.sampled_from(list(re.finditer(rb'(?<==")[^"]*|(?<=>)[^<]+', PARTS[name]))))
    replacement = draw(numbers | st.sampled_from(["s", "d", "b", "e", "n", "XFD1", "A0", "&#0;"])).encode()
    return build_zip({**PARTS, name: PARTS[name][: value.start()] + replacement + PARTS[name][value.end() :]})


@fuzz(150, corrupted_workbooks() | corrupted_bytes(build_zip(PARTS)))
def test_fuzzed_workbooks_are_parsed_or_rejected(content):
    assert check_import(content)


def test_fuzzing_seed_files_are_valid():
    assert check_import(build_zip(PARTS)).valid_count == 3
    assert check_import(to_json(ENTRY).encode()).valid_count == 1


@pytest.mark.parametrize(
    ("score", "message"),
    [("true", "text or a number"), ("[1]", "text or a number"), ("1e99999999999999999999", "exponent")],
)
def test_non_numeric_json_score_invalidates_only_its_line(score, message):
    result = check_import(f"{to_json(ENTRY)}\n{to_json({**ENTRY, 'score': RawJson(score)})}".encode())
    ((line, actual_message),) = result.first_errors
    assert (result.valid_count, line) == (1, 2) and message in actual_message


def test_workbook_with_corrupt_compressed_data_is_rejected():
    content = build_zip({SHEET: PARTS[SHEET], **PARTS})
    data_offset = content.index(SHEET.encode()) + len(SHEET)
    assert "not a readable" in check_import(content[:data_offset] + bytes(2) + content[data_offset + 2 :])


def test_row_number_above_the_sheet_limit_is_rejected_early():
    sheet = PARTS[SHEET].replace(b'<row r="4"', b'<row r="%d"' % 2**63)
    assert "1,048,576 rows" in check_import(build_zip({**PARTS, SHEET: sheet}))
