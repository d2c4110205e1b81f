"""Checkpoints SQLite's write-ahead log (WAL) on a background thread, concurrently with commits."""

import os
from concurrent.futures import Future, ThreadPoolExecutor

import apsw

from toprank.store.driver import StoreUnavailableError

_PAGES_PER_CHECKPOINT = 4000
_MAX_WAL_PAGES = 32_000


class Checkpointer:
    def __init__(self, writer: apsw.Connection, connection: apsw.Connection) -> None:
        self._writer = writer
        self._connection = connection
        # Closing any descriptor of a file releases the process's locks on it, so keep this until `close`.
        self._file_descriptor = os.open(connection.filename, os.O_RDONLY)
        self._thread = ThreadPoolExecutor(1, "toprank-checkpoint")
        self._last_checkpoint: Future[None] | None = None
        self._pages_at_checkpoint = 0
        self._sync_error: Exception | None = None
        writer.set_wal_hook(self._on_commit)

    def raise_sync_error(self) -> None:
        """Raise `StoreUnavailableError` if an fsync has ever failed.

        After a failed fsync, the OS may have dropped the dirty pages and still report success for the next
        fsync. The WAL must therefore stay unchanged, so that the next startup checkpoints it again.
        """
        if self._sync_error:
            raise StoreUnavailableError(
                f"the disk failed to sync ({self._sync_error}); repair it and restart the server"
            )

    def stop(self) -> None:
        self._thread.shutdown()
        self._writer.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, bool(self._sync_error))
        self._connection.close()

    def close(self) -> None:
        """Call this only after all connections to the database are closed."""
        os.close(self._file_descriptor)

    def wait(self) -> None:
        if self._last_checkpoint:
            self._last_checkpoint.result()

    def _on_commit(self, _: apsw.Connection, __: str, wal_pages: int) -> int:
        self._pages_at_checkpoint = min(self._pages_at_checkpoint, wal_pages)
        if wal_pages >= _MAX_WAL_PAGES:
            # SQLite resets the WAL only if it is fully checkpointed between two transactions.
            self._last_checkpoint = self._thread.submit(self._run_checkpoint)
            self.wait()
        elif wal_pages - self._pages_at_checkpoint >= _PAGES_PER_CHECKPOINT and (
            not self._last_checkpoint or self._last_checkpoint.done()
        ):
            self._last_checkpoint, self._pages_at_checkpoint = (
                self._thread.submit(self._run_checkpoint),
                wal_pages,
            )
        return apsw.SQLITE_OK

    def _run_checkpoint(self) -> None:
        if self._sync_error:
            return
        try:
            self._connection.wal_checkpoint()
            # Otherwise SQLite would defer all syncing to the final checkpoint, which blocks commits.
            os.fsync(self._file_descriptor)
        except (apsw.Error, OSError) as error:
            # After other errors, such as a full disk, the next checkpoint retries the same pages.
            if isinstance(error, OSError) or getattr(error, "extendedresult", 0) == apsw.SQLITE_IOERR_FSYNC:
                self._sync_error = error
