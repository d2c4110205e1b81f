"""Imports a file or a Redis sorted set: it is read once to validate it, and again to send its rows.

`importer.py` is the entry point, and prints nothing. A source is a `Table` of text cells. `rows.py` parses
the cells in chunks, column by column. A column's fast path needs only a few calls into C. If it fails, the
cells are parsed one by one, so that an error can name the line and the cause. Checks across rows are queries
on a `TempDatabase`, so memory use does not grow with the row count.
"""
