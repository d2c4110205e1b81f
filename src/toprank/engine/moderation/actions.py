"""Moderation actions. Each edits history, recomputes the standings and appends the changes to the feed."""

import asyncio
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from toprank.engine.board_jobs import save_board_version
from toprank.engine.catalog import CATALOG_PARTITION, build_board_not_found_problem
from toprank.engine.jobs import Jobs
from toprank.engine.moderation.bulk_void import (
    BulkEdit,
    UndoVoid,
    VoidMany,
    VoidRequest,
    build_filter,
    count_matches,
)
from toprank.engine.moderation.player_jobs import ApplyBan, ErasePlayer
from toprank.engine.read.submissions import build_past_submission
from toprank.engine.responses import PastSubmission, Restored, Voided
from toprank.engine.transaction import generate_audit_id, generate_nonce
from toprank.engine.transaction_manager import TransactionManager
from toprank.engine.watermark import WriteWatermark
from toprank.problem import Problem, quote_value
from toprank.rules import versions
from toprank.rules.access import Caller
from toprank.rules.board import Board
from toprank.rules.submission import STATUS_NAMES, StatusName, Submission, SubmissionStatus, VersionNumber
from toprank.rules.times import SECOND
from toprank.store import Store
from toprank.store.rows import Ban, build_player_tombstone_name

_BULK_VOID_ACTION = "score.void_many"
_QUEUE_TIMEOUT_SECONDS = 30


class Precondition(Struct, frozen=True, kw_only=True):
    """The field values that the moderator last read, for optimistic concurrency control."""

    version: VersionNumber | None = None
    status: StatusName | None = None
    replaced_by: Annotated[VersionNumber, Meta(description="Only for an earlier version.")] | None = None

    def select_version(self, row: Submission) -> int:
        """Return the version number to void or approve. Raises if `row` does not match the precondition."""
        version_number = self.version or row.version
        selected = next(
            (version for version in row.list_versions() if version.version == version_number), None
        )
        if (
            selected is None
            or row.version != (self.replaced_by or version_number)
            or self.status not in (None, STATUS_NAMES[selected.status])
        ):
            current_statuses = ", ".join(
                f"version {version.version} is {STATUS_NAMES[version.status]}"
                for version in row.list_versions()[:5]
            )
            raise Problem(
                "submission_changed", f"this submission has changed since it was read: {current_statuses}"
            )
        return version_number


class Moderation:
    def __init__(
        self, store: Store, transactions: TransactionManager, jobs: Jobs, watermark: WriteWatermark
    ) -> None:
        self._watermark = watermark
        self._store = store
        self._transactions = transactions
        self._jobs = jobs

    async def set_status(
        self,
        cached_board: Board,
        player: str,
        submission_id: str,
        status: SubmissionStatus,
        precondition: Precondition,
        caller: Caller,
    ) -> PastSubmission:
        """Void or approve one version of a submission, by default the newest."""
        key = (cached_board.get_partition_id(player), player)
        async with self._transactions.begin() as transaction:
            board = await transaction.lock_board(cached_board, key[:1])
            if board is None:
                raise build_board_not_found_problem(cached_board.name)
            await transaction.load_players([key])
            stored_row = transaction.histories[key].get(submission_id)
            if stored_row is None:
                raise Problem(
                    "not_found",
                    f"{quote_value(player)} has no submission {quote_value(submission_id)} on this board",
                )
            row = versions.apply_pending_voids(board, player, stored_row)
            version_number = precondition.select_version(row)
            if status == SubmissionStatus.VOIDED:
                action, new_row = "score.void", versions.void_version(row, version_number)
            else:
                action, new_row = "score.approve", versions.approve_version(row, version_number)
            if new_row != stored_row:
                await transaction.rewrite_history(key, {submission_id: new_row})
                details = {"version": version_number} if row.version > 1 else None
                transaction.append_audit(caller, action, board.name, player, submission_id, details)
        return build_past_submission(board, submission_id, new_row)

    async def void_many(self, cached_board: Board, request: VoidRequest, caller: Caller) -> Voided:
        void_filter = build_filter(cached_board, request)
        if request.dry_run:
            return Voided(await count_matches(self._store, cached_board, void_filter), dry_run=True)
        request.check_scope()
        await self._finish_bulk_edits(cached_board, UndoVoid)
        void_id = generate_audit_id()
        async with self._transactions.begin() as transaction:
            # With every partition locked, each submission is stored either before this void, or under
            # `void_filter.board_version` or later.
            board = await transaction.lock_board(cached_board, [CATALOG_PARTITION, *cached_board.partitions])
            if board is None:
                raise build_board_not_found_problem(cached_board.name)
            void_filter = replace(
                void_filter, id=void_id, board_version=board.version + 1, started_at=transaction.now
            )
            save_board_version(
                transaction, replace(board.record, pending_voids=[*board.record.pending_voids, void_filter])
            )
            details = {"id": void_id, **request.build_audit_details()}
            transaction.append_audit(
                caller,
                _BULK_VOID_ACTION,
                board.name,
                void_filter.player or "",
                details=details,
                entry_id=void_id,
            )
            job = VoidMany(record=cached_board.record, audit_id=void_id, filter=void_filter)
            job_id = self._jobs.add(transaction, job, start_delay=_QUEUE_TIMEOUT_SECONDS * SECOND)
        # Writers apply a pending void to scores queued before it, so keep it pending until they are stored.
        with suppress(TimeoutError):
            async with asyncio.timeout(_QUEUE_TIMEOUT_SECONDS):
                while self._watermark.get_time() < void_filter.started_at:
                    await asyncio.sleep(0.01)
        counts = await self._finish_and_read_counts(job_id, void_id)
        return Voided(counts["voided"], counts.get("skipped", 0), id=void_id)

    async def undo_void(self, board: Board, void_id: str, caller: Caller) -> Restored:
        entry = await self._store.read().get_audit_entry(void_id)
        if entry is None or (entry.action.action, entry.action.board) != (_BULK_VOID_ACTION, board.name):
            raise Problem(
                "not_found", f"this board has no bulk void {quote_value(void_id)}; /v1/audit has the ids"
            )
        await self._finish_bulk_edits(board, VoidMany)
        audit_id = generate_audit_id()
        async with self._transactions.begin() as transaction:
            details = {"id": void_id}
            transaction.append_audit(
                caller, "score.undo_void", board.name, entry.player, details=details, entry_id=audit_id
            )
            job = UndoVoid(
                record=board.record, audit_id=audit_id, void_id=void_id, player=entry.player or None
            )
            job_id = self._jobs.add(transaction, job)
        counts = await self._finish_and_read_counts(job_id, audit_id)
        return Restored(counts["restored"], counts.get("skipped", 0))

    async def set_ban(self, player: str, is_banned: bool, caller: Caller) -> None:
        ticket = generate_nonce() + 1
        async with self._transactions.begin() as transaction:
            transaction.session.save_ban(player, Ban(int(is_banned), ticket))
            transaction.append_audit(caller, "player.ban" if is_banned else "player.unban", player=player)
            job_id = self._jobs.add(transaction, ApplyBan(player, ticket=ticket))
        await self._finish_job(job_id)

    async def erase_player(self, player: str, caller: Caller) -> None:
        async with self._transactions.begin() as transaction:
            transaction.session.save_tombstone(
                build_player_tombstone_name(player, self._store.secret), transaction.now
            )
            transaction.session.save_settings(needs_scrubbing=transaction.now)
            transaction.append_audit(caller, "player.erase")
            job_id = self._jobs.add(transaction, ErasePlayer(player))
        await self._finish_job(job_id)

    async def _finish_job(self, job_id: str) -> None:
        await asyncio.shield(self._jobs.start(job_id))
        # If this server stalled, another server may have run some of the job's steps.
        await self._transactions.catch_up()

    async def _finish_and_read_counts(self, job_id: str, audit_id: str) -> dict[str, Any]:
        await self._finish_job(job_id)
        entry = await self._store.read().get_audit_entry(audit_id)
        assert entry and entry.action.details
        return entry.action.details

    async def _finish_bulk_edits(self, board: Board, job_type: type[BulkEdit]) -> None:
        """A void and an undo must not overlap, or the result depends on which job reaches a row first."""
        for job_id, job in (await self._jobs.list_unfinished()).items():
            if isinstance(job, job_type) and job.record.id == board.id:
                await self._finish_job(job_id)
