"""Translates the shared SQL for PostgreSQL, and merges calls into as few statements as is safe."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from toprank.store.driver import PARAMETER_PATTERN, Call, Query, pack_array

_MAX_CALLS_PER_STATEMENT = 16
_POSTGRES_TYPES = {"bigint": "bigint", "text": "text", "blob": "bytea"}
# A transaction that is not yet visible to a snapshot has an id of at least that snapshot's xmin.
_SQL_BY_PLACEHOLDER = {
    "CURRENT_TRANSACTION_ID": "pg_current_xact_id()::text::bigint",
    "OLDEST_TRANSACTION_ID": "pg_snapshot_xmin(pg_current_snapshot())::text::bigint",
}
_WRITE_PATTERN = re.compile(r"(?:INSERT INTO|UPDATE|DELETE FROM)\s+(\w+)")
_JOIN_PATTERN = re.compile(
    r"input_rows\s+CROSS JOIN\s+(\w+)(?:\s+AS (\w+))?\s+WHERE\s+(.*?)"
    r"(?=\s+(?:GROUP BY|ORDER BY|LIMIT|FOR UPDATE|ON CONFLICT)\b|\Z)",
    re.DOTALL,
)
_DELETE_PATTERN = re.compile(
    r"DELETE FROM (\w+)\s+WHERE (\([\w, ]+\)|\w+) IN\s+\(SELECT ([\w, ]+) FROM input_rows\)"
)


def is_ddl(query: Query) -> bool:
    return not query.returns and not _WRITE_PATTERN.match(query.sql)


def translate_ddl(query: Query) -> str:
    sql = re.sub(r"\btext\b", 'text COLLATE "C"', query.sql)
    return re.sub(r"\bblob\b", "bytea", sql).replace("WITHOUT ROWID", "")


def split_into_batches(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """Yield batches that can share a statement and its snapshot: reads, then writes to distinct tables."""
    batch: list[Call] = []
    written_tables: set[str] = set()
    is_batch_closed = False
    for call in calls:
        words, table, needs_own_statement = _analyze_query(call.query)
        needs_new_snapshot = written_tables and (table is None or not written_tables.isdisjoint(words))
        if batch and (
            is_batch_closed
            or needs_own_statement
            or needs_new_snapshot
            or len(batch) == _MAX_CALLS_PER_STATEMENT
        ):
            yield batch
            batch, written_tables = [], set()
        batch.append(call)
        is_batch_closed = needs_own_statement
        if table:
            written_tables.add(table)
    if batch:
        yield batch


@lru_cache(maxsize=1024)
def build_statement(queries: tuple[Query, ...]) -> str:
    """Build a statement that returns one row: for each query, its row count and then its columns."""
    parameter_numbers = count(1)
    ctes, outputs, sources = [], [], []
    for index, query in enumerate(queries):
        sql = _translate_query(query, parameter_numbers)
        if query.returns:
            aggregates = ", ".join(
                "string_agg(body, ''::bytea)" if name == "body" else f"array_agg({name})"
                for name in query.returns
            )
            sources.append(f"(SELECT count(*), {aggregates} FROM ({sql}) AS result_rows) AS step{index}")
            outputs.append(f"step{index}.*")
        else:
            # Selecting each CTE's count makes the writes acquire their locks in call order. PostgreSQL does
            # not guarantee this order, but another order can at worst cause a deadlock and a 503.
            ctes.append(f"step{index} AS ({sql} RETURNING 1)")
            outputs.append(f"(SELECT count(*) FROM step{index})")
    clauses = {"WITH": ctes, "SELECT": outputs, "FROM": sources}
    return " ".join(f"{keyword} {', '.join(items)}" for keyword, items in clauses.items() if items)


def build_arguments(batch: Sequence[Call]) -> list[Any]:
    values: list[Any] = []
    for call in batch:
        values += zip(*call.rows, strict=True)
        values += [call.parameters[name] for name in call.query.parameters]
    return values


def set_results(batch: Sequence[Call], row: Sequence[Any]) -> None:
    values = iter(row)
    for call in batch:
        row_count = next(values)
        call.result = [
            pack_array(row_count, next(values) or b"") if name == "body" else next(values) or []
            for name in call.query.returns
        ]


@lru_cache(maxsize=1024)
def _analyze_query(query: Query) -> tuple[frozenset[str], str | None, bool]:
    """Return the query's SQL words, the table that it writes, and whether it needs its own statement."""
    write_match = _WRITE_PATTERN.match(query.sql)
    # Queries after a lock need a new snapshot, to see what was committed during the wait.
    needs_own_statement = is_ddl(query) or "FOR UPDATE" in query.sql
    return (
        frozenset(re.findall(r"\w+", query.sql)),
        write_match[1] if write_match else None,
        needs_own_statement,
    )


def _translate_query(query: Query, parameter_numbers: Iterator[int]) -> str:
    arrays = ", ".join(
        f"${next(parameter_numbers)}::{_POSTGRES_TYPES[column_type]}[]"
        for column_type in query.input_columns.values()
    )
    placeholders = {name: f"${next(parameter_numbers)}" for name in query.parameters}
    sql = _force_seeks(PARAMETER_PATTERN.sub(lambda match: placeholders[match[1]], query.sql))
    for name, expression in _SQL_BY_PLACEHOLDER.items():
        sql = sql.replace(name, expression)
    if not query.input_columns:
        return sql
    names = ", ".join(query.input_columns)
    columns = ", ".join(
        f'{name} COLLATE "C" AS {name}' if column_type == "text" else name
        for name, column_type in query.input_columns.items()
    )
    source = f"unnest({arrays}) WITH ORDINALITY AS input_rows ({names}, row_number)"
    return f"WITH input_rows AS (SELECT row_number - 1 AS row_index, {columns} FROM {source}) {sql}"


def _force_seeks(sql: str) -> str:
    """Force a nested loop over `input_rows` with an index lookup for each row, as in SQLite.

    Otherwise the planner scans a table that was empty at planning time, however large it has grown. It cannot
    reorder a lateral subquery, and OFFSET prevents it from flattening one.
    """

    def rewrite_join(match: re.Match[str]) -> str:
        table, alias = match[1], match[2] or match[1]
        seek = f"SELECT * FROM {table} AS {alias} WHERE {match[3]} OFFSET 0"
        return f"input_rows CROSS JOIN LATERAL ({seek}) AS {alias}"

    def rewrite_delete(match: re.Match[str]) -> str:
        # An update changes a row's ctid, so the caller must hold a lock that prevents concurrent updates.
        input_key = ", ".join(f"input_rows.{name.strip()}" for name in match[3].split(","))
        seek = f"SELECT ctid FROM {match[1]} WHERE {match[2]} = ({input_key}) OFFSET 0"
        ctid_query = f"SELECT matched.ctid FROM input_rows CROSS JOIN LATERAL ({seek}) AS matched"
        return f"DELETE FROM {match[1]} WHERE ctid = ANY (ARRAY({ctid_query}))"

    return _DELETE_PATTERN.sub(rewrite_delete, _JOIN_PATTERN.sub(rewrite_join, sql))
