"""Reads a partition from the store: its feed after a log position, or all of its standings."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing

from toprank.index.interface import StagingIndex, StaleIndexError
from toprank.rules.board import Board
from toprank.rules.feed import Change, Commit, LogPosition
from toprank.rules.fold import Standing
from toprank.store import Store
from toprank.store.rows import PartitionRow

CommitHandler = Callable[[Commit], Awaitable[object]]

_COMMITS_PER_READ = 32
_STANDINGS_PER_READ = 4096


async def get_head_log_position(store: Store, partition: int) -> LogPosition | None:
    row = (await store.read().get_partitions(range(partition, partition + 1))).get(partition)
    return row.log_position if row else None


async def get_initial_log_position(store: Store, row: PartitionRow) -> LogPosition:
    """Return the partition's log position before its first commit.

    If that commit was pruned, returns a log position that `replay_feed` rejects.
    """
    if row.position == 0:
        return row.log_position
    commits = await store.read().list_commits_after(row.id, 0, 1)
    return (
        commits[0].step.previous if commits and commits[0].step.previous.position == 0 else LogPosition(0, 0)
    )


async def replay_feed(
    store: Store,
    partition: int,
    log_position: LogPosition,
    apply_commit: CommitHandler,
    until: LogPosition | None = None,
) -> LogPosition | None:
    """Call `apply_commit` for each commit after `log_position`, up to `until` or else the current head.

    Returns the last log position, or None if the feed does not continue from `log_position`, because it was
    pruned or has diverged, as after a restore.
    """
    session = store.read()
    partition_rows = None if until else session.get_partitions(range(partition, partition + 1))
    while log_position != until:
        commits = await session.list_commits_after(partition, log_position.position, _COMMITS_PER_READ)
        if partition_rows and not until:
            row = (await partition_rows).get(partition)
            if row is None:
                return None
            until = row.log_position
        for commit in commits:
            if log_position == until:
                break
            if commit.step.previous != log_position:
                return None
            await apply_commit(commit)
            log_position = commit.step.log_position
        if not commits and log_position != until:
            return None
    return log_position


async def fill_staging_index(
    store: Store,
    board: Board,
    partition: int,
    staging_index: StagingIndex,
    log_position: LogPosition,
    periods: Iterable[int],
    apply_commit: CommitHandler,
    on_progress: Callable[[int], None] = lambda row_count: None,
) -> LogPosition:
    """Load `periods` into `staging_index` during concurrent writes, and return its final log position.

    No database snapshot is needed. The scan may read a player's standing at any time after `log_position`,
    but the feed holds absolute values, so replaying it from `log_position` ends at the current standing.
    The feed is replayed before every chunk, so that a long scan does not fall behind the pruner.
    """
    dropped_periods: set[int] = set()

    async def handle_commit(commit: Commit) -> None:
        dropped_periods.update(commit.step.dropped_periods)
        await apply_commit(commit)

    async def replay_until(until: LogPosition | None) -> None:
        nonlocal log_position
        new_log_position = await replay_feed(store, partition, log_position, handle_commit, until)
        if new_log_position is None:
            raise StaleIndexError("the feed was pruned during a rebuild")
        log_position = new_log_position

    for period in periods:
        async with aclosing(_scan_chunks(store, board, partition, period)) as chunks:
            async for head, player_count, changes in chunks:
                # Stop at `head`, or the chunk could overwrite a commit that was made after it was read.
                await replay_until(head)
                if period in dropped_periods:
                    break
                await staging_index.load_changes(changes)
                on_progress(player_count)
    await replay_until(None)
    return log_position


async def _scan_chunks(
    store: Store, board: Board, partition: int, period: int
) -> AsyncGenerator[tuple[LogPosition, int, list[Change]], None]:
    """Yield a period's standings in chunks of (log position before the read, player count, changes).

    The next chunk is read and packed while the caller loads the current one.
    """

    async def read_chunk(
        after: tuple[int, str],
    ) -> tuple[LogPosition, int, list[Change], tuple[int, str] | None]:
        session = store.read()
        partition_rows = session.get_partitions(range(partition, partition + 1))
        entry_positions, players, standings = await session.scan_standings(
            partition, period, after, _STANDINGS_PER_READ
        )
        if partition not in (rows := await partition_rows):
            raise StaleIndexError("the board was deleted during a rebuild")
        next_cursor = (entry_positions[-1], players[-1]) if len(players) == _STANDINGS_PER_READ else None
        return (
            rows[partition].log_position,
            len(players),
            build_changes(board, period, players, standings),
            next_cursor,
        )

    read_task = asyncio.create_task(read_chunk((0, "")))
    try:
        while True:
            head, player_count, changes, next_cursor = await read_task
            if next_cursor is None:
                yield head, player_count, changes
                return
            read_task = asyncio.create_task(read_chunk(next_cursor))
            await asyncio.sleep(0)
            yield head, player_count, changes
    finally:
        read_task.cancel()
        await asyncio.gather(read_task, return_exceptions=True)


def build_changes(
    board: Board, period: int, players: Sequence[str], standings: Sequence[Standing]
) -> list[Change]:
    pack_key = board.key_format.pack
    keys = [
        pack_key(standing.columns, standing.at, player.encode())
        for player, standing in zip(players, standings, strict=True)
    ]
    keys_by_segment: dict[str, list[bytes]] = defaultdict(list)
    if board.definition.segments:
        for key, standing in zip(keys, standings, strict=True):
            for segment in standing.list_view_segments():
                keys_by_segment[segment].append(key)
    elif keys:
        keys_by_segment[""] = keys
    return [Change(period, segment, keys, []) for segment, keys in keys_by_segment.items()]
