"""A validated score that is waiting to be committed, and its outcome."""

import secrets
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from toprank.engine.responses import WindowStanding
from toprank.problem import Problem
from toprank.rules.board import Board, Target
from toprank.rules.submission import Score, StatusName, Submission, check_score
from toprank.rules.text import check_id
from toprank.store.rows import PlayerKey

_SERVER_TAG = secrets.token_hex(3)


class Origin(Struct, frozen=True):
    """How the scores of a request were submitted."""

    backfill: bool = False
    queued: bool = False
    token_issued_at: int = 0
    """Nonzero if the scores were submitted with a player token."""

    @property
    def may_predate_erasure(self) -> bool:
        return self.queued or bool(self.token_issued_at)


DEFAULT_ORIGIN = Origin()
"""A synchronous submission with an API key."""


class PendingScore(Struct, gc=False):
    board: Board
    partition: int
    player: str
    id: str
    has_id: bool
    """Whether the caller chose `id`. A generated id needs no duplicate lookup."""
    submission: Submission
    targets: Sequence[Target]
    name: str | None
    received_at: int
    origin: Origin
    status: StatusName | Literal["duplicate", "retry"] = "accepted"
    """With `retry`, the transaction left the score undecided, and the writer queues it again."""
    needs_history: bool = False
    is_segment_full: bool = False
    """With `needs_history`, the reason why this attempt or an earlier one ended in `retry`."""
    postponed_players: set[PlayerKey] | None = None
    """Shared by the scores of a request, so that each player's scores keep their order across retries."""
    problem: Problem | None = None
    missed_windows: list[str] | None = None
    standings: dict[str, WindowStanding] | None = None
    """The standings for the receipt, by window name. None if the caller does not need them."""


def validate_score(board: Board, score: Score, received_at: int, origin: Origin) -> PendingScore:
    player = check_id(score.player, "player")
    submission = check_score(board, score, received_at)
    # A generated id starts with the time, so that new rows are appended to the player's history.
    submission_id = f"{received_at:013x}{_SERVER_TAG}" if score.id is None else check_id(score.id, "id")
    return PendingScore(
        board,
        board.get_partition_id(player),
        player,
        submission_id,
        score.id is not None,
        submission,
        select_targets(board, submission),
        score.name,
        received_at,
        origin,
    )


def select_targets(board: Board, submission: Submission) -> Sequence[Target]:
    """Returns the windows that `submission` requests, each with the period that contains its `at`."""
    targets, names = board.get_targets(submission.at), submission.windows
    return [target for target in targets if target[0].name in names] if names else targets
