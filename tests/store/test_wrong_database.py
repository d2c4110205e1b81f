import asyncpg
import pytest

from toprank.problem import StartupError
from toprank.store import Store
from toprank.store.postgres import PostgresDriver


async def test_conflicting_settings_table_is_reported_as_the_cause(postgres):
    connection = await asyncpg.connect(url := postgres.create_database())
    await connection.execute("CREATE TABLE settings (theme text)")
    await connection.close()
    with pytest.raises(StartupError, match="same name as one of toprank's"):
        await Store(PostgresDriver(url)).open()
