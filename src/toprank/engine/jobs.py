"""Changes too large for one transaction. Each step saves its progress, so any server can resume a job."""

import asyncio
import secrets
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from msgspec import Struct, msgpack

from toprank.engine.catalog import Catalog
from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.tasks import BackgroundTasks, log_failure
from toprank.engine.transaction import Transaction
from toprank.engine.transaction_manager import TransactionManager
from toprank.index.interface import Index
from toprank.rules.times import MAX_TIME, SECOND
from toprank.store import Store
from toprank.store.driver import StoreUnavailableError

_ABANDONMENT_TIMEOUT = 3 * SECOND
_MAX_BACKOFF_SECONDS = 60


class JobContext(Struct):
    """The dependencies that a step may use besides its transaction."""

    catalog: Catalog
    index: Index
    clock: Clock


class Job(Struct, tag=True, kw_only=True):
    """The class name and the field names of a job are a stored format."""

    done: bool = False

    async def run_step(self, transaction: Transaction, context: JobContext) -> None:
        """Does a bounded part of the work, and records the progress in the job's fields."""
        raise NotImplementedError

    def delays_closing(self, board_id: int) -> bool:
        """Whether the remaining steps can change the rankings of the board."""
        return False


class _Backoff(NamedTuple):
    delay_seconds: int
    retry_at: int


class Jobs:
    def __init__(
        self,
        store: Store,
        transactions: TransactionManager,
        context: JobContext,
        tasks: BackgroundTasks,
        job_types: Sequence[type[Job]],
    ) -> None:
        self._store = store
        self._transactions = transactions
        self._context = context
        self._tasks = tasks
        job_union: Any = reduce(or_, job_types)
        self._decode = msgpack.Decoder(list[job_union]).decode
        self._backoffs: dict[str, _Backoff] = {}
        self.failure_count = 0

    def add(self, transaction: Transaction, job: Job, start_delay: int = 0) -> str:
        """Stores `job` in `transaction`. It does not count as abandoned during `start_delay` microseconds."""
        job_id = secrets.token_hex(8)
        transaction.session.save_job(job_id, job, self._context.clock.now() + start_delay)
        return job_id

    async def list_unfinished(self) -> dict[str, Job]:
        jobs: dict[str, Job] = await self._store.read().list_jobs(self._decode)
        return {job_id: job for job_id, job in jobs.items() if not job.done}

    def start(self, job_id: str) -> asyncio.Task[None]:
        """Runs a job to completion, even if the request that started it is cancelled."""
        return self._tasks.start(self._run(job_id))

    def start_sequentially(self, job_ids: Sequence[str]) -> None:
        """Runs the jobs one after another in the background."""
        if job_ids:
            self._tasks.start(self._run_sequentially(job_ids))

    async def resume_abandoned(self) -> None:
        """Runs steps round-robin, so that a ban does not wait for a long or failing job."""
        resumed: list[str] = []
        while True:
            now = self._context.clock.now()
            job_ids = [*resumed, *await self._store.read().list_idle_job_ids(now - _ABANDONMENT_TIMEOUT)]
            self._backoffs = {job_id: self._backoffs[job_id] for job_id in self._backoffs.keys() & job_ids}
            due = [job_id for job_id in dict.fromkeys(job_ids) if self._get_backoff(job_id).retry_at <= now]
            if not due:
                return
            resumed = []
            for job_id in due:
                try:
                    if not await self._run_step(job_id):
                        resumed.append(job_id)
                except StoreUnavailableError:
                    raise
                except Exception as error:
                    delay_seconds = min(2 * self._get_backoff(job_id).delay_seconds, _MAX_BACKOFF_SECONDS)
                    retry_at = self._context.clock.now() + delay_seconds * SECOND
                    self._backoffs[job_id] = _Backoff(delay_seconds, retry_at)
                    log_failure("a job", error, retry_after_seconds=delay_seconds)

    async def finish_all(self) -> None:
        await self._run_sequentially(await self._store.read().list_idle_job_ids(MAX_TIME))

    def _get_backoff(self, job_id: str) -> _Backoff:
        return self._backoffs.get(job_id, _Backoff(1, 0))

    async def _run_sequentially(self, job_ids: Sequence[str]) -> None:
        for job_id in job_ids:
            await self._run(job_id)

    async def _run(self, job_id: str) -> None:
        while not await self._run_step(job_id):
            pass

    async def _run_step(self, job_id: str) -> bool:
        """Returns whether the job has finished, on this server or another."""
        try:
            async with self._transactions.begin() as transaction:
                job: Job | None = await transaction.session.lock_job(job_id, self._decode)
                if job is None:
                    return True
                if not job.done:
                    await job.run_step(transaction, self._context)
                if job.done:
                    transaction.session.delete_job(job_id)
                else:
                    transaction.session.save_job(job_id, job, self._context.clock.now())
        except Exception:
            self.failure_count += 1
            raise
        return job.done
