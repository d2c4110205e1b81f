"""A submission as the API receives it (`Score`), its validation, and its stored form (`Submission`)."""

from enum import IntEnum
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from toprank.problem import build_field_error
from toprank.rules import limits
from toprank.rules.board import Board
from toprank.rules.key import Columns
from toprank.rules.score import Number
from toprank.rules.text import Metadata, PlayerId, check_id, check_text, encode_metadata
from toprank.rules.times import SECOND, AwareDatetime, check_datetime, format_time

VersionNumber = Annotated[int, Meta(ge=1, le=2**63 - 1)]


class Score(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False, kw_only=True):
    """One score for one player."""

    player: PlayerId
    score: Number
    id: str | int | None = None
    tiebreakers: list[Number] | None = None
    segments: dict[str, str] | None = None
    at: AwareDatetime | None = None
    metadata: Metadata | None = None
    name: str | None = None
    windows: Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_WINDOWS)] | None = None
    version: VersionNumber = 1


class BoardScore(Score, kw_only=True):
    """One score for one player, with the name of its board."""

    board: str


class SubmissionStatus(IntEnum):
    ACCEPTED = 0
    HELD = 1
    VOIDED = 2


StatusName = Literal["accepted", "held", "voided"]
STATUS_NAMES: dict[SubmissionStatus, StatusName] = dict(
    zip(SubmissionStatus, get_args(StatusName), strict=True)
)


class Submission(Struct, array_like=True, omit_defaults=True, gc=False):
    """A row of history. This is a stored format: fields may only be added, at the end."""

    columns: Columns
    at: int
    periods: list[int]
    """The ids of the periods that admitted it, stored so that a refold cannot add it to a closed period."""
    has_explicit_at: bool = False
    """Whether the caller sent `at`."""
    segments: dict[str, str] | None = None
    metadata: bytes = b""
    version: int = 1
    status: SubmissionStatus = SubmissionStatus.ACCEPTED
    windows: list[str] | None = None
    earlier_versions: "list[Submission] | None" = None
    """Earlier versions, newest first. `rules/versions.py` describes which are kept."""
    superseded_periods: list[int] | None = None
    """The periods from which earlier versions are removed when this version is accepted."""
    status_before_void: SubmissionStatus = SubmissionStatus.ACCEPTED
    void_ids: list[str] | None = None
    """The ids of the bulk voids that match this version. It is restored when all of them are undone."""
    voided_with_version: int = 0
    """The number of the later version whose void also voided this one."""
    board_version: int = 0
    """Set only while a bulk void is pending, so that its job skips rows written after the void started."""

    def list_versions(self) -> "list[Submission]":
        return [self, *self.earlier_versions] if self.earlier_versions else [self]

    def get_periods(self) -> set[int]:
        """Return the period ids of all versions."""
        return {period for version in self.list_versions() for period in version.periods}

    def get_held_version(self) -> "Submission | None":
        """Return the newest version that is held for review."""
        return next(
            (version for version in self.list_versions() if version.status == SubmissionStatus.HELD), None
        )

    def has_same_content(self, other: "Submission") -> bool:
        """Return whether the fields that the caller sent are equal in both submissions."""
        return self._get_content() == other._get_content()

    def _get_content(self) -> tuple[object, ...]:
        return (
            self.columns,
            self.at if self.has_explicit_at else None,
            self.segments,
            self.metadata,
            self.windows,
        )


def check_score(board: Board, score: Score, received_at: int) -> Submission:
    """Validate `score` for `board`, and convert it to a `Submission` with no periods yet."""
    tiebreakers = score.tiebreakers
    if tiebreakers is None:
        # Zero is neutral in a sum. With other operators, a default of zero could be the best value.
        is_sum = board.definition.operator == "sum"
        tiebreakers = [0] * len(board.definition.tiebreakers) if is_sum else []
    submission = Submission(
        board.scale_columns(score.score, tiebreakers), received_at, [], version=score.version
    )
    if score.at is not None:
        submission.at, submission.has_explicit_at = check_datetime(score.at, "at"), True
        if submission.at > received_at + limits.MAX_CLOCK_SKEW_SECONDS * SECOND:
            raise build_field_error(
                "at", f"is more than 5 minutes ahead of the server's clock, {format_time(received_at)}"
            )
    if score.segments:
        submission.segments = {
            board.check_segment_name(name, "segments"): check_id(value, f"segments.{name}")
            for name, value in score.segments.items()
        }
    if score.metadata:
        submission.metadata = encode_metadata(score.metadata)
    if score.windows:
        submission.windows = sorted({board.get_window(name, "windows").name for name in score.windows})
    if score.name is not None:
        check_text(score.name, "name", limits.MAX_NAME_CHARACTERS)
    return submission
