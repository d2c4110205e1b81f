import asyncpg
import pytest

from toprank.store import Store
from toprank.store.migrate import MIGRATIONS
from toprank.store.postgres import PostgresDriver
from toprank.store.sqlite import SqliteDriver


@pytest.fixture
async def database(postgres, request):
    """The URL of an empty database with default settings that the store must override."""
    name = f"store_{abs(hash(request.node.nodeid))}"
    admin = await asyncpg.connect(postgres.url)
    await admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en'")
    await admin.execute(f"ALTER DATABASE {name} SET synchronous_commit = off")
    await admin.execute(f"ALTER DATABASE {name} SET default_transaction_isolation = serializable")
    await admin.close()
    return f"{postgres.url.rpartition('/')[0]}/{name}"


@pytest.fixture(params=["sqlite", "postgres"])
def create_driver(request, tmp_path):
    """A factory of drivers that all use the same database."""
    if request.param == "sqlite":
        return lambda: SqliteDriver(tmp_path)
    url = request.getfixturevalue("database")
    return lambda: PostgresDriver(url)


@pytest.fixture
async def open_store():
    stores = []

    async def open_store(driver, migrations=MIGRATIONS):
        store = Store(driver)
        await store.open(migrations)
        stores.append(store)
        return store

    yield open_store
    for store in stores:
        await store.close()


@pytest.fixture
async def store(create_driver, open_store):
    return await open_store(create_driver())
