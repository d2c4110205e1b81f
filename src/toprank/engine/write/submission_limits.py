"""Bans, erasures, attempt limits and rate limits. They are checked under the locks, so all servers agree."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

from toprank.engine.players import get_rename_key
from toprank.engine.write.pending_score import PendingScore
from toprank.problem import Problem, quote_value
from toprank.rules import limits
from toprank.rules.access import build_client_writes_error
from toprank.rules.period import Period
from toprank.rules.rate_limit import RateLimitState, Refusal
from toprank.store.rows import Ban, PlayerKey, build_board_tombstone_name, build_player_tombstone_name
from toprank.store.session import StoreSession


class SubmissionLimits:
    """Valid for one transaction."""

    def __init__(self, session: StoreSession, bans: Mapping[str, Ban], secret: bytes) -> None:
        self._session = session
        self._bans = bans
        self._secret = secret
        self._changed_keys: set[PlayerKey] = set()
        self._refused_scores: list[PendingScore] = []

    def queue_reads(self, scores: Sequence[PendingScore]) -> None:
        """The partition locks must be queued first."""
        limited_scores = list(filter(_is_limited, scores))
        self._requested_keys = {
            (pending.partition, pending.player) for pending in limited_scores if _get_max_per_minute(pending)
        }
        attempt_keys = {
            (pending.partition, pending.player, period)
            for pending in limited_scores
            if (period := _get_attempt_period(pending))
        }
        tombstone_names = {
            name
            for pending in scores
            if pending.origin.may_predate_erasure
            for name in self._get_tombstone_names(pending)
        }
        self._queued_reads = (
            self._session.get_tombstones(list(tombstone_names)),
            self._session.get_rate_limit_states(list(self._requested_keys)),
            self._session.list_attempts(list(attempt_keys)),
        )

    async def load_queued(self) -> None:
        tombstones, states, attempt_counts = self._queued_reads
        self._tombstones, self._states = await tombstones, await states
        self._attempt_counts = Counter(await attempt_counts)

    def check_player(self, pending: PendingScore) -> None:
        # The server that authorized the request may have had no definition of the board, or an outdated one.
        if pending.origin.token_issued_at and not pending.board.definition.client_writes:
            raise build_client_writes_error()
        if self._tombstones and pending.origin.may_predate_erasure:
            sent_at = pending.origin.token_issued_at or pending.received_at
            erased_at, deleted_at = map(self._tombstones.get, self._get_tombstone_names(pending))
            if erased_at and sent_at <= erased_at:
                raise Problem("erased", "the player was erased after the score was sent or its token issued")
            if deleted_at and pending.origin.queued and sent_at <= deleted_at:
                raise Problem("board_not_found", "the board was deleted after the score was sent")
        if (ban := self._bans.get(pending.player)) and ban.banned:
            raise Problem("banned", f"the player {quote_value(pending.player)} is banned")

    def check_limits(self, pending: PendingScore, is_new: bool) -> bool:
        """Returns whether any limit applies. If so, call `count_submission` once the score is admitted."""
        if not _is_limited(pending):
            return False
        max_attempts, period = pending.board.definition.max_attempts, _get_attempt_period(pending)
        if (
            is_new
            and max_attempts
            and period
            and period.id in pending.submission.periods
            and self._attempt_counts[pending.partition, pending.player, period] >= max_attempts
        ):
            window = pending.board.first_window.name
            detail = f"this board allows {max_attempts} attempts in a period of {window!r}"
            raise Problem("no_attempts_left", detail)
        max_per_minute = _get_max_per_minute(pending)
        if max_per_minute and (state := self._states.get((pending.partition, pending.player))):
            state.check_rate(pending.received_at, max_per_minute, "submissions a minute from one player")
        return True

    def count_submission(self, pending: PendingScore, is_new: bool) -> None:
        if is_new and (period := _get_attempt_period(pending)) and period.id in pending.submission.periods:
            self._attempt_counts[pending.partition, pending.player, period] += 1
        if _get_max_per_minute(pending):
            state = self._states.setdefault(key := (pending.partition, pending.player), RateLimitState())
            state.record_request(pending.received_at, is_queued=pending.origin.queued)
            self._changed_keys.add(key)

    def record_refusal(self, pending: PendingScore) -> None:
        self._refused_scores.append(pending)

    async def limit_renames(self, scores: Sequence[PendingScore]) -> list[PendingScore]:
        """Returns the scores that may change their player's name. The others still count as scores."""
        keys = [get_rename_key(pending.player) for pending in scores if pending.origin.token_issued_at]
        self._states.update(await self._session.get_rate_limit_states(keys))
        allowed = []
        for pending in scores:
            with suppress(Problem):
                if pending.origin.token_issued_at:
                    key = get_rename_key(pending.player)
                    self._states.setdefault(key, RateLimitState()).record_rename(pending.received_at)
                    self._changed_keys.add(key)
                allowed.append(pending)
        return allowed

    async def save(self) -> None:
        refused_keys = {(pending.partition, pending.player) for pending in self._refused_scores}
        self._states.update(
            await self._session.get_rate_limit_states(list(refused_keys - self._requested_keys))
        )
        for pending in self._refused_scores:
            problem, key = pending.problem, (pending.partition, pending.player)
            assert problem
            if problem.code in ("erased", "board_not_found", "forbidden"):
                continue
            score = pending.submission.columns[0]
            refusal = Refusal(pending.received_at, pending.id, score, problem.code, problem.detail)
            if self._states.setdefault(key, RateLimitState()).record_refusal(refusal):
                self._changed_keys.add(key)
        self._session.save_rate_limit_states({key: self._states[key] for key in self._changed_keys})

    def _get_tombstone_names(self, pending: PendingScore) -> tuple[str, str]:
        return build_player_tombstone_name(pending.player, self._secret), build_board_tombstone_name(
            pending.board.name
        )


def _is_limited(pending: PendingScore) -> bool:
    return (pending.board.has_limits or bool(pending.origin.token_issued_at)) and not pending.origin.backfill


def _get_max_per_minute(pending: PendingScore) -> int | None:
    return pending.board.definition.max_per_minute or (
        limits.MAX_TOKEN_SUBMISSIONS_PER_MINUTE if pending.origin.token_issued_at else None
    )


def _get_attempt_period(pending: PendingScore) -> Period | None:
    """Returns the period in which the score counts towards `max_attempts`."""
    window, period = pending.targets[0]
    return period if pending.board.definition.max_attempts and window is pending.board.first_window else None
