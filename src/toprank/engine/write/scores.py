"""Synchronous score submission, and the receipts that callers get."""

from collections import Counter
from collections.abc import Sequence

from toprank.engine.auth.sessions import Sessions
from toprank.engine.periods.closer import PeriodCloser
from toprank.engine.responses import BatchReceipt, Missed, Receipt, Rejected
from toprank.engine.write.pending_score import DEFAULT_ORIGIN, Origin, PendingScore
from toprank.engine.write.writer import Writer
from toprank.problem import Problem
from toprank.rules.access import Caller, check_player_score
from toprank.rules.submission import BoardScore, Score


class Scores:
    def __init__(self, writer: Writer, closer: PeriodCloser, sessions: Sessions) -> None:
        self._writer = writer
        self._closer = closer
        self._sessions = sessions

    def verify_origin(
        self, caller: Caller, board_name: str, score: Score, body: bytes, signature: bytes | None
    ) -> Origin:
        """Checks the signature and the fields of a score that is submitted with a player token."""
        if caller.player is None:
            return DEFAULT_ORIGIN
        self._sessions.check_signature(caller, board_name, body, signature)
        check_player_score(caller, score)
        return Origin(token_issued_at=caller.issued_at)

    async def submit(self, board_name: str, score: Score, origin: Origin = DEFAULT_ORIGIN) -> Receipt:
        (outcome,) = await self._write([(board_name, score)], origin, with_standings=True)
        if isinstance(outcome, Problem):
            raise outcome
        assert outcome.standings is not None and outcome.status != "retry"
        return Receipt(outcome.id, outcome.status, outcome.standings, outcome.missed_windows)

    async def submit_batch(
        self, items: Sequence[BoardScore | Problem], origin: Origin = DEFAULT_ORIGIN
    ) -> BatchReceipt:
        """An item that could not be decoded is passed as its `Problem`, and is rejected at its index."""
        scores = [(item.board, item) for item in items if not isinstance(item, Problem)]
        outcomes = await self._write(scores, origin)
        if outcomes and all(isinstance(outcome, Problem) and outcome.status >= 500 for outcome in outcomes):
            raise outcomes[0]  # type: ignore[misc]
        remaining_outcomes = iter(outcomes)
        status_counts: Counter[str] = Counter()
        rejected, missed = [], []
        for index, item in enumerate(items):
            outcome = item if isinstance(item, Problem) else next(remaining_outcomes)
            if isinstance(outcome, Problem):
                rejected.append(Rejected(index, outcome.code, outcome.detail))
                continue
            status_counts[outcome.status] += 1
            if outcome.missed_windows:
                missed.append(Missed(index, outcome.missed_windows))
        return BatchReceipt(
            status_counts["accepted"],
            status_counts["duplicate"],
            status_counts["held"],
            rejected,
            missed or None,
            status_counts["voided"],
        )

    async def _write(
        self, scores: Sequence[tuple[str, Score]], origin: Origin, with_standings: bool = False
    ) -> list[PendingScore | Problem]:
        outcomes = await self._writer.write(scores, origin, with_standings=with_standings)
        if origin.backfill:
            await self._closer.close_backfilled_periods()
        return outcomes
