import gzip
import random
import zlib
from contextlib import suppress

import pytest
from msgspec import msgpack

from toprank.problem import StartupError
from toprank.store import Store
from toprank.store.backup import restore_from_backup, stream_backup
from toprank.store.backup_file import InvalidBackupError
from toprank.store.migrate import MIGRATIONS
from toprank.store.schema import get_tables
from toprank.store.sqlite import SqliteDriver

FUTURE_MIGRATIONS = [
    *MIGRATIONS,
    """ALTER TABLE profiles ADD COLUMN mood text;
    CREATE TABLE badges (id bigint NOT NULL PRIMARY KEY, title text);
    INSERT INTO badges VALUES (0, 'seeded');
    UPDATE profiles SET mood = 'migrated'""",
]


def list_tables(migrations):
    return [table for name, table in get_tables(tuple(migrations)).items() if name != "settings"]


async def fill_every_table(store, migrations=MIGRATIONS, numbers=range(1, 101)):
    value_factories = {
        "bigint": lambda number: (-1) ** number * (2**63 - number),
        "text": lambda number: f'{"aZé😀"[number % 4]} "{number}\\',
        "blob": lambda number: msgpack.encode([number, b"\0\xff"]),
    }
    async with store.write() as session:
        for table in list_tables(migrations):
            rows = [
                [
                    value_factories[column_type](number)
                    for column_type in table.insert_query.input_columns.values()
                ]
                for number in numbers
            ]
            await session.queue_query(table.insert_query, rows)
        session.save_names({f"only a name {numbers[0]}": "x"})
        session.execute("UPDATE lanes SET stamp = 0")


async def read_tables(store, migrations=MIGRATIONS):
    session = store.read()
    return {
        table.name: await session.queue_query(table.first_page_query, limit=1000)
        for table in list_tables(migrations)
    }


async def write_backup(store, path, migrations=MIGRATIONS):
    path.write_bytes(b"".join([chunk async for chunk in stream_backup(store, 0, migrations)]))
    return path


@pytest.fixture
async def source_store(open_store, tmp_path):
    await fill_every_table(store := await open_store(SqliteDriver(tmp_path / "source")))
    return store


@pytest.fixture
async def backup_path(source_store, tmp_path):
    return await write_backup(source_store, tmp_path / "backup")


@pytest.mark.parametrize("migrations", [MIGRATIONS, FUTURE_MIGRATIONS], ids=["current", "future"])
async def test_every_table_except_the_feed_round_trips(create_driver, open_store, tmp_path, migrations):
    store = first_store = await open_store(SqliteDriver(tmp_path / "first"), migrations)
    await fill_every_table(first_store, migrations)
    expected = await read_tables(first_store, migrations)
    assert all(len(columns[0]) >= 100 for columns in expected.values())
    for driver in (create_driver, lambda: SqliteDriver(tmp_path / "last")):
        await restore_from_backup(
            await write_backup(store, tmp_path / "backup", migrations), Store(driver()), migrations
        )
        store = await open_store(driver(), migrations)
        actual = await read_tables(store, migrations)
        assert actual["feed"][0] == []
        assert {**actual, "feed": expected["feed"]} == expected
        assert store.secret == first_store.secret


async def test_backup_is_a_consistent_snapshot(store, open_store, tmp_path):
    await fill_every_table(store)
    expected, chunks = await read_tables(store), []
    async for chunk in stream_backup(store, 0):
        chunks.append(chunk)
        await fill_every_table(store, numbers=[1000 + len(chunks)])
    (tmp_path / "backup").write_bytes(b"".join(chunks))
    await restore_from_backup(tmp_path / "backup", Store(SqliteDriver(tmp_path / "copy")))
    actual = await read_tables(await open_store(SqliteDriver(tmp_path / "copy")))
    assert {**actual, "feed": expected["feed"]} == expected


async def test_an_older_backup_is_migrated_with_its_rows(backup_path, create_driver, open_store):
    await restore_from_backup(backup_path, Store(create_driver()), FUTURE_MIGRATIONS)
    actual = await read_tables(await open_store(create_driver(), FUTURE_MIGRATIONS), FUTURE_MIGRATIONS)
    assert set(actual["profiles"][-1]) == {"migrated"}
    assert actual["badges"] == [[0], ["seeded"]]


async def test_newer_backup_is_rejected(open_store, tmp_path):
    backup_path = await write_backup(
        await open_store(SqliteDriver(tmp_path / "new"), FUTURE_MIGRATIONS),
        tmp_path / "backup",
        FUTURE_MIGRATIONS,
    )
    with pytest.raises(InvalidBackupError, match=f"format {len(FUTURE_MIGRATIONS)}.*upgrade toprank"):
        await restore_from_backup(backup_path, Store(SqliteDriver(tmp_path / "copy")))
    backup_path.write_bytes(gzip.compress(b"toprank backup 2\n"))
    with pytest.raises(InvalidBackupError, match=r"version 2.*upgrade toprank"):
        await restore_from_backup(backup_path, Store(SqliteDriver(tmp_path / "copy")))


async def test_a_restored_store_has_a_new_epoch_and_its_boards_keep_theirs(
    source_store, open_store, tmp_path
):
    stores = [source_store]
    for number, last_board_id in enumerate([2, 2, 5]):
        async with stores[-1].write() as session:
            session.save_settings(last_board_id=last_board_id)
        directory = tmp_path / str(number)
        await restore_from_backup(
            await write_backup(stores[-1], tmp_path / "backup"), Store(SqliteDriver(directory))
        )
        stores.append(await open_store(SqliteDriver(directory)))
    epochs = [store.epoch for store in stores]
    assert len(set(epochs)) == 4
    assert [stores[-1].get_board_epoch(board_id) for board_id in (1, 2, 3, 5, 6)] == [
        epochs[index] for index in (0, 0, 2, 2, 3)
    ]


async def test_restore_resets_transaction_ids(source_store, create_driver, open_store, tmp_path):
    async with source_store.write() as session:
        session.execute("UPDATE lanes SET stamp = 1000000")
    await restore_from_backup(await write_backup(source_store, tmp_path / "backup"), Store(create_driver()))
    session = (await open_store(create_driver())).read()
    assert (len(await session.get_partitions_since(0)), len(await session.get_partitions_since(1))) == (
        100,
        0,
    )


async def test_restore_does_not_overwrite_a_non_empty_store(backup_path, create_driver, open_store):
    await restore_from_backup(backup_path, Store(create_driver()))
    with pytest.raises(StartupError, match="already holds data"):
        await restore_from_backup(backup_path, Store(create_driver()))
    assert len((await read_tables(await open_store(create_driver())))["boards"][0]) == 100


async def test_truncated_or_corrupt_file_does_not_modify_the_store(backup_path, tmp_path):
    compressed, rng = backup_path.read_bytes(), random.Random(1)
    uncompressed = gzip.decompress(compressed)

    def flip_byte(data, index):
        return data[:index] + bytes([data[index] ^ 0xFF]) + data[index + 1 :]

    corrupt_files = [
        b"",
        b"player,score\n",
        gzip.compress(b"other"),
        compressed[:-1],
        compressed + b"more",
        compressed + compressed,
    ]
    for _ in range(30):
        corrupt_files += [
            compressed[: rng.randrange(len(compressed))],
            flip_byte(compressed, rng.randrange(10, len(compressed))),
        ]
        corrupt_files += [gzip.compress(uncompressed[: rng.randrange(len(uncompressed))], 1)]
        corrupt_files += [gzip.compress(flip_byte(uncompressed, rng.randrange(len(uncompressed))), 1)]
    for content in corrupt_files:
        with suppress(EOFError, zlib.error, gzip.BadGzipFile):
            if gzip.decompress(content) == uncompressed:
                continue  # A flipped byte can be another valid DEFLATE encoding of the same data.
        backup_path.write_bytes(content)
        with pytest.raises(InvalidBackupError):
            await restore_from_backup(backup_path, Store(SqliteDriver(tmp_path / "copy")))
    assert not (tmp_path / "copy").exists()


async def test_interrupted_restore_blocks_startup_and_can_be_retried(backup_path, create_driver, open_store):
    def crash(row_count):
        if row_count == 32:
            raise RuntimeError("simulated crash")

    with pytest.raises(RuntimeError):
        await restore_from_backup(backup_path, Store(create_driver()), on_progress=crash)
    with pytest.raises(StartupError, match="did not finish"):
        await open_store(create_driver())
    await restore_from_backup(backup_path, Store(create_driver()))
    assert len((await read_tables(await open_store(create_driver())))["audit"][0]) == 100


@pytest.mark.parametrize("columns", ["id bigint", "id bigint PRIMARY KEY, picture blob"])
def test_unsupported_table_raises_instead_of_being_skipped(columns):
    with pytest.raises(ValueError, match="extras"):
        get_tables((*MIGRATIONS, f"CREATE TABLE extras ({columns})"))
