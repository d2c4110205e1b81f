"""Backs up a store to a file, and restores a file into an empty SQLite or PostgreSQL store."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path

from msgspec import Raw, msgpack

from toprank.problem import StartupError
from toprank.store import Store, backup_file
from toprank.store.backup_file import BackupEncoder, Header, InvalidBackupError, TableFrame
from toprank.store.driver import StoreUnavailableError
from toprank.store.epochs import rotate_epoch
from toprank.store.migrate import MIGRATIONS, apply_migrations
from toprank.store.schema import TableSchema, get_tables
from toprank.store.session import StoreSession

_EXCLUDED_TABLES = {"feed"}
"""After a restore the index is rebuilt from the standings, so the feed would never be read."""
_INITIAL_ROWS_PER_FRAME = 16
_MAX_ROWS_PER_FRAME = 4096
_TARGET_FRAME_BYTES = 1024 * 1024
_split_bodies = msgpack.Decoder(list[Raw]).decode


async def stream_backup(
    store: Store, now: int, migrations: Sequence[str] = MIGRATIONS
) -> AsyncGenerator[bytes, None]:
    """Yield the backup file in chunks. A snapshot stays open until the last one, so consume them promptly."""
    encoder = BackupEncoder()
    async with store.open_snapshot() as session:
        store_format = int((await session.get_settings())["format"])
        if store_format > len(migrations):
            raise StoreUnavailableError(
                "a newer toprank has migrated it; take the backup through a server of that version"
            )
        yield encoder.encode_header(Header(store_format, now))
        for table in get_tables(tuple(migrations[:store_format])).values():
            if table.name not in _EXCLUDED_TABLES:
                async for frame in _encode_table_frames(session, table):
                    yield await asyncio.to_thread(encoder.encode_frame, frame)
    yield encoder.encode_trailer()


async def _encode_table_frames(session: StoreSession, table: TableSchema) -> AsyncGenerator[bytes, None]:
    query, limit = table.first_page_query, _INITIAL_ROWS_PER_FRAME
    after: dict[str, object] = {}
    while True:
        columns = await session.queue_query(query, **after, limit=limit)
        keys = {parameter: columns[index] for parameter, index in table.key_column_indexes.items()}
        if not all(keys.values()):
            return
        yield (
            frame := msgpack.encode(TableFrame(table.name, dict(zip(table.columns, columns, strict=True))))
        )
        query, after = table.next_page_query, {parameter: values[-1] for parameter, values in keys.items()}
        # The row count adapts, because a row can be a few bytes or a complete webhook payload.
        limit = max(1, min(2 * limit, limit * _TARGET_FRAME_BYTES // len(frame), _MAX_ROWS_PER_FRAME))


async def restore_from_backup(
    path: Path,
    store: Store,
    migrations: Sequence[str] = MIGRATIONS,
    on_progress: Callable[[int], object] = lambda row_count: None,
) -> Header:
    """`store` must not be open. It is not modified until the entire file has been verified."""
    header = backup_file.verify_backup(path)
    if header.format > len(migrations):
        raise InvalidBackupError(
            f"the backup has format {header.format}, but this toprank reads formats up to {len(migrations)}: "
            "upgrade toprank"
        )
    await store.driver.open()
    try:
        # The `restoring` flag is committed first, so that after a crash no server initializes the empty store
        # as a new installation.
        async with store.write(exclusive=True) as session:
            await _mark_restoring(session)
        async with store.write(exclusive=True) as session:
            await _mark_restoring(session)
            await _load_tables(session, path, tuple(migrations[: header.format]), on_progress)
            session.save_settings(**rotate_epoch(await apply_migrations(session, migrations)))
            # `stamp` holds transaction ids of the source database, which are meaningless in this one.
            session.execute("UPDATE lanes SET stamp = 0")
    finally:
        await store.close()
    return header


async def _mark_restoring(session: StoreSession) -> None:
    session.create_settings_table()
    if (await session.get_settings()).keys() - {"restoring"}:
        raise StartupError(
            "this store already holds data, and a restore never overwrites data: "
            "restore into a new directory or an empty database, before any server starts on it"
        )
    session.save_settings(restoring=1)


async def _load_tables(
    session: StoreSession, path: Path, migrations: tuple[str, ...], on_progress: Callable[[int], object]
) -> None:
    session.execute("DELETE FROM settings")
    await apply_migrations(session, migrations)
    tables = get_tables(migrations)
    for name in tables:
        # The backup contains its own copy of the rows that migrations insert.
        session.execute(f"DELETE FROM {name}")
    for frame in backup_file.read_table_frames(path):
        table, columns = tables[frame.table], frame.columns
        if "body" in columns:
            columns["body"] = list(map(bytes, _split_bodies(columns["body"])))
        rows = list(zip(*(columns[name] for name in table.columns), strict=True))
        await session.queue_query(table.insert_query, rows)
        on_progress(len(rows))
