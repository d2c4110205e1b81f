"""The versions of one submission, and how a new version, a void and an approval change them.

A row of history is its newest version, with the earlier ones in `earlier_versions`. An earlier version is
kept for the periods that closed before it was replaced, and as the fallback of a later one that is held or
voided. No two accepted versions share a period. No function modifies its input.
"""

from collections.abc import Collection, Iterable, Set

from msgspec.structs import replace

from toprank.rules.board import Board, VoidFilter
from toprank.rules.submission import Submission, SubmissionStatus
from toprank.rules.times import MIN_TIME

_MAX_VOID_IDS = 8
"""A version that matches more bulk voids, such as a recurring one, stays voided until it is approved."""


def add_version(row: Submission, new: Submission, open_periods: Set[int]) -> Submission:
    """Replace `row` with `new` in `open_periods`. `new` inherits a void, so resubmitting cannot undo it."""
    voided = [
        version
        for version in row.list_versions()
        if version.status == SubmissionStatus.VOIDED
        and (version is row or open_periods & set(version.periods))
    ]
    if voided:
        void_ids = {void_id for version in (new, *voided) for void_id in version.void_ids or ()}
        new = _mark_voided(new, void_ids if all(version.void_ids for version in voided) else ())
    earlier = [
        version if _is_fallback(version, new) else _remove_periods(version, open_periods)
        for version in row.list_versions()
    ]
    superseded_periods = open_periods & {period for version in earlier for period in version.periods}
    return _build_row([replace(new, superseded_periods=sorted(superseded_periods) or None), *earlier])


def approve_version(row: Submission, version_number: int) -> Submission:
    """Accept a version, and restore the earlier versions that were voided only together with it."""
    for version in reversed(row.list_versions()):
        if version.voided_with_version == version_number:
            row = _restore_version(row, version.version, version.status_before_void)
    return _restore_version(row, version_number, SubmissionStatus.ACCEPTED)


def void_version(row: Submission, version_number: int) -> Submission:
    """Void a version. Voiding the newest also voids the earlier ones, unless the newest is held.

    A version that a bulk void has already voided loses its `void_ids`, so that no undo restores it.
    """
    is_cascading = row.version == version_number and _get_unvoided_status(row) == SubmissionStatus.ACCEPTED

    def void_if_affected(version: Submission) -> Submission:
        if version.version == version_number or (is_cascading and version.void_ids):
            return _mark_voided(version)
        if is_cascading and version.status != SubmissionStatus.VOIDED:
            return _mark_voided(version, voided_with_version=version_number)
        return version

    return _build_row(map(void_if_affected, row.list_versions()))


def matches_filter(row: Submission, void: VoidFilter) -> bool:
    return any(_matches_version(row, version, void) for version in row.list_versions())


def apply_filter(row: Submission, void: VoidFilter) -> Submission:
    """Void each version whose own score and time match `void`.

    A version that an earlier bulk void matched also gets `void.id`, so it stays voided if the earlier void is
    undone.
    """
    return _build_row(
        _mark_voided(version, {*(version.void_ids or ()), void.id} if void.id else ())
        if _matches_version(row, version, void)
        else version
        for version in row.list_versions()
    )


def apply_pending_voids(
    board: Board, player: str, row: Submission, received_at: int = MIN_TIME
) -> Submission:
    """Apply the pending voids that started after `received_at`, and exempt `row` from their jobs.

    Call this before writing a row, so that the result does not depend on the progress of those jobs.
    """
    if not board.record.pending_voids:
        return row
    for void in board.record.pending_voids:
        if void.player in (None, player) and received_at < void.started_at:
            row = apply_filter(row, void)
    return replace(row, board_version=board.version)


def has_void_id(row: Submission, void_id: str | None) -> bool:
    return any(void_id in (version.void_ids or ()) for version in row.list_versions())


def is_voided_by(row: Submission, void_id: str | None) -> bool:
    """Return whether some version is voided by `void_id` and by no other bulk void."""
    return any(version.void_ids == [void_id] for version in row.list_versions())


def undo_void(row: Submission, void_id: str) -> Submission:
    for version in reversed(row.list_versions()):
        if version.void_ids == [void_id]:
            row = _restore_version(row, version.version, version.status_before_void)
    return _build_row(
        _mark_voided(version, set(version.void_ids) - {void_id}) if version.void_ids else version
        for version in row.list_versions()
    )


def get_current_versions(row: Submission) -> list[Submission]:
    """Return the newest version and its fallbacks, without versions that are only in closed periods."""
    superseded = set(row.superseded_periods or ())
    return [row, *(version for version in row.earlier_versions or () if superseded & set(version.periods))]


def add_periods(row: Submission, period_by_version: dict[int, int]) -> Submission:
    """Add one period to each current version whose number is a key of `period_by_version`."""
    newest, *earlier = (
        replace(version, periods=[*version.periods, period_by_version[version.version]])
        if version.version in period_by_version
        else version
        for version in row.list_versions()
    )
    if fallback_periods := {
        period for version_number, period in period_by_version.items() if version_number != row.version
    }:
        newest = replace(
            newest, superseded_periods=sorted({*(row.superseded_periods or ()), *fallback_periods})
        )
    return _build_row([newest, *earlier])


def _matches_version(row: Submission, version: Submission, void: VoidFilter) -> bool:
    return (
        row.board_version < void.board_version
        and (version.status != SubmissionStatus.VOIDED or bool(version.void_ids))
        and void.start <= version.at < void.end
        and void.min_score <= version.columns[0] <= void.max_score
    )


def _get_unvoided_status(version: Submission) -> SubmissionStatus:
    return version.status_before_void if version.status == SubmissionStatus.VOIDED else version.status


def _is_fallback(earlier: Submission, new: Submission) -> bool:
    """Return whether `earlier` counts, or can count again after an undo, while `new` does not."""
    if _get_unvoided_status(earlier) != SubmissionStatus.ACCEPTED or new.status == SubmissionStatus.ACCEPTED:
        return False
    is_restored_with_new = earlier.status == SubmissionStatus.VOIDED and earlier.void_ids == new.void_ids
    return _get_unvoided_status(new) == SubmissionStatus.HELD or not is_restored_with_new


def _mark_voided(
    version: Submission, void_ids: Collection[str] = (), voided_with_version: int = 0
) -> Submission:
    return replace(
        version,
        status=SubmissionStatus.VOIDED,
        status_before_void=_get_unvoided_status(version),
        void_ids=sorted(void_ids) if 0 < len(void_ids) <= _MAX_VOID_IDS else None,
        voided_with_version=voided_with_version,
    )


def _restore_version(row: Submission, version_number: int, status: SubmissionStatus) -> Submission:
    """If `status` is `ACCEPTED`, also remove the earlier versions from the periods that are superseded."""
    versions, superseded = [], set[int]()
    for version in row.list_versions():
        if version.version == version_number:
            version = replace(
                version,
                status=status,
                status_before_void=SubmissionStatus.ACCEPTED,
                void_ids=None,
                voided_with_version=0,
            )
            if status == SubmissionStatus.ACCEPTED:
                superseded = {*version.periods, *(version.superseded_periods or ())}
                version.superseded_periods = None
        elif superseded:
            version = _remove_periods(version, superseded)
        versions.append(version)
    return _build_row(versions)


def _remove_periods(version: Submission, periods: Collection[int]) -> Submission:
    return replace(
        version,
        periods=[period for period in version.periods if period not in periods],
        superseded_periods=[period for period in version.superseded_periods or () if period not in periods]
        or None,
    )


def _build_row(versions: Iterable[Submission]) -> Submission:
    """Build a row from `versions`, newest first. Earlier versions with no periods are dropped."""
    newest, *earlier = versions
    if not earlier and not newest.earlier_versions:
        return newest
    return replace(
        newest,
        earlier_versions=[replace(old, earlier_versions=None) for old in earlier if old.periods] or None,
    )
