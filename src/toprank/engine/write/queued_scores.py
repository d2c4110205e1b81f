"""Asynchronous score submission: scores are validated and sent to a durable queue."""

from collections.abc import Sequence
from typing import Protocol

from msgspec.structs import asdict

from toprank.engine.catalog import Catalog
from toprank.engine.responses import Queued, QueuedBatch, Rejected
from toprank.engine.runtime.clock import Clock
from toprank.engine.write.pending_score import DEFAULT_ORIGIN, validate_score
from toprank.problem import Problem
from toprank.rules.submission import BoardScore, Score


class ScoreQueue(Protocol):
    async def send(self, scores: Sequence[tuple[BoardScore, int]]) -> None:
        """Returns once the scores are durable. Each score is paired with the time it was received."""


class QueuedScores:
    def __init__(self, queue: ScoreQueue, catalog: Catalog, clock: Clock) -> None:
        self._queue = queue
        self._catalog = catalog
        self._clock = clock

    async def enqueue(self, board_name: str, score: Score) -> Queued:
        item, received_at = (
            BoardScore(board=board_name, **asdict(score)),
            self._clock.allocate_timestamps(1)[0],
        )
        self._validate(item, received_at)
        await self._queue.send([(item, received_at)])
        return Queued(str(item.id), "queued")

    async def enqueue_batch(self, items: Sequence[BoardScore | Problem]) -> QueuedBatch:
        valid, rejected = [], []
        for index, (item, received_at) in enumerate(
            zip(items, self._clock.allocate_timestamps(len(items)), strict=True)
        ):
            try:
                if isinstance(item, Problem):
                    raise item
                self._validate(item, received_at)
                valid.append((item, received_at))
            except Problem as problem:
                rejected.append(Rejected(index, problem.code, problem.detail))
        await self._queue.send(valid)
        return QueuedBatch(len(valid), rejected)

    def _validate(self, score: BoardScore, received_at: int) -> None:
        """Sets the id, and runs the checks that need no store while the caller can still get the error."""
        board = self._catalog.get_state(score.board).board
        score.id = validate_score(board, score, received_at, DEFAULT_ORIGIN).id
