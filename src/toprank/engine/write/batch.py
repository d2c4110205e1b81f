"""Admits or refuses the scores of one group commit, with the same outcome as one transaction for each."""

import asyncio
from collections.abc import Sequence
from operator import attrgetter

from toprank.engine.transaction import StandingChanges, Transaction
from toprank.engine.write.open_periods import OpenPeriods
from toprank.engine.write.pending_score import PendingScore, select_targets
from toprank.engine.write.receipts import set_receipt_standings
from toprank.engine.write.segment_values import SegmentValues
from toprank.engine.write.submission_limits import SubmissionLimits
from toprank.problem import Problem, quote_value
from toprank.rules.fold import OverflowCheck, check_overflow, fold_submission
from toprank.rules.rate_limit import OUT_OF_BOUNDS_DETAIL
from toprank.rules.submission import STATUS_NAMES, Submission, SubmissionStatus
from toprank.rules.times import MAX_TIME
from toprank.rules.versions import add_version, apply_pending_voids
from toprank.store.driver import StoreUnavailableError
from toprank.store.rows import PeriodKey, PlayerKey, SubmissionKey

_SCORES_PER_FLUSH = 256
_HISTORY_ROWS_PER_TRANSACTION = 10_000
"""Other writes wait while histories are read and folded, so further players are postponed."""


class WriteBatch:
    """Drives the transaction of one group commit.

    `SubmissionLimits` and `SegmentValues` hold only their own rows, and do not see the `Transaction`.
    """

    def __init__(
        self, transaction: Transaction, pending_scores: Sequence[PendingScore], secret: bytes
    ) -> None:
        self._transaction = transaction
        # Players are independent, and the stable sort keeps the order of each player's scores.
        self._pending_scores = sorted(pending_scores, key=attrgetter("player"))
        self._limits = SubmissionLimits(transaction.session, transaction.bans, secret)
        self._segment_values = SegmentValues(transaction.session)
        self._open_periods = OpenPeriods(transaction)
        self._earlier_submissions: dict[SubmissionKey, Submission] = {}
        self._last_named_scores: dict[str, PendingScore] = {}
        self._history_capacity = _HISTORY_ROWS_PER_TRANSACTION
        self._refolds: dict[PlayerKey, OverflowCheck] = {}
        """The current player's histories that must be refolded after their last score."""
        self._deferred_receipts: list[tuple[PendingScore, Submission]] = []

    async def run(self) -> None:
        await self._load()
        await self._load_for_repeated_ids()
        transaction, pending_scores = self._transaction, self._pending_scores
        for index, pending in enumerate(pending_scores):
            if self._refolds and pending.player != pending_scores[index - 1].player:
                await self._refold_player()
            if index and index % _SCORES_PER_FLUSH == 0:
                if pending.player != pending_scores[index - 1].player:
                    transaction.flush_players()
                # The store writes these rows while the next are folded.
                await transaction.session.flush_in_background()
            is_postponed = (pending.partition, pending.player) in (pending.postponed_players or ())
            if is_postponed or not transaction.use_board(pending.board, pending.partition):
                pending.status = "retry"
                continue
            try:
                if not self._admit(pending):
                    await self._load_histories([pending])
                    if not self._admit(pending):
                        pending.needs_history = True
                        _postpone(pending)
            except StoreUnavailableError:
                raise
            except Problem as problem:
                self._refuse(pending, problem)
        await self._refold_player()
        await self._save()

    async def _load(self) -> None:
        """Takes the locks and reads all that a new submission needs, in one round trip."""
        transaction, session, scores = self._transaction, self._transaction.session, self._pending_scores
        transaction.queue_reads(
            partitions={pending.partition for pending in scores},
            standings=[
                (pending.partition, pending.player, period.id)
                for pending in scores
                for _, period in pending.targets
                if period
            ],
            periods=_get_period_keys(scores),
            players=[pending.player for pending in scores],
        )
        earlier_submissions = session.get_submissions(
            [(pending.partition, pending.player, pending.id) for pending in scores if pending.has_id]
        )
        self._profiles = session.get_profiles(
            list({pending.player for pending in scores if pending.name is not None})
        )
        self._segment_values.queue_reads(scores)
        self._limits.queue_reads(scores)
        await transaction.load_queued()
        await self._segment_values.load_queued()
        await self._limits.load_queued()
        self._earlier_submissions = await earlier_submissions

    async def _load_for_repeated_ids(self) -> None:
        """A new version needs its player's history, and a duplicate needs the standings for its receipt."""
        needing_history, standing_keys = [], []
        submissions = self._earlier_submissions
        for pending in self._pending_scores:
            earlier = submissions and submissions.get((pending.partition, pending.player, pending.id))
            if pending.needs_history or (earlier and earlier.version < pending.submission.version):
                needing_history.append(pending)
            elif earlier and pending.standings is not None:
                standing_keys += [(pending.partition, pending.player, period) for period in earlier.periods]
        await self._transaction.load_standings(standing_keys)
        if needing_history:  # Oldest first, so that newer scores cannot starve a player with a long history.
            await self._load_histories(sorted(needing_history, key=attrgetter("received_at")))

    async def _load_histories(self, scores: list[PendingScore]) -> None:
        """Loads as many histories as the remaining capacity allows. The first may exceed that capacity."""
        transaction = self._transaction
        for pending in scores:
            earlier = self._earlier_submissions.get((pending.partition, pending.player, pending.id))
            if earlier and not pending.submission.has_explicit_at:
                # With a new `at`, the new version would lose its ties and could count in a later period.
                pending.submission.at = earlier.at
                pending.targets = select_targets(pending.board, pending.submission)
        self._segment_values.queue_reads(scores)
        await transaction.load_periods(_get_period_keys(scores))
        await self._segment_values.load_queued()
        capacity = self._history_capacity
        players = dict.fromkeys((pending.partition, pending.player) for pending in scores if capacity > 0)
        keys = [key for key in players if key not in transaction.histories]
        while len(keys) > 1 and await transaction.session.count_history_rows(keys, capacity) >= capacity:
            keys, self._history_capacity = keys[: len(keys) // 2], 0
        await transaction.load_players(keys)
        self._history_capacity -= sum(len(transaction.histories[key]) for key in keys)

    def _admit(self, pending: PendingScore) -> bool:
        """Admits the score or raises. Returns False, without changes, if it needs `_load_histories` first."""
        transaction, board, submission = self._transaction, pending.board, pending.submission
        partition, player = player_key = pending.partition, pending.player
        key = (partition, player, pending.id)
        self._limits.check_player(pending)
        earlier = self._earlier_submissions.get(key)
        if earlier is not None:
            if earlier.version >= submission.version:
                self._admit_duplicate(pending, earlier)
                return True
            has_final_time = submission.has_explicit_at or submission.at == earlier.at
            if player_key not in transaction.histories or not has_final_time:
                return False
        if not board.min_score <= submission.columns[0] <= board.max_score:
            raise _build_bounds_problem(pending)
        unused_periods = self._open_periods.assign(pending)
        is_limited = self._limits.check_limits(pending, is_new=earlier is None)
        if board.needs_review(submission.columns[0]):
            submission.status = SubmissionStatus.HELD
        if board.record.pending_voids:
            received_at = pending.received_at if pending.origin.queued else MAX_TIME
            submission = pending.submission = apply_pending_voids(board, player, submission, received_at)
        row = self._add_version(pending, earlier) if earlier else submission

        # Just after a ban is lifted, the stored standings may still be missing.
        needs_refold = earlier or player in transaction.bans or player_key in self._refolds
        standings = None if needs_refold else self._fold_incrementally(pending)
        if standings is None:
            if player_key not in transaction.histories:
                return False
            if player_key not in self._refolds:
                self._refolds[player_key] = OverflowCheck(board, transaction.histories[player_key].values())
            totals = self._refolds[player_key].check_change(earlier, row)
        if submission.segments:
            self._segment_values.add(board.id, submission.periods, submission.segments)

        # All checks have passed; nothing below raises.
        pending.status = STATUS_NAMES[row.status]
        if is_limited:
            self._limits.count_submission(pending, is_new=earlier is None)
        if unused_periods:
            self._open_periods.use(pending, unused_periods)
        if pending.standings is not None:
            self._prepare_receipt(pending, row, standings or {})
        if standings is None:
            self._refolds[player_key].totals.update(totals)
        else:
            transaction.put_standings(standings)
        transaction.put_submission(key, row)
        self._earlier_submissions[key] = row
        if pending.name is not None:
            self._last_named_scores[player] = pending
        return True

    def _admit_duplicate(self, pending: PendingScore, earlier: Submission) -> None:
        if earlier.version == pending.submission.version and not earlier.has_same_content(pending.submission):
            raise Problem(
                "id_conflict",
                f"`id` {quote_value(pending.id)} was sent before with other content; "
                "a higher `version` replaces it",
            )
        pending.status = "duplicate"
        if pending.standings is not None:
            pending.targets = select_targets(pending.board, earlier)
            self._prepare_receipt(pending, earlier, {})

    def _refuse(self, pending: PendingScore, problem: Problem) -> None:
        if problem.code == "too_many_segments" and not pending.is_segment_full:
            pending.is_segment_full = True  # The writer reclaims unused values and retries once.
            _postpone(pending)
        else:
            pending.problem = problem.with_traceback(None)
            self._limits.record_refusal(pending)

    def _add_version(self, pending: PendingScore, earlier: Submission) -> Submission:
        open_periods = self._open_periods.find_replaceable(pending, earlier)
        earlier = apply_pending_voids(pending.board, pending.player, earlier)
        return add_version(earlier, pending.submission, open_periods)

    def _fold_incrementally(self, pending: PendingScore) -> StandingChanges | None:
        """Returns None if the new standings depend on the player's history."""
        standings: StandingChanges = {}
        board, submission, get_standing = pending.board, pending.submission, self._transaction.get_standing
        for period in submission.periods if submission.status == SubmissionStatus.ACCEPTED else ():
            key = (pending.partition, pending.player, period)
            folded = fold_submission(board, get_standing(key), submission)
            if folded is None:
                return None
            check_overflow(board, period, folded.columns)
            standings[key] = folded
        return standings

    async def _refold_player(self) -> None:
        transaction = self._transaction
        changes: StandingChanges = {}
        for key in self._refolds:
            changes |= await transaction.refold(key, transaction.histories[key])
            await asyncio.sleep(0)  # Folding a complete history can block the event loop for milliseconds.
        for pending, submission in self._deferred_receipts:
            set_receipt_standings(transaction, pending, submission, changes)
        transaction.put_standings(changes)
        self._refolds, self._deferred_receipts = {}, []

    def _prepare_receipt(
        self, pending: PendingScore, submission: Submission, changes: StandingChanges
    ) -> None:
        if (pending.partition, pending.player) in self._refolds:
            self._deferred_receipts.append((pending, submission))
        else:
            set_receipt_standings(self._transaction, pending, submission, changes)

    async def _save(self) -> None:
        transaction, profiles = self._transaction, await self._profiles
        renames = await self._limits.limit_renames(
            [
                pending
                for player, pending in self._last_named_scores.items()
                if player not in profiles or profiles[player].name != pending.name
            ]
        )
        await self._limits.save()
        transaction.add_segment_values(self._segment_values.added)
        transaction.session.save_names({pending.player: pending.name or "" for pending in renames})
        for pending in renames:
            transaction.get_commit(pending.partition).profiles.append(pending.player)


def _get_period_keys(scores: Sequence[PendingScore]) -> set[PeriodKey]:
    return {(pending.board.id, period.id) for pending in scores for _, period in pending.targets if period}


def _postpone(pending: PendingScore) -> None:
    pending.status = "retry"
    if pending.postponed_players is not None:
        pending.postponed_players.add((pending.partition, pending.player))


def _build_bounds_problem(pending: PendingScore) -> Problem:
    if pending.origin.token_issued_at:
        return Problem("out_of_bounds", OUT_OF_BOUNDS_DETAIL)
    board, score = pending.board, pending.submission.columns[0]
    name, bound = (
        ("min_score", board.min_score) if score < board.min_score else ("max_score", board.max_score)
    )
    detail = (
        f"`score` is {board.unscale_score(score)}, and this board's `{name}` is {board.unscale_score(bound)}"
    )
    return Problem("out_of_bounds", detail)
