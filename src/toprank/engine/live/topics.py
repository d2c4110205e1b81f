"""A topic is one live page. All its subscribers share its computation and its encoding."""

from collections.abc import Sequence
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Raw, Struct

from toprank.engine.catalog import BoardState
from toprank.engine.read.ranking import RankedKeys
from toprank.engine.read.view import ViewReader
from toprank.engine.responses import Entry, Page
from toprank.problem import Problem
from toprank.rules import limits
from toprank.rules.decoding import encode_json
from toprank.rules.text import PlayerId

_OVERHEAD_ROWS = 5
"""The fixed memory cost of a topic, measured in rows."""


class TopicQuery(Struct, frozen=True, kw_only=True):
    board: str
    view: Literal["top", "around", "friends"] = "top"
    limit: Annotated[int, Meta(ge=1, le=limits.MAX_PAGE_ROWS)] = 10
    player: PlayerId | None = None
    radius: Annotated[int, Meta(ge=0, le=limits.MAX_RADIUS)] = 5
    window: str | None = None
    segment: str | None = None


class Subscriber(Protocol):
    def wake(self) -> None:
        """Called when the topic has changed. The subscriber calls `Topic.get_message` when it is ready."""


class Update(Struct, gc=False):
    total: int
    entries: list[Entry] | Raw
    removed: list[str]


class ReadResult(Struct, gc=False):
    page: Page | None
    """None if only the ranks and the total can differ from the topic's current page."""
    fingerprint: bytes | None
    """Every input of the page other than the ranks and the total, encoded for fast comparison."""
    total: int
    ranks: Sequence[int]


class Topic:
    """Keeps only its latest page and latest update. A subscriber that missed an update gets a snapshot."""

    __slots__ = (
        "_entries_template",
        "_fingerprint",
        "_ranks",
        "_snapshot_json",
        "_total",
        "_update_json",
        "friend_count",
        "has_unsent_total",
        "is_closing",
        "next_push_at",
        "notified_version",
        "page",
        "pending_subscribers",
        "problem",
        "query",
        "row_count",
        "source_versions",
        "state",
        "subscribers",
        "version",
    )

    def __init__(self, state: BoardState, query: TopicQuery) -> None:
        self.state = state
        self.query = query
        self.subscribers: set[Subscriber] = set()
        self.pending_subscribers: set[Subscriber] = set()
        """Subscribers that await the next read, since `page` may predate a write that they have seen."""
        self.page: Page | None = None
        self.row_count = _OVERHEAD_ROWS
        self.friend_count = 0
        """Each read looks up every friend, including those who have no row."""
        self.problem: Problem | None = None
        self.source_versions: object = None
        self.version = 0
        self.notified_version = 0
        """The last version for which the subscribers were woken."""
        self.next_push_at = 0.0
        self.has_unsent_total = False
        """Whether the total has changed since the last version. A later snapshot may hold any value of it."""
        self.is_closing = False
        """Whether the period has ended and is still open. If it has no scores, it closes with no commit."""
        self._fingerprint: bytes | None = None
        self._total = 0
        self._ranks: Sequence[int] = ()
        self._entries_template: str | None = None
        """The entries as JSON, with a `%d` placeholder for each rank."""
        self._update_json: str | None = None
        self._snapshot_json: str | None = None

    def get_message(self, seen_version: int | None) -> tuple[str, str]:
        """Returns the type of the message that follows `seen_version`, and its JSON after the `id` field."""
        if self._update_json and seen_version == self.version - 1:
            return "update", self._update_json
        self._snapshot_json = (
            self._snapshot_json or f'"page":{encode_json(self._get_current_page()).decode()}}}'
        )
        return "snapshot", self._snapshot_json

    def get_players(self) -> set[str]:
        return {entry.player for entry in self.page.entries} if self.page else set()

    def invalidate(self) -> None:
        """Forces the next read to rebuild the page, even if its sort keys are unchanged."""
        self.source_versions = self._fingerprint = None

    def needs_recheck(self) -> bool:
        """Whether the topic may need another message even if the board does not change again."""
        return self.has_unsent_total or self.is_closing

    def publish_total(self) -> None:
        self._add_version(Update(self._total, [], []))

    def build_read_result(self, view: ViewReader, rows: RankedKeys, details_version: int) -> ReadResult:
        fingerprint = view.compute_fingerprint(rows, details_version)
        page = None if fingerprint == self._fingerprint else view.build_page(rows)
        return ReadResult(page, fingerprint, rows.total, rows.ranks)

    def apply_read_result(self, result: ReadResult, has_all_details: bool) -> None:
        """`has_all_details` is False if some details are missing from `result.page`."""
        self.has_unsent_total |= result.total != self._total
        if result.page:
            self._replace_page(result.page)
            self.row_count = _OVERHEAD_ROWS + len(result.page.entries)
            self._fingerprint = result.fingerprint if has_all_details else None
        elif result.ranks != self._ranks:
            self._update_ranks(result.total, result.ranks)
        self._total, self._ranks, self._snapshot_json = result.total, result.ranks, None

    def _replace_page(self, page: Page) -> None:
        old_page, self.page, self._entries_template = self._get_current_page(), page, None
        if old_page is None or (old_page.window, old_page.period) != (page.window, page.period):
            self._add_version(None)
        elif old_page.entries != page.entries:
            old_entries = {entry.player: entry for entry in old_page.entries}
            changed_entries = [
                entry for entry in page.entries if old_entries.pop(entry.player, None) != entry
            ]
            self._add_version(Update(page.total, changed_entries, list(old_entries)))

    def _update_ranks(self, total: int, ranks: Sequence[int]) -> None:
        """The common case on a large board: the same entries, with ranks changed by other players' scores."""
        assert self.page
        if self._entries_template is None:
            suffixes = [encode_json(entry).partition(b",")[2].decode() for entry in self.page.entries]
            self._entries_template = ",".join(
                '{"rank":%d,' + suffix.replace("%", "%%") for suffix in suffixes
            )
        self._add_version(Update(total, Raw(f"[{self._entries_template % tuple(ranks)}]"), []))

    def _add_version(self, update: Update | None) -> None:
        """If `update` is None, every subscriber gets a snapshot."""
        self._update_json = None if update is None else _encode_update(update)
        self.has_unsent_total = False
        self.version += 1

    def _get_current_page(self) -> Page | None:
        if self.page:
            self.page.total = self._total
            for entry, rank in zip(self.page.entries, self._ranks, strict=False):
                entry.rank = rank
        return self.page

    def terminate(self, problem: Problem) -> None:
        self.problem = problem
        for subscriber in (*self.subscribers, *self.pending_subscribers):
            subscriber.wake()


async def read_topics(
    view: ViewReader, topics: Sequence[Topic], friend_lists: Sequence[Sequence[str]], details_version: int
) -> list[ReadResult]:
    """Returns the results to apply after `view` has added the details.

    The queries of `topics` must have the same `view` and `radius`.
    """
    query, ranking = topics[0].query, view.ranking
    players = [str(topic.query.player) for topic in topics]
    if query.view == "friends":
        pages = await ranking.await_calls(
            [
                view.get_players_page([player, *friends])
                for player, friends in zip(players, friend_lists, strict=True)
            ]
        )
        return [ReadResult(page, None, page.total, ()) for page in pages]
    if query.view == "top":
        rows_by_topic = await ranking.await_calls(
            [ranking.get_keys_at_offset(0, topic.query.limit) for topic in topics]
        )
    else:
        results = await ranking.get_keys_around(players, query.radius)
        no_rows = RankedKeys(0 if all(results) else (await ranking.count_keys_before([]))[0], 0, [], [])
        rows_by_topic = [result[0] if result else no_rows for result in results]
    return [
        topic.build_read_result(view, rows, details_version)
        for topic, rows in zip(topics, rows_by_topic, strict=True)
    ]


def _encode_update(update: Update) -> str:
    """Omits the opening brace, since each subscriber prepends its own `type` and `id` fields."""
    return encode_json(update)[1:].decode()
