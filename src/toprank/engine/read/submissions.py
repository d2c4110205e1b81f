"""Converts stored submissions and refusals to their response types."""

from msgspec import UNSET, Raw

from toprank.engine.responses import PastRefusal, PastSubmission
from toprank.rules.board import Board
from toprank.rules.rate_limit import OUT_OF_BOUNDS_DETAIL, RateLimitState
from toprank.rules.submission import STATUS_NAMES, Submission
from toprank.rules.times import to_datetime


def build_past_refusals(board: Board, rate_limit_state: RateLimitState | None) -> list[PastRefusal] | None:
    return [
        PastRefusal(
            refusal.id,
            board.unscale_score(refusal.score),
            to_datetime(refusal.at),
            refusal.code,
            OUT_OF_BOUNDS_DETAIL if refusal.code == "out_of_bounds" else refusal.detail,
        )
        for refusal in reversed(rate_limit_state.refusals if rate_limit_state else [])
    ] or None


def build_past_submission(
    board: Board,
    submission_id: str,
    submission: Submission,
    player: str | None = None,
    replaced_by: int | None = None,
) -> PastSubmission:
    earlier_versions = submission.earlier_versions or ()
    return PastSubmission(
        submission_id,
        STATUS_NAMES[submission.status],
        board.unscale_score(submission.columns[0]),
        to_datetime(submission.at),
        submission.version,
        [board.get_window_by_period(period).name for period in submission.periods],
        board.unscale_tiebreakers(submission.columns),
        submission.segments,
        Raw(submission.metadata) if submission.metadata else UNSET,
        player,
        replaced_by,
        [
            build_past_submission(board, submission_id, version, None, submission.version)
            for version in earlier_versions
        ]
        or None,
    )
