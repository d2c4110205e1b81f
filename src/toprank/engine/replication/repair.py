"""Resynchronizes a partition's index with the store, by replaying the feed or else by a rebuild."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from toprank.engine.catalog import BoardState, Catalog, Partition, build_board_not_found_problem
from toprank.engine.replication.replay import fill_staging_index, get_head_log_position, replay_feed
from toprank.engine.runtime.tasks import BackgroundTasks, log_failure
from toprank.index.interface import StaleIndexError
from toprank.rules.feed import Commit
from toprank.store import Store

_READ_WAIT_TIMEOUT_SECONDS = 0.25
_RETRY_DELAY_SECONDS = 0.2


class Repairer:
    def __init__(
        self,
        store: Store,
        catalog: Catalog,
        tasks: BackgroundTasks,
        read_feed: Callable[[Partition], Awaitable[None]],
    ) -> None:
        self._store = store
        self._catalog = catalog
        self._tasks = tasks
        self._read_feed = read_feed
        self._catch_up_semaphore = asyncio.Semaphore(8)
        self._rebuild_semaphore = asyncio.Semaphore(4)
        self.rebuild_count = 0

    def start_repair(self, partition: Partition) -> asyncio.Task[None]:
        """Return the partition's repair task. While it runs, only it applies the feed to the index."""
        if partition.repair_task is None:
            partition.repair_task = self._tasks.start(self._repair_partition(partition))
            partition.repair_started_at = time.monotonic()
        return partition.repair_task

    async def wait_for_repair(self, state: BoardState) -> bool:
        """Repair the board after a failed read. Returns whether that finished in time to retry the read."""
        partitions = [
            partition for partition in state.partitions if partition.repair_task
        ] or state.partitions
        repair_tasks = [self.start_repair(partition) for partition in partitions]
        timeout_seconds = (
            min(partition.repair_started_at for partition in partitions)
            + _READ_WAIT_TIMEOUT_SECONDS
            - time.monotonic()
        )
        return timeout_seconds > 0 and not (await asyncio.wait(repair_tasks, timeout=timeout_seconds))[1]

    def start_rebuild(self, partition: Partition, on_progress: Callable[[int], None]) -> asyncio.Task[None]:
        """Rebuild a partition on request. The current index serves reads until the new one is complete."""

        async def rebuild_with_retries() -> None:
            while not await self._rebuild_partition(partition, on_progress):
                if await get_head_log_position(self._store, partition.id) is None:
                    raise build_board_not_found_problem(partition.state.board.name)
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
            await asyncio.wait([self.start_repair(partition)])

        return self._tasks.start(rebuild_with_retries())

    async def _rebuild_partition(
        self, partition: Partition, on_progress: Callable[[int], None] = lambda row_count: None
    ) -> bool:
        """Build and publish a staging index.

        Returns False if another rebuild of `partition` is in progress, or if its board was deleted.
        """
        async with self._rebuild_semaphore:
            log_position = await get_head_log_position(self._store, partition.id)
            staging_index = log_position and await partition.shard.create_staging_index(log_position)
            if log_position is None or staging_index is None:
                return False
            try:
                board = partition.state.board
                periods = await self._store.read().list_indexed_period_ids(board.id)
                await fill_staging_index(
                    self._store,
                    board,
                    partition.id,
                    staging_index,
                    log_position,
                    periods,
                    lambda commit: staging_index.apply_step(commit.step),
                    on_progress,
                )
                await staging_index.publish()
                self.rebuild_count += 1
                partition.indexed_position = 0
            finally:
                await staging_index.discard()
        return True

    async def _repair_partition(self, partition: Partition) -> None:
        is_reported = False
        while (
            partition.id in self._catalog.feeds
        ):  # A read may fail, and so get here, after a board's deletion.
            try:
                # Do most of the work without `partition.lock`, which writes need in order to return.
                if await self._catch_up_index(partition) or await self._rebuild_partition(partition):
                    async with partition.lock:
                        await self._read_feed(partition)
                        if await self._catch_up_index(partition):
                            partition.repair_task, partition.indexed_position = None, 0
                            self._catalog.set_min_position(partition, partition.log_position.position)
                            return
            except Exception as error:
                if not is_reported:
                    log_failure(f"repairing the index of board {partition.state.board.name!r}", error)
                is_reported = True
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _catch_up_index(self, partition: Partition) -> bool:
        async with self._catch_up_semaphore:
            log_position = await partition.shard.get_log_position()
            if log_position is None:
                return False
            partition.indexed_position = 0
            return (
                await replay_feed(
                    self._store, partition.id, log_position, lambda commit: index_commit(partition, commit)
                )
                is not None
            )


async def index_commit(partition: Partition, commit: Commit) -> None:
    """Apply `commit` to the index, unless another server has already applied it."""
    log_position = commit.step.log_position
    if partition.indexed_position <= log_position.position:
        index_log_position = await partition.shard.apply_step(commit.step)
        if index_log_position is None or (
            index_log_position != log_position and index_log_position.position <= log_position.position
        ):
            raise StaleIndexError(
                f"the index of partition {partition.id} is not at the predecessor of "
                f"log position {log_position.position}"
            )
        partition.indexed_position = index_log_position.position
