"""SQLite-specific failure handling."""

import errno
import os

import pytest

from toprank.store import Store, checkpointer
from toprank.store.driver import StoreUnavailableError
from toprank.store.rows import PartitionRow
from toprank.store.sqlite import FILE_NAME, SqliteDriver


async def save_partition(store, partition_id):
    async with store.write() as session:
        session.save_partitions([PartitionRow(partition_id, 1, 0, 7, 0)])


async def test_wal_is_kept_for_the_next_startup_after_a_failed_fsync(tmp_path, open_store, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    await (store := Store(SqliteDriver(tmp_path))).open()
    with monkeypatch.context() as patch:
        patch.setattr(checkpointer, "_MAX_WAL_PAGES", 1)
        patch.setattr(os, "fsync", raise_io_error)
        await save_partition(store, 1)
    with pytest.raises(StoreUnavailableError, match="failed to sync"):
        await save_partition(store, 2)
    await store.close()
    # Simulate the loss of the pages that were not synced.
    (tmp_path / FILE_NAME).write_bytes(bytes((tmp_path / FILE_NAME).stat().st_size))
    reopened = await open_store(SqliteDriver(tmp_path))
    assert list(await reopened.read().get_partitions(range(1, 3))) == [1]


async def test_transaction_cannot_commit_after_an_automatic_rollback(tmp_path, open_store):
    store = await open_store(SqliteDriver(tmp_path))
    with pytest.raises(StoreUnavailableError, match="earlier step"):
        async with store.write() as session:
            session.execute("PRAGMA max_page_count = 1")
            session.execute("INSERT INTO keys VALUES ('big', zeroblob(1000000))")
            with pytest.raises(StoreUnavailableError, match="full"):
                await session.flush()
            session.save_partitions([PartitionRow(1, 1, 0, 7, 0)])
    assert not await store.read().get_partitions(range(1, 2))
