"""The response bodies of the API. The class names are also the schema names in /openapi.json."""

from datetime import datetime
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from toprank.rules.access import Role
from toprank.rules.score import Number
from toprank.rules.submission import StatusName


class ResponseModel(Struct, omit_defaults=True, gc=False):
    pass


class Entry(ResponseModel):
    rank: int
    player: str
    score: Number
    at: datetime
    tiebreakers: list[Number] | None = None
    segments: dict[str, str] | None = None
    metadata: Raw | UnsetType = UNSET
    name: str | None = None
    avatar: str | None = None
    global_rank: int | UnsetType = UNSET
    """Set among friends and in a lookup, where `rank` is the rank within the list."""
    total: int | UnsetType = UNSET
    """Set when one player's entry is requested."""
    top_percent: float | UnsetType = UNSET
    approximate: bool = False


class PeriodInfo(ResponseModel):
    start: datetime | None
    end: datetime | None
    closed: bool
    revision: int | None = None


class Page(ResponseModel):
    board: str
    window: str
    period: PeriodInfo
    total: int
    next: str | None
    previous: str | None
    entries: list[Entry]
    segment: str | None = None
    matches: int | UnsetType = UNSET


class Rank(ResponseModel):
    rank: int
    total: int
    approximate: bool = False


class Screen(ResponseModel):
    top: Page
    me: Entry | None
    around: Page
    friends: Page | None


class Bucket(ResponseModel):
    min: Number
    max: Number
    count: int


class Distribution(ResponseModel):
    board: str
    window: str
    period: PeriodInfo
    total: int
    min: Number | None
    max: Number | None
    buckets: list[Bucket]
    percentiles: dict[str, Number]


class Periods(ResponseModel):
    board: str
    window: str
    periods: list[PeriodInfo]
    next: str | None


class BoardEntry(Entry, kw_only=True):
    board: str
    window: str
    period: PeriodInfo


class PlayerStandings(ResponseModel):
    player: str
    standings: list[BoardEntry]
    next: str | None


class PastSubmission(ResponseModel):
    id: str
    status: StatusName
    score: Number
    at: datetime
    version: int
    windows: list[str]
    tiebreakers: list[Number] | None = None
    segments: dict[str, str] | None = None
    metadata: Raw | UnsetType = UNSET
    player: str | None = None
    """Set in lists that cover several players."""
    replaced_by: int | None = None
    """Set in an earlier version to the newest `version`."""
    earlier_versions: "list[PastSubmission] | None" = None
    """The versions that remain in closed periods, or that count while this version is held or voided."""


class PastRefusal(ResponseModel):
    id: str
    score: Number
    at: datetime
    code: str
    detail: str


class History(ResponseModel):
    submissions: list[PastSubmission]
    next: str | None
    refusals: list[PastRefusal] | None = None
    """The most recent refusals, newest first. Set only on the first page."""
    banned: bool = False
    """Shown only to admins."""


class WindowStanding(ResponseModel):
    rank: int | None
    score: Number
    total: int | None
    changed: bool
    tiebreakers: list[Number] | None = None


class Receipt(ResponseModel):
    id: str
    status: Literal["accepted", "duplicate", "held", "voided"]
    standings: dict[str, WindowStanding]
    missed_windows: list[str] | None = None


class Rejected(ResponseModel):
    index: int
    code: str
    detail: str


class Missed(ResponseModel):
    index: int
    windows: list[str]


class BatchReceipt(ResponseModel):
    accepted: int
    duplicates: int
    held: int
    rejected: list[Rejected]
    missed: list[Missed] | None = None
    voided: int = 0
    """New versions of voided submissions, which are stored but do not count."""


class Player(ResponseModel):
    player: str
    name: str | None = None
    avatar: str | None = None
    metadata: Raw | UnsetType = UNSET
    banned: bool = False
    """Shown only to admins."""


class Profiles(ResponseModel):
    players: list[Player]


class Friends(ResponseModel):
    friends: list[str]


class Queued(ResponseModel):
    """The score is durable in Kafka. It is accepted or refused when it is consumed."""

    id: str
    status: Literal["queued"]


class QueuedBatch(ResponseModel):
    queued: int
    rejected: list[Rejected]


class Key(ResponseModel):
    id: str
    role: Role
    name: str
    boards: list[str] | None
    created_at: datetime
    key: str | None = None
    """Returned only when the key is created."""


class Session(ResponseModel):
    player: str
    token: str
    secret: str
    expires_at: datetime
    refresh_token: str | None = None


class Voided(ResponseModel):
    voided: int
    skipped: int = 0
    """Submissions that were not voided because a player's sum would overflow 64 bits."""
    dry_run: bool = False
    id: str | None = None
    """Identifies the void in an undo request. A dry run has no id."""


class Restored(ResponseModel):
    restored: int
    skipped: int = 0
    """Submissions that were not restored because a player's sum would overflow 64 bits."""


class PlayerBan(ResponseModel):
    player: str
    banned: bool


class BannedPlayers(ResponseModel):
    players: list[str]
    next: str | None


class AuditEntry(ResponseModel):
    at: datetime
    key_id: str
    key_name: str
    action: str
    board: str | None = None
    player: str | None = None
    submission: str | None = None
    details: dict[str, Any] | None = None


class AuditLog(ResponseModel):
    entries: list[AuditEntry]
    next: str | None


class PastStanding(ResponseModel):
    window: str
    period: PeriodInfo
    score: Number


class BoardRecords(ResponseModel):
    board: str
    submissions: list[PastSubmission]
    standings: list[PastStanding]
    refusals: list[PastRefusal]


class PlayerExport(ResponseModel):
    player: str
    profile: Player
    friends: list[str]
    banned: bool
    boards: list[BoardRecords]


class DeliveryInfo(ResponseModel):
    id: str
    window: str
    period: PeriodInfo
    status: Literal["pending", "delivered", "failed"]
    tries: int
    error: str | None = None


class Deliveries(ResponseModel):
    deliveries: list[DeliveryInfo]
    next: str | None
