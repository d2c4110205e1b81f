"""Jobs that void every submission that matches a filter, and that undo such a void."""

from typing import Any, ClassVar

from msgspec import UNSET, Struct, UnsetType, field, to_builtins
from msgspec.structs import fields, replace

from toprank.engine.board_jobs import save_board_version
from toprank.engine.catalog import CATALOG_PARTITION
from toprank.engine.jobs import Job, JobContext
from toprank.engine.transaction import Transaction
from toprank.problem import Problem, build_field_error
from toprank.rules import versions
from toprank.rules.board import Board, BoardRecord, VoidFilter
from toprank.rules.score import MAX_INT64, MIN_INT64, Number, scale_range
from toprank.rules.submission import Submission
from toprank.rules.text import PlayerId, check_id
from toprank.rules.times import MAX_TIME, MIN_TIME, AwareDatetime, check_datetime
from toprank.store import Store

_ROWS_PER_STEP = 400
_DRY_RUN_ID = "dry run"


class VoidRequest(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Matches submissions with `at` in [from, to), `score` in [min, max] and the specified `player`.

    `all` must be true if every filter is omitted, or if any filter is null.
    """

    start: AwareDatetime | UnsetType | None = field(default=UNSET, name="from")
    end: AwareDatetime | UnsetType | None = field(default=UNSET, name="to")
    player: PlayerId | UnsetType | None = UNSET
    min: Number | UnsetType | None = UNSET
    max: Number | UnsetType | None = UNSET
    all: bool = False
    dry_run: bool = False

    def check_scope(self) -> None:
        """A null is usually a variable that the caller failed to set, so it must not widen the void."""
        filters = {
            field_info.encode_name: getattr(self, field_info.name)
            for field_info in fields(self)
            if field_info.default is UNSET
        }
        if self.all:
            return
        for name, value in filters.items():
            if value is None:
                raise build_field_error(
                    name, 'is null, which would match everything; omit it, or send "all": true'
                )
        if all(value is UNSET for value in filters.values()):
            detail = f'expected one of {", ".join(filters)}; to void the whole board, send "all": true'
            raise Problem("invalid", detail)

    def build_audit_details(self) -> dict[str, Any]:
        """The audit log stores `player` in its own column, and cannot encode integers beyond 64 bits."""
        return {
            name: str(value) if isinstance(value, int) and not MIN_INT64 <= value <= MAX_INT64 else value
            for name, value in to_builtins(replace(self, player=UNSET)).items()
            if value is not None
        }


def build_filter(board: Board, request: VoidRequest) -> VoidFilter:
    start = check_datetime(request.start, "from") if request.start else MIN_TIME
    end = check_datetime(request.end, "to") if request.end else MAX_TIME
    requested_min, requested_max = (None if bound is UNSET else bound for bound in (request.min, request.max))
    min_score, max_score = scale_range(requested_min, requested_max, board.definition.decimals)
    if start > end:
        raise build_field_error("from", "is after `to`")
    if requested_min is not None and requested_max is not None and requested_min > requested_max:
        raise build_field_error("min", "is greater than `max`")
    min_score, max_score = max(min_score, MIN_INT64), min(max_score, MAX_INT64)
    if min_score > max_score:  # The range is empty, and either bound may still exceed 64 bits.
        min_score, max_score = 1, 0
    player = None if request.player is UNSET or request.player is None else check_id(request.player, "player")
    return VoidFilter(start, end, min_score, max_score, player)


async def count_matches(store: Store, board: Board, void_filter: VoidFilter) -> int:
    match_count, void_filter = 0, replace(void_filter, id=_DRY_RUN_ID)
    for partition in (
        board.partitions if void_filter.player is None else [board.get_partition_id(void_filter.player)]
    ):
        cursor = (partition, void_filter.player or "", "")
        while void_filter.player in (None, cursor[1]) and (
            rows := await store.read().scan_submissions(cursor, 4 * _ROWS_PER_STEP)
        ):
            match_count += sum(
                void_filter.player in (None, player)
                and versions.matches_filter(row, void_filter)
                and versions.is_voided_by(versions.apply_filter(row, void_filter), void_filter.id)
                for player, _, row in rows
            )
            cursor = (partition, *rows[-1][:2])
    return match_count


class BulkEdit(Job, kw_only=True):
    """Scans the history of a board, or of one player on it, and rewrites the selected submissions."""

    audit_count_key: ClassVar[str]
    """The key of `edited_count` in the audit entry."""

    record: BoardRecord
    audit_id: str | None = None
    shard_index: int = field(default=0, name="shard")
    next_player: str = field(default="", name="after")
    edited_count: int = field(default=0, name="voided")
    skipped_count: int = field(default=0, name="skipped")

    def get_player(self) -> str | None:
        raise NotImplementedError

    def is_selected(self, row: Submission) -> bool:
        raise NotImplementedError

    def edit_submission(self, row: Submission) -> tuple[Submission, bool]:
        """Return the new row, and whether it counts toward `edited_count`."""
        raise NotImplementedError

    def delays_closing(self, board_id: int) -> bool:
        return board_id == self.record.id

    async def run_step(self, transaction: Transaction, context: JobContext) -> None:
        board, target_player = Board(self.record), self.get_player()
        if self.shard_index == len(board.partitions):
            return await self.finish(transaction, board)
        partition = (
            board.partitions[self.shard_index]
            if target_player is None
            else board.get_partition_id(target_player)
        )
        if await transaction.lock_board(board, [partition]) is None:
            self.shard_index = len(board.partitions)
            return None
        rows = (
            []
            if target_player
            else await transaction.session.scan_submissions((partition, self.next_player, ""), _ROWS_PER_STEP)
        )
        # Always load the last player, whose rows may continue beyond this scan.
        players = {target_player or rows[-1][0]} if target_player or rows else set()
        players.update(player for player, _, row in rows if self.is_selected(row))
        await transaction.load_players((partition, player) for player in players)
        for player in players:
            history = transaction.histories[partition, player]
            edits = {
                submission_id: self.edit_submission(row)
                for submission_id, row in history.items()
                if self.is_selected(row)
            }
            new_rows = {submission_id: row for submission_id, (row, _) in edits.items()}
            submission_count = sum(is_counted for _, is_counted in edits.values())
            try:
                if new_rows:
                    await transaction.rewrite_history((partition, player), new_rows)
                self.edited_count += submission_count
            except Problem:  # The player's sum would overflow.
                self.skipped_count += submission_count
        if len(rows) == _ROWS_PER_STEP:
            self.next_player = rows[-1][0] + "\x01"
        else:
            self.shard_index = len(board.partitions) if target_player else self.shard_index + 1
            self.next_player = ""
        return None

    async def finish(self, transaction: Transaction, board: Board) -> None:
        """Save the counts in the audit entry, since any server may finish the job and then deletes it."""
        self.done = True
        if self.audit_id and (entry := await transaction.session.get_audit_entry(self.audit_id)):
            counts = {self.audit_count_key: self.edited_count} | (
                {"skipped": self.skipped_count} if self.skipped_count else {}
            )
            action = replace(entry.action, details={**(entry.action.details or {}), **counts})
            transaction.session.update_audit_entry(self.audit_id, action)


class VoidMany(BulkEdit, kw_only=True):
    audit_count_key = "voided"

    filter: VoidFilter = field(name="wanted")

    def get_player(self) -> str | None:
        return self.filter.player

    def is_selected(self, row: Submission) -> bool:
        # A writer may have voided the row before the job reached it. Such a row only needs to be counted.
        return versions.matches_filter(row, self.filter) or versions.has_void_id(row, self.filter.id)

    def edit_submission(self, row: Submission) -> tuple[Submission, bool]:
        voided = versions.apply_filter(row, self.filter)
        return voided, versions.is_voided_by(voided, self.filter.id)

    async def finish(self, transaction: Transaction, board: Board) -> None:
        if current_board := await transaction.lock_board(board, [CATALOG_PARTITION, *board.partitions]):
            pending_voids = [void for void in current_board.record.pending_voids if void.id != self.filter.id]
            save_board_version(transaction, replace(current_board.record, pending_voids=pending_voids))
        await super().finish(transaction, board)


class UndoVoid(BulkEdit, kw_only=True):
    audit_count_key = "restored"

    void_id: str
    player: str | None

    def get_player(self) -> str | None:
        return self.player

    def is_selected(self, row: Submission) -> bool:
        return versions.has_void_id(row, self.void_id)

    def edit_submission(self, row: Submission) -> tuple[Submission, bool]:
        return versions.undo_void(row, self.void_id), versions.is_voided_by(row, self.void_id)
