"""The requests and responses of one board's clients. Times are Unix seconds, on the servers' machine.

The board's operator is `sum`. Each submission of a player owns one base-4 digit of the score, so a score
shows exactly which submissions it includes, and whether one is counted twice.
"""

from dataclasses import dataclass, field
from math import inf

DIGIT_COUNT = 20


@dataclass
class Request:
    """A request that was retried, on any server, until one acknowledged it."""

    started_at: float = inf
    acknowledged_at_by_server: dict[int, float] = field(default_factory=dict)
    """When each server first responded with a 200."""

    def must_be_visible(self, read):
        """Whether `read` must reflect this request.

        An acknowledgement from another server applies only if `read.is_fresh`.
        """
        if read.is_fresh:
            return min(self.acknowledged_at_by_server.values(), default=inf) < read.started_at
        return self.acknowledged_at_by_server.get(read.server, inf) < read.started_at


@dataclass
class Submission:
    player: str
    digit: int
    score: int
    request: Request
    """The submission's `at` is `request.started_at`."""
    is_counted_by_window: dict[str, bool] = field(default_factory=dict)
    """Whether the submission counts in each window, if a receipt reported that."""
    queued_at: float = inf
    """When it was acknowledged with a 202."""
    void_request: Request = field(default_factory=Request)

    @property
    def id(self):
        return f"s{self.digit}"

    @property
    def acknowledged_at(self):
        return min([self.queued_at, *self.request.acknowledged_at_by_server.values()])


@dataclass
class Ban:
    ban_request: Request = field(default_factory=Request)
    unban_request: Request = field(default_factory=Request)


@dataclass
class Read:
    kind: str
    server: int | None
    window: str
    started_at: float
    ended_at: float
    page: dict
    """`total`, `entries`, and `period` if the response has one."""
    player: str | None = None
    """The player that the read was centred on, if any."""
    row_count: int | None = None
    """How many consecutive rows were requested."""
    is_fresh: bool = False
    """Whether the server had followed every write that was acknowledged before `started_at`."""
    is_quiescent: bool = False
    """Whether, in addition, all writes had ended."""


@dataclass
class Subscription:
    server: int
    window: str
    started_at: float
    player: str | None
    row_count: int
    messages: list[tuple[float, dict]] = field(default_factory=list)
    final_page: dict | None = None
    """The same page over HTTP after all writes had ended, if the socket was still open."""


@dataclass
class Delivery:
    id: str
    received_at: float
    event: dict


@dataclass
class History:
    players: list[str]
    """Every player starts with a score of 0 in the permanent windows."""
    windows: dict[str, tuple[float, float]]
    grace_seconds: int
    submissions: list[Submission] = field(default_factory=list)
    bans: dict[str, Ban] = field(default_factory=dict)
    reads: list[Read] = field(default_factory=list)
    subscriptions: list[Subscription] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    unexpected_errors: list[str] = field(default_factory=list)
    """Error responses and log lines that no injected fault explains."""

    def get_deadline(self, window):
        return self.windows[window][1] + self.grace_seconds


def compute_score(player_index, digit):
    """The term above the digits makes later players outrank earlier ones, so the top page keeps changing."""
    return (player_index + 1) * 4**DIGIT_COUNT + 4**digit


def count_occurrences(score, digit):
    return score // 4**digit % 4


def get_sort_key(entry):
    # Whole seconds are written with no fraction, and a Z would sort after the point.
    return -entry["score"], entry["at"].rstrip("Z"), entry["player"].encode()


def replay_pages(subscription):
    """Yield each message's arrival time, and the page that a client has after applying it."""
    page = None
    for received_at, message in subscription.messages:
        if message["type"] == "snapshot":
            page = message["page"]
        else:
            replaced_players = {*message["removed"], *(entry["player"] for entry in message["entries"])}
            entries = [
                entry for entry in page["entries"] if entry["player"] not in replaced_players
            ] + message["entries"]
            page = {
                **page,
                "total": message["total"],
                "entries": sorted(entries, key=lambda entry: entry["rank"]),
            }
        yield received_at, page
