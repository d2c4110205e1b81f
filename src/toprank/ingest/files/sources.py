"""Opens an import's source. The format is detected from the content, since stdin has no file name."""

import hashlib
import io
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import apsw

from toprank.ingest.files.csv_table import CsvTable
from toprank.ingest.files.grid import Grid
from toprank.ingest.files.json_document import JsonDocumentTable, is_json_document
from toprank.ingest.files.json_lines import JsonLinesTable
from toprank.ingest.files.options import ImportOptions
from toprank.ingest.files.sorted_set import SortedSetTable
from toprank.ingest.files.table import FINGERPRINT_DIGITS, FileImportError, Table, derive_fingerprint

REDIS_SCHEMES = ("redis://", "rediss://", "redis+cluster://", "rediss+cluster://")

_JSON_LINE = re.compile(r'^\s*\{\s*"[^"]', re.MULTILINE)
_ZIP_MAGIC = b"PK\x03\x04"
_OLE2_MAGIC = b"\xd0\xcf\x11\xe0"


@contextmanager
def open_table(source: str, options: ImportOptions, is_descending: bool) -> Iterator[Table]:
    with ExitStack() as stack:
        if options.key is None:
            yield _open_file(source, options, stack)
        else:
            temp_db = stack.enter_context(closing(apsw.Connection("")))
            yield SortedSetTable(source, options.key, temp_db, options.encoding, is_descending)


@contextmanager
def translate_encoding_errors(options: ImportOptions) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise FileImportError(
            f"the text is not {options.encoding.removesuffix('-sig')} ({getattr(error, 'reason', error)}); "
            "name its encoding with --encoding, such as cp1252 or utf-16"
        ) from None


def _open_file(source: str, options: ImportOptions, stack: ExitStack) -> Table:
    try:
        file: Any = sys.stdin.buffer if source == "-" else stack.enter_context(Path(source).open("rb"))  # noqa: SIM115
        if source == "-" or not file.seekable():
            pipe, file = file, stack.enter_context(TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(pipe, file)
    except OSError as error:
        raise FileImportError(f"cannot read the file: {error.strerror}") from None
    file.seek(0)
    fingerprint, size = hashlib.file_digest(file, "sha256").hexdigest()[:FINGERPRINT_DIGITS], file.tell()
    file.seek(0)
    magic = file.read(4)
    file.seek(0)
    table: Table
    if magic == _OLE2_MAGIC:
        raise FileImportError("the file is an .xls workbook or has a password; save it as plain .xlsx or CSV")
    if magic == _ZIP_MAGIC:
        from toprank.ingest.files.workbook import WorkbookTable  # openpyxl is slow to import.

        table = WorkbookTable(file, stack.enter_context(TemporaryFile()), options)  # noqa: SIM115
        fingerprint += f".{table.sheet_number}"
    else:
        text = stack.enter_context(io.TextIOWrapper(file, options.encoding, newline=""))
        head = text.read(1000)
        if is_json_document(text, options):
            table = JsonDocumentTable(text, size, options)
            fingerprint = derive_fingerprint(fingerprint, table.path)
        else:
            table = (JsonLinesTable if _JSON_LINE.search(head) else CsvTable)(text, size, options)
    if options.lines and not isinstance(table, Grid):
        raise FileImportError("--lines applies only to CSV and xlsx")
    table.fingerprint = derive_fingerprint(fingerprint, str(options.lines)) if options.lines else fingerprint
    return table
