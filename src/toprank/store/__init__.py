"""Durable SQL storage for submissions, standings and the change feed. It contains no ranking rules."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from toprank.problem import StartupError
from toprank.store.driver import Driver, StoreUnavailableError
from toprank.store.epochs import get_board_epoch
from toprank.store.migrate import MIGRATIONS, apply_migrations
from toprank.store.session import StoreSession


class Store:
    epoch: str
    """Distinguishes this installation from others that use the same index server."""
    secret: bytes
    """The key of the hashes that authenticate tokens and that identify erased players."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.snapshot_count = 0

    async def open(self, migrations: Sequence[str] = MIGRATIONS, *, create: bool = True) -> None:
        """If `create` is false, an uninitialized database raises `StartupError` and is not modified."""
        await self.driver.open()
        try:
            async with self.write(exclusive=True) as session:
                settings = await apply_migrations(session, migrations, create=create)
                self.epoch, self.secret = settings["epoch"], bytes.fromhex(settings["secret"])
                self._settings = settings
        except BaseException as error:
            await self.driver.close()
            if isinstance(error, StoreUnavailableError):
                raise StartupError(error.detail) from None
            raise

    async def close(self) -> None:
        await self.driver.close()

    def get_board_epoch(self, board_id: int) -> str:
        """Return the epoch in which the board was created. Unlike `epoch`, it survives a restore."""
        return get_board_epoch(board_id, self._settings)

    @asynccontextmanager
    async def open_snapshot(self) -> AsyncIterator[StoreSession]:
        """All reads in the block see the store as of the first read."""
        self.snapshot_count += 1
        try:
            snapshot = await self.driver.open_snapshot()
            try:
                yield StoreSession(snapshot)
            finally:
                await snapshot.release()
        finally:
            self.snapshot_count -= 1

    def read(self) -> StoreSession:
        return StoreSession(self.driver)

    @asynccontextmanager
    async def write(self, *, exclusive: bool = False) -> AsyncIterator[StoreSession]:
        """Open a transaction that commits durably when the block exits, or rolls back if it raises."""
        transaction = await self.driver.begin_transaction(exclusive=exclusive)
        try:
            session = StoreSession(transaction)
            try:
                yield session
            finally:
                await session.wait_for_flush()
            await transaction.commit(session.pop_queued_calls())
        finally:
            await transaction.release()
