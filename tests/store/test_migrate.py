import asyncio

import pytest

from toprank.problem import StartupError
from toprank.store import Store
from toprank.store.migrate import MIGRATIONS
from toprank.store.postgres import PostgresDriver
from toprank.store.rows import Profile
from toprank.store.sqlite import SqliteDriver

FUTURE_MIGRATION = "ALTER TABLE profiles ADD COLUMN motto text; UPDATE profiles SET name = name || '!'"


@pytest.fixture
async def old_epoch(create_driver):
    store = Store(create_driver())
    await store.open()
    async with store.write() as session:
        session.save_names({"a": "Ana"})
    await store.close()
    return store.epoch


async def open_and_read_store(driver, migrations):
    store = Store(driver)
    await store.open(migrations)
    try:
        return (
            store.epoch,
            int((await store.read().get_settings())["format"]),
            await store.read().get_profiles(["a"]),
        )
    finally:
        await store.close()


async def test_a_later_migration_runs_once_on_existing_data(create_driver, old_epoch):
    for _ in range(2):
        actual = await open_and_read_store(create_driver(), [*MIGRATIONS, FUTURE_MIGRATION])
        assert actual == (old_epoch, len(MIGRATIONS) + 1, {"a": Profile("Ana!")})


async def test_failed_migration_keeps_the_old_format(create_driver, old_epoch):
    with pytest.raises(Exception, match="nowhere"):
        await open_and_read_store(create_driver(), [*MIGRATIONS, FUTURE_MIGRATION, "DELETE FROM nowhere"])
    assert await open_and_read_store(create_driver(), MIGRATIONS) == (
        old_epoch,
        len(MIGRATIONS),
        {"a": Profile("Ana")},
    )
    assert (await open_and_read_store(create_driver(), [*MIGRATIONS, FUTURE_MIGRATION]))[2] == {
        "a": Profile("Ana!")
    }


async def test_newer_format_is_rejected(create_driver):
    await open_and_read_store(create_driver(), [*MIGRATIONS, FUTURE_MIGRATION])
    with pytest.raises(StartupError, match=rf"has format {len(MIGRATIONS) + 1}.*upgrade toprank"):
        await open_and_read_store(create_driver(), MIGRATIONS)


async def test_concurrent_startups_initialize_the_store_once(database, open_store):
    stores = await asyncio.gather(*(open_store(PostgresDriver(database)) for _ in range(6)))
    assert len({store.epoch for store in stores}) == 1


async def test_data_directory_is_locked_against_a_second_server(tmp_path, open_store):
    first = await open_store(SqliteDriver(tmp_path))
    with pytest.raises(StartupError, match="another toprank server is using the data directory"):
        await open_store(SqliteDriver(tmp_path))
    assert (await first.read().get_settings())["epoch"] == first.epoch
