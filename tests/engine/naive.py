"""The reference model: a list that is sorted for every query. It shares no code with toprank."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

SECOND = 1_000_000
DAY = 86_400 * SECOND
GRACE_DURATION = 60 * SECOND
ALL = "all"
"""The period id of the window `all`. A period id of `daily` is the number of days since the epoch."""


@dataclass(frozen=True)
class ScoreRequest:
    player: str
    id: str
    score: int
    time: int
    region: str | None
    explicit_at: int | None
    version: int = 1


@dataclass(eq=False)
class SubmissionVersion:
    """One version of a submission."""

    request: ScoreRequest
    at: int
    periods: set
    is_held: bool
    displaced_periods: set
    """The periods from which earlier versions are removed once this version is accepted."""
    void_reason: tuple | None = None
    """("single",), ("bulk", *sorted ids), or ("with", the later version whose void covered it)."""

    @property
    def bulk_ids(self):
        return set(self.void_reason[1:]) if self.void_reason and self.void_reason[0] == "bulk" else set()

    def set_bulk_ids(self, void_ids):
        self.void_reason = ("bulk", *sorted(void_ids)) if 0 < len(void_ids) <= 8 else ("single",)

    @property
    def status(self):
        return "voided" if self.void_reason else "held" if self.is_held else "accepted"


@dataclass(frozen=True)
class RankedRow:
    player: str
    score: int
    time: int
    at: int
    region: str | None
    rank: int = 0


def format_time(at):
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=at)).isoformat().replace("+00:00", "Z")


class NaiveBoard:
    """A board with windows `all` and `daily`, segment `region`, and the ascending tiebreaker `time`."""

    def __init__(self, operator, order, ties, review_beyond):
        self.operator, self.ties, self.review_beyond = operator, ties, review_beyond
        self.sign = -1 if order == "desc" else 1
        self.history: list[SubmissionVersion] = []
        self.banned = set()

    def submit(self, request, now, backfill=False):
        """Returns the status, or the code of the refusal."""

        def is_open(period):
            return period == ALL or backfill or now < (period + 1) * DAY + GRACE_DURATION

        if request.player in self.banned:
            return "banned"
        versions = self.list_versions(request.player, request.id)
        at = now if request.explicit_at is None else request.explicit_at
        if versions:
            newest = versions[-1]
            if request.version <= newest.request.version:
                return (
                    "id_conflict"
                    if request.version == newest.request.version and request != newest.request
                    else "duplicate"
                )
            if request.explicit_at is None:
                at = newest.at
        is_held = (
            self.review_beyond is not None and self.sign * request.score < self.sign * self.review_beyond
        )
        open_periods = {period for version in versions for period in version.periods if is_open(period)}
        new_version = SubmissionVersion(
            request, at, set(filter(is_open, [ALL, at // DAY])), is_held, open_periods
        )
        # Every version is in `all` when it arrives, so the newest one is always in an open period.
        voided_versions = [
            version for version in versions if version.void_reason and version.periods & open_periods
        ]
        if voided_versions:
            is_bulk = all(version.bulk_ids for version in voided_versions)
            new_version.set_bulk_ids(
                set().union(*(version.bulk_ids for version in voided_versions if is_bulk))
            )
        for version in versions:
            if version.is_held or (
                version.void_reason and version.bulk_ids == new_version.bulk_ids and not is_held
            ):
                self._remove_from_periods(version, open_periods)
        self.history.append(new_version)
        self._displace_earlier_versions(new_version)
        return new_version.status

    def list_versions(self, player, submission_id):
        """Returns the versions of one submission, oldest first."""
        return [
            version
            for version in self.history
            if (version.request.player, version.request.id) == (player, submission_id)
        ]

    def list_newest_versions(self):
        """Returns the newest version of every submission."""
        return list(
            {(version.request.player, version.request.id): version for version in self.history}.values()
        )

    def void_version(self, target):
        *earlier_versions, newest = self.list_versions(target.request.player, target.request.id)
        if target is newest and not target.is_held:
            for version in earlier_versions:
                version.void_reason = (
                    ("single",)
                    if version.bulk_ids
                    else version.void_reason or ("with", target.request.version)
                )
        target.void_reason = ("single",)

    def approve_version(self, target):
        target.is_held = False
        versions = self.list_versions(target.request.player, target.request.id)
        self._restore_versions(
            [version for version in versions if version.void_reason == ("with", target.request.version)]
        )
        self._restore_versions([target])

    def undo_void(self, void_id):
        """Returns the number of restored submissions."""
        voided_versions = [version for version in self.history if version.void_reason == ("bulk", void_id)]
        self._restore_versions(voided_versions)
        for version in self.history:
            if void_id in version.bulk_ids:
                version.set_bulk_ids(version.bulk_ids - {void_id})
        return len({(version.request.player, version.request.id) for version in voided_versions})

    def _restore_versions(self, versions):
        for version in versions:
            version.void_reason = None
            self._displace_earlier_versions(version)

    def _displace_earlier_versions(self, later_version):
        for version in (
            self.list_versions(later_version.request.player, later_version.request.id)
            if later_version.status == "accepted"
            else ()
        ):
            if version.request.version < later_version.request.version:
                self._remove_from_periods(version, later_version.displaced_periods)

    def _remove_from_periods(self, version, periods):
        version.periods -= periods
        version.displaced_periods -= periods
        if not version.periods:
            self.history.remove(version)

    def erase_player(self, player):
        self.history = [version for version in self.history if version.request.player != player]
        self.banned.discard(player)

    def get_ranking(self, period, region=None):
        accepted_versions = [
            version for version in self.history if period in version.periods and version.status == "accepted"
        ]
        players = {version.request.player for version in accepted_versions} - self.banned
        rows = [
            self._compute_standing(
                [version for version in accepted_versions if version.request.player == player]
            )
            for player in players
        ]
        return self.rank_rows(row for row in rows if region in (None, row.region))

    def rank_rows(self, rows):
        rows = sorted(rows, key=lambda row: (self.get_score_key(row), row.at, row.player.encode()))
        score_keys = [self.get_score_key(row) for row in rows]
        has_shared_ties = self.ties == "shared"
        return [
            replace(row, rank=1 + (score_keys.index(score_keys[index]) if has_shared_ties else index))
            for index, row in enumerate(rows)
        ]

    def get_score_key(self, columns):
        """Returns the sort key of the score and the tiebreaker. A lower key ranks first."""
        return self.sign * columns.score, columns.time

    def _compute_standing(self, versions):
        versions = sorted(versions, key=lambda version: version.at)
        if self.operator == "sum":
            nonzero_versions = [
                version for version in versions if version.request.score or version.request.time
            ]
            score, time = (
                sum(version.request.score for version in versions),
                sum(version.request.time for version in versions),
            )
            at = nonzero_versions[-1].at if nonzero_versions else versions[0].at
        else:
            selected = min(versions, key=lambda version: self.get_score_key(version.request))
            if self.operator == "latest":
                for version in reversed(versions):
                    if self.get_score_key(version.request) != self.get_score_key(versions[-1].request):
                        break
                    selected = version
            score, time, at = (selected.request.score, selected.request.time, selected.at)
        regions = [version.request.region for version in versions if version.request.region]
        return RankedRow(versions[0].request.player, score, time, at, regions[-1] if regions else None)
