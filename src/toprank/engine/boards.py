"""Creating, changing and deleting boards."""

import asyncio
from collections.abc import Callable, Collection

from msgspec.structs import asdict, replace

from toprank.engine.board_jobs import FillWindow, PurgeBoard, save_board_version
from toprank.engine.catalog import CATALOG_PARTITION, Catalog, build_board_not_found_problem
from toprank.engine.jobs import Jobs
from toprank.engine.runtime.clock import Clock
from toprank.engine.transaction import Transaction, generate_nonce
from toprank.engine.transaction_manager import TransactionManager
from toprank.problem import Problem, build_field_error
from toprank.rules.access import Caller
from toprank.rules.board import Board, BoardRecord
from toprank.rules.definition import (
    Definition,
    check_definition,
    list_breaking_changes,
    list_dropped_protections,
)
from toprank.rules.period import SLOT_COUNT
from toprank.rules.text import check_name
from toprank.store.rows import PartitionRow, build_board_tombstone_name

_JOB_TIMEOUT_SECONDS = 10


class Boards:
    def __init__(self, catalog: Catalog, transactions: TransactionManager, jobs: Jobs, clock: Clock) -> None:
        self._catalog = catalog
        self._transactions = transactions
        self._jobs = jobs
        self._clock = clock

    async def put(
        self,
        name: str,
        definition: Definition,
        caller: Caller,
        sent_fields: Collection[str] = (),
        confirm: bool = False,
    ) -> tuple[Definition, bool]:
        """Returns the definition as stored, and whether the board is new."""
        return await self._change(
            check_name(name, "board"), lambda _: definition, sent_fields, confirm, caller
        )

    async def patch(
        self, name: str, change: Callable[[Definition], Definition], caller: Caller, confirm: bool
    ) -> Definition:
        def apply_change(old: Definition | None) -> Definition:
            if old is None:
                raise build_board_not_found_problem(name)
            return change(old)

        return (await self._change(check_name(name, "board"), apply_change, None, confirm, caller))[0]

    async def delete(self, name: str, caller: Caller) -> None:
        async with self._transactions.begin() as transaction:
            old = await self._lock_board(transaction, check_name(name, "board"))
            if old is None:
                raise build_board_not_found_problem(name)
            job_id = self._delete(transaction, old)
            transaction.session.save_tombstone(build_board_tombstone_name(name), transaction.now)
            transaction.append_audit(caller, "board.delete", name)
        self._jobs.start(job_id)

    async def _change(
        self,
        name: str,
        change: Callable[[Definition | None], Definition],
        sent_fields: Collection[str] | None,
        confirm: bool,
        caller: Caller,
    ) -> tuple[Definition, bool]:
        """`sent_fields` is None if omitted fields keep their values."""
        job_ids = []
        async with self._transactions.begin() as transaction:
            old = await self._lock_board(transaction, name)
            definition = _keep_webhook_secret(change(old.definition if old else None), old)
            check_definition(definition, self._clock.now())
            if old and await transaction.session.has_submissions(old.partitions):
                _check_conflicts(old, definition, sent_fields)
                if not confirm:
                    await _check_expiry(transaction, old, definition.keep_periods)
            if old is None:
                await self._create(transaction, name, definition)
            elif list_breaking_changes(old.definition, definition):
                job_ids.append(self._delete(transaction, old))
                await self._create(transaction, name, definition)
            elif definition != old.definition:
                job_ids += self._update(transaction, old, definition)
            if old is None:
                transaction.append_audit(caller, "board.create", name)
            elif changed_fields := [
                field
                for field, value in asdict(definition).items()
                if value != getattr(old.definition, field)
            ]:
                transaction.append_audit(caller, "board.change", name, details={"fields": changed_fields})
        # Wait briefly, so that the next request finds the board ready unless it has a long history.
        state = self._catalog.boards.get(name)
        repairs = (
            [partition.repair_task for partition in state.partitions if partition.repair_task]
            if state
            else []
        )
        for tasks, timeout_seconds in (
            (repairs, 1),
            ([self._jobs.start(job_id) for job_id in job_ids], _JOB_TIMEOUT_SECONDS),
        ):
            if tasks:
                await asyncio.wait(tasks, timeout=timeout_seconds)
        return definition, old is None

    async def _lock_board(self, transaction: Transaction, name: str) -> Board | None:
        await transaction.lock([CATALOG_PARTITION])
        records = await transaction.session.list_boards([name])
        if not records:
            return None
        board = Board(records[0])
        await transaction.lock(board.partitions)
        return board

    async def _create(self, transaction: Transaction, name: str, definition: Definition) -> None:
        session = transaction.session
        board_id = int((await session.get_settings())["last_board_id"]) + 1
        slots = [window.name for window in definition.list_window_definitions()]
        record = BoardRecord(board_id, name, 1, definition, slots)
        session.save_settings(last_board_id=board_id)
        session.save_board(record)
        session.save_partitions(
            [
                PartitionRow(partition, record.version, 0, generate_nonce(), 0)
                for partition in record.partitions
            ]
        )
        transaction.get_commit(CATALOG_PARTITION).boards.append(name)

    def _update(self, transaction: Transaction, old: Board, definition: Definition) -> list[str]:
        added = [
            window.name for window in definition.list_window_definitions() if window.name not in old.windows
        ]
        slots, filling = [*old.record.slots, *added], [*old.record.filling_windows, *added]
        record = replace(old.record, definition=definition, slots=slots, filling_windows=filling)
        save_board_version(transaction, record)
        return [self._jobs.add(transaction, FillWindow(record, name, self._clock.now())) for name in added]

    def _delete(self, transaction: Transaction, board: Board) -> str:
        transaction.session.delete_board(board.id, board.partitions)
        commit = transaction.get_commit(CATALOG_PARTITION)
        commit.boards.append(board.name)
        commit.deleted_partitions = {
            partition: transaction.partitions[partition].position for partition in board.partitions
        }
        return self._jobs.add(transaction, PurgeBoard(board.record))


def _check_conflicts(board: Board, new: Definition, sent_fields: Collection[str] | None) -> None:
    conflicts, hint = list_breaking_changes(board.definition, new), ""
    if sent_fields is not None:
        hint = "; PUT resets omitted fields to their defaults, and PATCH does not"
        if dropped := list_dropped_protections(board.definition, new, sent_fields):
            conflicts.append(f"leaves out {', '.join(f'`{name}`' for name in dropped)}")
            hint += "; to remove a protection, send it as null"
    if conflicts:
        detail = f"{board.name!r} has scores, and this definition {' and '.join(conflicts)}{hint}"
        raise Problem("board_conflict", detail)


async def _check_expiry(transaction: Transaction, board: Board, keep_periods: int | None) -> None:
    old_keep_periods = board.definition.keep_periods
    if keep_periods is None or (old_keep_periods is not None and keep_periods >= old_keep_periods):
        return
    ended_slots = [
        row.id % SLOT_COUNT
        for row in await transaction.session.list_open_periods(board.id)
        if row.end <= transaction.now
    ]
    losses = []
    for window in board.windows.values():
        closed = await transaction.session.list_expirable_period_ids(board.id, window.slot, 0)
        if (count := len(closed) + ended_slots.count(window.slot) - keep_periods) > 0:
            losses.append(f"{count} past period{'s' * (count > 1)} of {window.name!r}")
    if losses:
        raise Problem(
            "confirmation_required",
            f"a `keep_periods` of {keep_periods} permanently deletes the rankings of {' and '.join(losses)}; "
            "to proceed, repeat the request with ?confirm=true",
        )


def _keep_webhook_secret(definition: Definition, old: Board | None) -> Definition:
    if definition.webhook is None or definition.webhook.secret:
        return definition
    if old is None or old.definition.webhook is None:
        raise build_field_error("webhook.secret", "is required, because this board has no stored secret")
    return replace(definition, webhook=replace(definition.webhook, secret=old.definition.webhook.secret))
