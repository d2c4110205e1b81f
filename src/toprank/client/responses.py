"""API response types. Fields that a newer server adds are ignored."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from msgspec import Struct

Number = int | Decimal
Json = dict[str, Any]


class Period(Struct):
    start: datetime | None
    end: datetime | None
    closed: bool
    revision: int | None = None


class Entry(Struct):
    rank: int
    player: str
    score: Number
    at: datetime
    tiebreakers: list[Number] = []
    segments: dict[str, str] = {}
    metadata: Json | None = None
    name: str | None = None
    avatar: str | None = None
    global_rank: int | None = None
    total: int | None = None
    top_percent: float | None = None
    approximate: bool = False


class BoardEntry(Entry, kw_only=True):
    board: str
    window: str
    period: Period


class Page(Struct):
    board: str
    window: str
    period: Period
    total: int
    entries: list[Entry]
    next: str | None = None
    previous: str | None = None
    segment: str | None = None
    matches: int | None = None
    stale: bool = False


class Rank(Struct):
    rank: int
    total: int
    approximate: bool = False


class Screen(Struct):
    top: Page
    me: Entry | None
    around: Page
    friends: Page | None = None


class Bucket(Struct):
    min: Number
    max: Number
    count: int


class Distribution(Struct):
    board: str
    window: str
    period: Period
    total: int
    min: Number | None
    max: Number | None
    buckets: list[Bucket]
    percentiles: dict[str, Number]


class Submission(Struct):
    id: str
    status: str
    score: Number
    at: datetime
    version: int
    windows: list[str]
    tiebreakers: list[Number] = []
    segments: dict[str, str] = {}
    metadata: Json | None = None
    replaced_by: int | None = None
    earlier_versions: "list[Submission]" = []
    player: str = ""
    """Set only by `Client.submissions`."""


class Refusal(Struct):
    id: str
    score: Number
    at: datetime
    code: str
    detail: str


class Refusals(Struct):
    refusals: list[Refusal] = []


class Standing(Struct):
    rank: int | None
    score: Number
    total: int | None
    changed: bool
    tiebreakers: list[Number] = []


class Receipt(Struct):
    id: str
    status: str
    standings: dict[str, Standing] = {}
    missed_windows: list[str] = []


class Rejected(Struct):
    index: int
    code: str
    detail: str


class Missed(Struct):
    index: int
    windows: list[str]


class BatchReceipt(Struct, kw_only=True):
    accepted: int = 0
    duplicates: int = 0
    held: int = 0
    voided: int = 0
    queued: int = 0
    rejected: list[Rejected]
    missed: list[Missed] = []


class Player(Struct):
    player: str
    name: str | None = None
    avatar: str | None = None
    metadata: Json | None = None
    banned: bool = False


class Profiles(Struct):
    players: list[Player]


class NewKey(Struct):
    id: str
    key: str

    def __repr__(self) -> str:
        return f"NewKey(id={self.id!r})"


class Session(Struct):
    """Only a guest session has a `refresh_token`."""

    player: str
    token: str
    secret: str
    expires_at: datetime
    refresh_token: str | None = None

    def __repr__(self) -> str:
        return f"Session(player={self.player!r}, expires_at={self.expires_at!r})"
