import asyncpg
import pytest

from toprank.engine.backends import open_existing_store
from toprank.problem import StartupError


async def test_uninitialized_database_is_rejected_and_not_modified(postgres, tmp_path):
    url = postgres.create_database()
    with pytest.raises(StartupError, match="has ever run"):
        async with open_existing_store(tmp_path, url):
            pass
    connection = await asyncpg.connect(url)
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    await connection.close()
    assert tables == []
