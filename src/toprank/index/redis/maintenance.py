"""Operations that visit every view of a partition, in batches so that Redis is never blocked for long."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from toprank.index.interface import IndexUnavailableError
from toprank.index.redis.scripts import MAINTENANCE_SCRIPT, PartitionScripts
from toprank.rules.feed import View

_VIEWS_PER_BATCH = 1000
_RETRY_DELAY_SECONDS = 0.5


async def scan_views(scripts: PartitionScripts, is_staging: bool) -> dict[View, int] | int:
    """Check every view. Return the views' sizes, or an error code if the generation cannot be read."""
    sizes: dict[View, int] = {}
    first_token, cursors = None, ("0", (), "0")
    while cursors:
        result = await scripts.call(
            MAINTENANCE_SCRIPT, "scan_views", is_staging, _VIEWS_PER_BATCH, *cursors, cost=_VIEWS_PER_BATCH
        )
        if isinstance(result, int):
            return result
        token, views, cursors = result
        first_token = first_token or token
        if token != first_token:
            return await scan_views(scripts, is_staging)
        sizes.update({(period, segment.decode()): size for period, segment, size in views if size})
    return sizes


async def sweep_garbage(scripts: PartitionScripts) -> None:
    """Free all keys that no generation refers to. Progress is stored in Redis, so any server can resume."""
    cursor = b"0"
    while cursor:
        cursor = await scripts.call(
            MAINTENANCE_SCRIPT, "sweep_garbage", cursor, _VIEWS_PER_BATCH, cost=_VIEWS_PER_BATCH
        )


class MaintenanceTasks:
    """An index's background tasks. Partitions are swept one at a time, to leave capacity for reads."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._pending_sweeps: dict[PartitionScripts, None] = {}
        self._sweep_task: asyncio.Task[None] | None = None

    def start_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def schedule_sweep(self, scripts: PartitionScripts) -> None:
        self._pending_sweeps[scripts] = None
        if self._sweep_task is None or self._sweep_task.done():
            self._sweep_task = self.start_task(self._run_pending_sweeps())

    async def stop(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    async def _run_pending_sweeps(self) -> None:
        while self._pending_sweeps:
            scripts = next(iter(self._pending_sweeps))
            del self._pending_sweeps[scripts]
            try:
                await sweep_garbage(scripts)
            except IndexUnavailableError:
                self._pending_sweeps[scripts] = None
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
