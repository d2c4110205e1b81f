"""Checks a history against docs/guarantees.md. It is a pure function, and imports nothing from toprank.

A request that was in flight during a read may or may not be visible in it. For every other request, the
history determines whether it must be visible.
"""

from collections import defaultdict
from math import inf
from typing import NamedTuple

from tests.faults.history import Ban, Read, count_occurrences, get_sort_key, replay_pages

WEBHOOK_ROW_COUNT = 100
_NO_BAN = Ban()


class Violation(NamedTuple):
    kind: str
    detail: str


def check_history(history):
    model = Model(history)
    violations = [Violation("unexpected error", error) for error in history.unexpected_errors]
    for read in (*history.reads, *_build_push_reads(history), *_build_webhook_reads(history)):
        interval = f"{read.started_at:.3f} to {read.ended_at:.3f}"
        location = f"{read.kind} of {read.window} on server {read.server}, {interval}"
        for rule in (_check_page_structure, _check_total, _check_scores, _check_absent_players):
            violations += [Violation(kind, f"{location}: {detail}") for kind, detail in rule(model, read)]
    for rule in (_check_rank_agreement, _check_subscriptions, _check_period_closes):
        violations += [Violation(*fields) for fields in rule(model)]
    return violations


class Model:
    """Computes what a read must show, and what it may show."""

    def __init__(self, history):
        self.history = history
        self.submissions_by_window = {window: defaultdict(list) for window in history.windows}
        for submission in history.submissions:
            for window, (start, end) in history.windows.items():
                if start <= submission.request.started_at < end:
                    self.submissions_by_window[window][submission.player].append(submission)
        self.listings = {read.window: read for read in history.reads if read.kind == "listing"}
        self._final_scores = {window: _get_scores(read) for window, read in self.listings.items()}

    def is_admitted(self, submission, window):
        """Whether `submission` belongs in the window's period, or None if that is undetermined."""
        if window in submission.is_counted_by_window:
            return submission.is_counted_by_window[window]
        if submission.acknowledged_at < self.history.get_deadline(window):
            return True
        # Both outcomes are valid, but every read must agree with the one in the final listing.
        if window in self.listings and submission.void_request.started_at == inf:
            score = self._final_scores[window].get(submission.player, 0)
            return count_occurrences(score, submission.digit) > 0
        return None

    def must_count(self, submission, read):
        if submission.void_request.started_at < read.ended_at or not self.is_admitted(
            submission, read.window
        ):
            return False
        return read.is_quiescent or _is_closed(read) or submission.request.must_be_visible(read)

    def may_count(self, submission, read):
        return (
            submission.request.started_at < read.ended_at
            and self.is_admitted(submission, read.window) is not False
            and not submission.void_request.must_be_visible(read)
        )

    def may_hide(self, player, read):
        ban = self.history.bans.get(player, _NO_BAN)
        return ban.ban_request.started_at < read.ended_at and not ban.unban_request.must_be_visible(read)

    def must_hide(self, player, read):
        ban = self.history.bans.get(player, _NO_BAN)
        return ban.ban_request.must_be_visible(read) and ban.unban_request.started_at > read.ended_at

    def get_min_score(self, player, read):
        if self.may_hide(player, read):
            return 0
        submissions = self.submissions_by_window[read.window].get(player, ())
        return sum(submission.score for submission in submissions if self.must_count(submission, read))

    def is_permanent(self, window):
        return self.history.get_deadline(window) == inf


def _check_page_structure(model, read):
    entries, total = read.page["entries"], read.page["total"]
    players, ranks = [entry["player"] for entry in entries], [entry["rank"] for entry in entries]
    if len(set(players)) < len(players):
        yield "repeated player", str(players[:20])
    if entries != sorted(entries, key=get_sort_key):
        yield "out of order", str(players[:20])
    if read.row_count and ranks:
        first_rank = ranks[0] if read.player else 1
        if ranks != list(range(first_rank, first_rank + len(ranks))):
            yield "missing rows", f"ranks {ranks[:20]}"
    # An update is sent only when a row changes, so its total may be older than its rows.
    if (
        read.row_count
        and total is not None
        and read.kind != "push"
        and len(ranks) != min(read.row_count, total)
    ):
        yield "missing rows", f"{len(ranks)} rows of {total}"
    if read.player and entries and read.player not in players:
        yield "around without its player", f"{read.player} is not among {players}"


def _check_total(model, read):
    total, history = read.page["total"], model.history
    if total is None:
        return
    if model.is_permanent(read.window):
        min_total = len(history.players) - sum(model.may_hide(player, read) for player in history.bans)
        max_total = len(history.players) - sum(model.must_hide(player, read) for player in history.bans)
    else:
        players = model.submissions_by_window[read.window]
        min_total, max_total = sum(model.get_min_score(player, read) > 0 for player in players), len(players)
    if not min_total <= total <= max_total:
        kind = "closed early" if _is_closed(read) and total < min_total else "partial board"
        yield kind, f"the total is {total}, expected {min_total} to {max_total}"


def _check_scores(model, read):
    for player, score in _get_scores(read).items():
        if model.must_hide(player, read):
            yield "ban not shown", player
        attributed_score = 0
        for submission in model.submissions_by_window[read.window].get(player, ()):
            occurrence_count = count_occurrences(score, submission.digit)
            attributed_score += occurrence_count * submission.score
            if occurrence_count > 1:
                yield "counted twice", f"{player}/{submission.id}"
            elif occurrence_count and not model.may_count(submission, read):
                yield (
                    "void not shown" if submission.void_request.must_be_visible(read) else "phantom",
                    f"{player}/{submission.id}",
                )
            elif not occurrence_count and model.must_count(submission, read):
                yield _classify_missing_score(read), f"{player}/{submission.id}"
        if attributed_score != score:
            yield "phantom", f"no submissions of {player} add up to {score}"


def _check_absent_players(model, read):
    entries = read.page["entries"]
    if read.player and not entries and not model.may_hide(read.player, read):
        if model.is_permanent(read.window):
            yield "partial board", f"{read.player} is not ranked"
        elif model.get_min_score(read.player, read):
            yield _classify_missing_score(read), f"{read.player} is not ranked"
    # In permanent windows this check is too costly for every read, and `_check_total` knows their total.
    if read.row_count and not read.player and (read.is_quiescent or not model.is_permanent(read.window)):
        visible_scores, cutoff_score = (
            _get_scores(read),
            entries[-1]["score"] if len(entries) == read.row_count else 0,
        )
        for player in model.submissions_by_window[read.window]:
            if player not in visible_scores and model.get_min_score(player, read) > cutoff_score:
                yield _classify_missing_score(read), f"{player} is missing from the page"


def _check_rank_agreement(model):
    expected_rows = {window: set(_get_rows(read)) for window, read in model.listings.items()}
    for read in model.history.reads:
        if read.is_quiescent and (unexpected_rows := set(_get_rows(read)) - expected_rows[read.window]):
            location = f"{read.kind} of {read.window} on server {read.server}"
            yield "ranks disagree", f"{location} has {min(unexpected_rows)}, and the listing does not"


def _check_subscriptions(model):
    for subscription in model.history.subscriptions:
        pages = [page["entries"] for _, page in replay_pages(subscription)]
        if subscription.final_page and pages[-1:] != [subscription.final_page["entries"]]:
            location = f"{subscription.window} on server {subscription.server}"
            yield (
                "socket differs",
                f"{location}: pushed {pages[-1:]}, read {subscription.final_page['entries']}",
            )


def _check_period_closes(model):
    history = model.history
    for window in history.windows:
        deliveries = [
            delivery for delivery in history.deliveries if delivery.event["data"]["window"] == window
        ]
        if any(
            (delivery.id, delivery.event) != (deliveries[0].id, deliveries[0].event)
            for delivery in deliveries
        ):
            yield "closed twice", f"{window} has webhooks that differ"
        if any(delivery.received_at < history.get_deadline(window) for delivery in deliveries):
            yield "closed early", f"the webhook of {window} arrived before its grace ended"
        listing = model.listings.get(window)
        has_entries = listing and listing.page["entries"] and not model.is_permanent(window)
        if has_entries and not (deliveries and _is_closed(listing)):
            yield "never closed", window
    closed_at = {}
    for read in sorted(history.reads, key=lambda read: read.ended_at):
        key = (read.window, read.server)
        if _is_closed(read):
            # An empty period has no stored state, so a restarted server must recompute whether it is closed.
            if read.page["total"]:
                closed_at.setdefault(key, read.ended_at)
            if read.ended_at < history.get_deadline(read.window):
                yield "closed early", f"{read.window} was closed before its grace ended"
        elif "period" in read.page and closed_at.get(key, inf) < read.started_at:
            yield "closed twice", f"{read.window} was open again on server {read.server}"


def _build_push_reads(history):
    for subscription in history.subscriptions:
        for received_at, page in replay_pages(subscription):
            yield Read(
                "push",
                subscription.server,
                subscription.window,
                subscription.started_at,
                received_at,
                page,
                subscription.player,
                subscription.row_count,
            )


def _build_webhook_reads(history):
    """A webhook is treated as a read of the store at some time after the deadline."""
    for delivery in history.deliveries:
        page = delivery.event["data"]
        started_at = history.get_deadline(page["window"])
        yield Read(
            "webhook",
            None,
            page["window"],
            started_at,
            delivery.received_at,
            page,
            None,
            WEBHOOK_ROW_COUNT,
            True,
        )


def _classify_missing_score(read):
    return "lost" if read.is_quiescent else "closed early" if _is_closed(read) else "own write not shown"


def _is_closed(read):
    return read.page.get("period", {}).get("closed", False)


def _get_scores(read):
    return {entry["player"]: entry["score"] for entry in read.page["entries"]}


def _get_rows(read):
    return [(entry["rank"], entry["player"], entry["score"]) for entry in read.page["entries"]]
