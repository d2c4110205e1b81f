"""The tables of a store format, found by running its migrations, and the queries that copy their rows."""

from contextlib import closing
from functools import cache
from string import ascii_lowercase

import apsw

from toprank.store.driver import QUERIES, Query


class TableSchema:
    def __init__(self, name: str, column_types: dict[str, str], primary_key: list[str]) -> None:
        if not primary_key or any(
            (column_type == "blob") != (column == "body") for column, column_type in column_types.items()
        ):
            raise ValueError(
                f"cannot back up table {name}: it must have a primary key, and no blob but `body`"
            )
        self.name = name
        self.columns = tuple(column_types)
        self.key_column_indexes = dict(
            zip(ascii_lowercase, map(self.columns.index, primary_key), strict=False)
        )
        """For each parameter of `next_page_query`, the index of the primary key column that supplies it."""
        names, key_columns = ", ".join(column_types), ", ".join(primary_key)
        select, order = f"SELECT {names} FROM {name}", f"ORDER BY {key_columns} LIMIT :limit"
        key_parameters = ", ".join(f":{parameter}" for parameter in self.key_column_indexes)
        self.first_page_query = Query(f"{select} {order}", returns=self.columns)
        self.next_page_query = Query(
            f"{select} WHERE ({key_columns}) > ({key_parameters}) {order}", returns=self.columns
        )
        input_columns = {f"input_{column}": column_type for column, column_type in column_types.items()}
        self.insert_query = Query(
            f"INSERT INTO {name} ({names}) SELECT {', '.join(input_columns)} FROM input_rows", input_columns
        )


@cache
def get_tables(migrations: tuple[str, ...]) -> dict[str, TableSchema]:
    with closing(apsw.Connection(":memory:")) as connection:
        for sql in (QUERIES["create_settings_table"][0].sql, *migrations):
            connection.execute(sql).fetchall()
        names = connection.execute("SELECT name FROM sqlite_schema WHERE type = 'table'").fetchall()
        return {str(name): _inspect_table(connection, str(name)) for (name,) in names}


def _inspect_table(connection: apsw.Connection, table: str) -> TableSchema:
    columns = connection.execute("SELECT name, lower(type) FROM pragma_table_info(?)", (table,))
    primary_key = connection.execute("SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk", (table,))
    return TableSchema(
        table,
        {str(name): str(column_type) for name, column_type in columns},
        [str(name) for (name,) in primary_key],
    )
