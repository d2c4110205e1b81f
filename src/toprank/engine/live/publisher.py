"""Keeps subscribed pages up to date. The topics of a changed board are reread (swept) at most every 100 ms.

The cost therefore depends on the number of distinct subscriptions, and not on the rate of scores. A change to
an entry's details or a friend list invalidates only the topics that depend on it, which reverse indexes find.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf

from msgspec.structs import replace

from toprank.engine.catalog import BoardState, Catalog, build_board_not_found_problem
from toprank.engine.live.topics import ReadResult, Subscriber, Topic, TopicQuery, read_topics
from toprank.engine.read.details import DetailsCache
from toprank.engine.read.ranking import await_all
from toprank.engine.read.reader import Reader
from toprank.engine.read.selector import Selector, resolve_selector
from toprank.engine.read.view import ViewReader
from toprank.engine.runtime.cache import ReverseIndex
from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.problem import Problem, build_field_error
from toprank.rules import limits
from toprank.rules.text import check_id

_MIN_PUSH_INTERVAL_SECONDS = 0.1
_RECHECK_SECONDS = 2
_POLL_INTERVAL_SECONDS = 0.01
_ROWS_PER_BATCH = 500
_SUBSCRIBERS_PER_STEP = 100

_SourceKey = tuple[str | None, str | None, str, int]
"""Topics are read together if these match: the window, the segment, the view and the radius."""


@dataclass(slots=True)
class BoardSubscriptions:
    """The topics of one board."""

    topics: dict[TopicQuery, Topic] = field(default_factory=dict)
    swept_versions: object = None
    """The result of `_get_versions` at which every topic is up to date, except `pending_topics`."""
    pending_topics: set[Topic] = field(default_factory=set)
    """The topics that the next sweep must read even if the board has not changed."""
    recheck_at: float = inf
    """When to revisit the topics for which `needs_recheck` is true, and send their totals."""
    next_sweep_at: float = 0
    next_period_end_time: int = 0

    def schedule_recheck(self, topic: Topic) -> None:
        if self.recheck_at == inf and topic.needs_recheck():
            self.recheck_at = time.monotonic() + _RECHECK_SECONDS


class LivePublisher:
    def __init__(
        self, catalog: Catalog, reader: Reader, details: DetailsCache, clock: Clock, tasks: BackgroundTasks
    ) -> None:
        self._catalog = catalog
        self._reader = reader
        self._details = details
        self._clock = clock
        self._tasks = tasks
        self._subscriptions_by_board: dict[BoardState, BoardSubscriptions] = {}
        self._is_scheduler_running = False
        self._row_count = 0
        self.worker_count = 1
        """The number of processes that share the server's limit on live rows equally."""
        self._topics_by_player: ReverseIndex[str, Topic] = ReverseIndex()
        self._topics_by_owner: ReverseIndex[str, Topic] = ReverseIndex()
        """Friends topics, by the player who owns the friend list."""
        details.entry_changes.listeners.append(
            lambda players: self._invalidate_topics(self._topics_by_player.find_values(players))
        )
        details.friend_changes.listeners.append(
            lambda owners: self._invalidate_topics(self._topics_by_owner.find_values(owners))
        )

    async def subscribe(self, query: TopicQuery, subscriber: Subscriber) -> tuple[BoardState, Topic]:
        """Wakes `subscriber` when its first page is ready, which is delayed while the index is rebuilt."""
        state = self._catalog.get_state(query.board)
        query = _normalize_query(state, query, self._clock.now())
        subscriptions = self._subscriptions_by_board.get(state) or BoardSubscriptions()
        topic = subscriptions.topics.get(query)
        if topic is None:
            if self._row_count * self.worker_count >= limits.MAX_LIVE_ROWS:
                raise Problem(
                    "overloaded",
                    f"this server is at its limit of {limits.MAX_LIVE_ROWS:,} live rows; use another server",
                )
            await self._refresh_topics(
                state, [topic := Topic(state, query)], self._get_versions(state, subscriptions)
            )
            if topic.problem:
                raise topic.problem
            subscriptions = self._subscriptions_by_board.setdefault(state, subscriptions)
            if query not in subscriptions.topics:
                subscriptions.topics[query] = topic
                self._row_count += topic.row_count
                self._topics_by_player.add_value(topic, topic.get_players())
                self._topics_by_owner.add_value(topic, _get_owners(topic))
                subscriptions.schedule_recheck(topic)
            topic = subscriptions.topics[query]
        if topic.page and topic.source_versions == self._get_versions(state, subscriptions):
            topic.subscribers.add(subscriber)
            subscriber.wake()
        else:
            topic.pending_subscribers.add(subscriber)
            subscriptions.pending_topics.add(topic)
        if not self._is_scheduler_running:
            self._is_scheduler_running = True
            self._tasks.start(self._schedule_sweeps())
        return state, topic

    def unsubscribe(self, state: BoardState, topic: Topic, subscriber: Subscriber) -> None:
        topic.subscribers.discard(subscriber)
        topic.pending_subscribers.discard(subscriber)
        if not topic.subscribers and not topic.pending_subscribers:
            subscriptions = self._subscriptions_by_board[state]
            del subscriptions.topics[topic.query]
            subscriptions.pending_topics.discard(topic)
            self._row_count -= topic.row_count
            self._topics_by_player.remove_value(topic, topic.get_players())
            self._topics_by_owner.remove_value(topic, _get_owners(topic))
            if not subscriptions.topics:
                del self._subscriptions_by_board[state]

    def _invalidate_topics(self, topics: Iterable[Topic]) -> None:
        for topic in topics:
            topic.invalidate()
            if topic.subscribers or topic.pending_subscribers:
                self._subscriptions_by_board[topic.state].pending_topics.add(topic)

    def _get_versions(self, state: BoardState, subscriptions: BoardSubscriptions) -> tuple[int, ...]:
        """Returns values that change whenever a page of the board may have changed."""
        now = self._clock.now()
        if now >= subscriptions.next_period_end_time or subscriptions.swept_versions is None:
            subscriptions.next_period_end_time = state.board.get_next_period_end(now)
        return state.version, self._details.version, subscriptions.next_period_end_time

    async def _schedule_sweeps(self) -> None:
        while self._subscriptions_by_board:
            now = time.monotonic()
            for state, subscriptions in self._subscriptions_by_board.items():
                if now >= subscriptions.next_sweep_at and (
                    subscriptions.pending_topics
                    or now >= subscriptions.recheck_at
                    or subscriptions.swept_versions != self._get_versions(state, subscriptions)
                ):
                    subscriptions.next_sweep_at = inf
                    self._tasks.start(self._sweep_board(state, subscriptions))
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        self._is_scheduler_running = False

    async def _sweep_board(self, state: BoardState, subscriptions: BoardSubscriptions) -> None:
        started_at = time.monotonic()
        if is_recheck := started_at >= subscriptions.recheck_at:
            subscriptions.recheck_at = inf
            for topic in subscriptions.topics.values():
                if topic.needs_recheck():
                    topic.source_versions = None
                    subscriptions.pending_topics.add(topic)
        previous_versions, subscriptions.swept_versions = subscriptions.swept_versions, None
        subscriptions.swept_versions = self._get_versions(state, subscriptions)
        has_changed = subscriptions.swept_versions != previous_versions
        topics = list(subscriptions.topics.values() if has_changed else subscriptions.pending_topics)
        subscriptions.pending_topics.clear()
        # A window that is unavailable for long, as while it is filled, must not block the other windows.
        stalled_sources: set[_SourceKey] = set()
        try:
            while topics:
                versions, row_count, send_at = self._get_versions(state, subscriptions), 0, 0.0
                topics_by_source: dict[_SourceKey, list[Topic]] = defaultdict(list)
                while topics and row_count < _ROWS_PER_BATCH:
                    topic = topics.pop()
                    if topic.source_versions == versions and not topic.pending_subscribers:
                        continue
                    if (source := _get_source_key(topic)) not in stalled_sources:
                        topics_by_source[source].append(topic)
                        row_count += max(topic.row_count, topic.friend_count)
                        send_at = max(send_at, topic.next_push_at)
                # Enforce the minimum interval: the previous sweep may have read these topics last.
                await asyncio.sleep(send_at - time.monotonic())
                is_concurrent = self._reader.is_index_remote or self._details.has_details(state)
                results = await await_all(
                    [
                        self._refresh_topics(state, source_topics, versions)
                        for source_topics in topics_by_source.values()
                    ],
                    is_concurrent,
                )
                stalled_sources.update(
                    source
                    for source, is_refreshed in zip(topics_by_source, results, strict=True)
                    if not is_refreshed
                )
                if stalled_sources:
                    subscriptions.swept_versions = None
                for topic in chain.from_iterable(topics_by_source.values()):
                    if topic.has_unsent_total and is_recheck:
                        topic.publish_total()
                    subscriptions.schedule_recheck(topic)
                await _notify_subscribers(chain.from_iterable(topics_by_source.values()))
        finally:
            subscriptions.next_sweep_at = started_at + _MIN_PUSH_INTERVAL_SECONDS

    async def _refresh_topics(self, state: BoardState, topics: list[Topic], versions: object) -> bool:
        """Rereads `topics`, which must have the same source key. Returns False if they must be retried."""
        query = topics[0].query
        pending_subscribers = [
            (topic, subscriber) for topic in topics for subscriber in topic.pending_subscribers
        ]
        friend_lists: Sequence[Sequence[str]] = ()
        entry_changes, friend_changes = self._details.entry_changes, self._details.friend_changes
        entry_version, friend_version = entry_changes.version, friend_changes.version

        async def read_view(view: ViewReader) -> tuple[ViewReader, list[ReadResult]]:
            return view, await read_topics(view, topics, friend_lists, self._details.version)

        try:
            if self._catalog.boards.get(query.board) is not state:
                raise build_board_not_found_problem(query.board)
            if query.view == "friends":
                friend_lists = await self._details.friends.get([str(topic.query.player) for topic in topics])
                for topic, friends in zip(topics, friend_lists, strict=True):
                    topic.friend_count = len(friends)
            selector = Selector(window=query.window, segment=query.segment)
            view, results = await self._reader.read(state, selector, read_view)
        except Problem as problem:
            if problem.status == 503:
                return False
            for topic in topics:
                topic.terminate(problem.with_traceback(None))
            return True
        is_closing = not view.info.closed and self._clock.now() >= view.period.end
        for topic, result in zip(topics, results, strict=True):
            self._apply_read_result(topic, result, view.has_all_details)
            topic.source_versions, topic.is_closing = versions, is_closing
        # The result may lack a change made during the read, when the reverse indexes lacked the new players.
        if entry_changes.version != entry_version or friend_changes.version != friend_version:
            self._invalidate_topics(
                topic
                for topic in topics
                if entry_changes.has_changed(topic.get_players(), entry_version)
                or friend_changes.has_changed(_get_owners(topic), friend_version)
            )
        for topic, subscriber in pending_subscribers:
            if subscriber in topic.pending_subscribers:
                topic.pending_subscribers.remove(subscriber)
                topic.subscribers.add(subscriber)
                subscriber.wake()
        return True

    def _apply_read_result(self, topic: Topic, result: ReadResult, has_all_details: bool) -> None:
        """Also keeps the row count and the reverse index of a subscribed topic up to date."""
        if result.page is None or not (topic.subscribers or topic.pending_subscribers):
            topic.apply_read_result(result, has_all_details)
            return
        old_row_count, old_players = topic.row_count, topic.get_players()
        topic.apply_read_result(result, has_all_details)
        self._row_count += topic.row_count - old_row_count
        if (players := topic.get_players()) != old_players:
            self._topics_by_player.remove_value(topic, old_players - players)
            self._topics_by_player.add_value(topic, players - old_players)


async def _notify_subscribers(topics: Iterable[Topic]) -> None:
    """Yields to the event loop periodically, since thousands of sends would block every request."""
    woken_count = 0
    for topic in topics:
        if topic.notified_version == topic.version:
            continue
        topic.notified_version = topic.version
        for subscriber in list(topic.subscribers):
            if subscriber in topic.subscribers:
                subscriber.wake()
            if (woken_count := woken_count + 1) % _SUBSCRIBERS_PER_STEP == 0:
                await asyncio.sleep(0)
        topic.next_push_at = time.monotonic() + _MIN_PUSH_INTERVAL_SECONDS


def _normalize_query(state: BoardState, query: TopicQuery, now: int) -> TopicQuery:
    """Validates `query` and resets the fields that its view ignores, so that equal pages share one topic."""
    resolve_selector(state.board, Selector(window=query.window, segment=query.segment), now)
    base_query = TopicQuery(board=query.board, view=query.view, window=query.window, segment=query.segment)
    if query.view == "top":
        return replace(base_query, limit=query.limit)
    if query.player is None:
        raise build_field_error("player", f"is required for the view {query.view!r}")
    return replace(
        base_query,
        player=check_id(query.player, "player"),
        radius=query.radius if query.view == "around" else 0,
    )


def _get_owners(topic: Topic) -> list[str]:
    """The players whose friend lists the topic depends on."""
    return [str(topic.query.player)] if topic.query.view == "friends" else []


def _get_source_key(topic: Topic) -> _SourceKey:
    query = topic.query
    return query.window, query.segment, query.view, query.radius
