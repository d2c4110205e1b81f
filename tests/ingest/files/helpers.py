"""Runs the importer's validation on a file, without a server."""

from contextlib import closing, contextmanager

from toprank.ingest.files.board_column import split_by_board
from toprank.ingest.files.sources import open_table, translate_encoding_errors
from toprank.ingest.files.temp_database import TempDatabase
from toprank.ingest.files.validation import FileValidator, ImportTarget


@contextmanager
def check_file(path, board, options, now, is_new_board=False):
    with (
        translate_encoding_errors(options),
        closing(TempDatabase()) as temp_db,
        open_table(str(path), options, True) as table,
    ):
        (source,) = split_by_board(table, board.name, options, temp_db, lambda _: None)
        (result,) = FileValidator(
            temp_db, [ImportTarget(source, board, is_new_board)], options, now
        ).validate(lambda _: None)
        yield result
