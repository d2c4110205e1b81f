"""Backups of a running server."""

from contextlib import aclosing

from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.spool import Chunks, Spooler
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.engine.transaction_manager import TransactionManager
from toprank.rules.access import Caller
from toprank.store import Store
from toprank.store.backup import stream_backup


class Backups:
    def __init__(
        self, store: Store, transactions: TransactionManager, clock: Clock, tasks: BackgroundTasks
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._clock = clock
        self.spooler = Spooler("backups", 1, tasks)

    async def start(self, caller: Caller) -> Chunks:
        return await self.spooler.start(self._audit_and_stream_backup(caller))

    async def _audit_and_stream_backup(self, caller: Caller) -> Chunks:
        await self._transactions.append_audit(caller, "backup")
        async with aclosing(stream_backup(self._store, self._clock.now())) as chunks:
            async for chunk in chunks:
                yield chunk
