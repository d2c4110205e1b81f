"""Tests each rule of the checker by making one change to a small valid history."""

from math import inf

import pytest

from tests.faults.checker import check_history
from tests.faults.history import (
    Ban,
    Delivery,
    History,
    Read,
    Request,
    Submission,
    Subscription,
    compute_score,
)

ANA_SCORE, BO_SCORE = compute_score(0, 0), compute_score(1, 0)
BOTH_ROWS = [("bo", BO_SCORE), ("ana", ANA_SCORE)]


def build_page(rows, closed=False, **overrides):
    entries = [
        {"rank": rank, "player": player, "score": score, "at": ""}
        for rank, (player, score) in enumerate(rows, 1)
    ]
    return {"total": len(rows), "period": {"closed": closed}, "entries": entries, **overrides}


def build_top_read(rows, at=5, server=0, window="all", closed=False, **overrides):
    return Read("top", server, window, at, at + 0.1, build_page(rows, closed, **overrides), row_count=10)


def build_webhook(rows, id="one", received_at=12):
    return Delivery(id, received_at, {"data": build_page(rows, closed=True, window="cup")})


@pytest.fixture
def history():
    """Server 0 acknowledges Ana's score at time 2, Bo's is queued at 4, and `cup` can close from 11."""
    history = History(["ana", "bo"], {"all": (-inf, inf), "cup": (0, 10)}, grace_seconds=1)
    history.submissions = [
        Submission("ana", 0, ANA_SCORE, Request(1, {0: 2})),
        Submission("bo", 0, BO_SCORE, Request(3), queued_at=4),
    ]
    history.deliveries = [build_webhook(BOTH_ROWS)]
    for window in history.windows:
        final_page = build_page(BOTH_ROWS, closed=window == "cup")
        history.reads.append(
            Read("listing", 0, window, 20, 21, final_page, row_count=10, is_fresh=True, is_quiescent=True)
        )
    return history


def get_violation_kinds(history):
    return {violation.kind for violation in check_history(history)}


def test_in_flight_or_remote_writes_may_be_visible_or_not(history):
    zero_rows, ana_rows = [("ana", 0), ("bo", 0)], [("ana", ANA_SCORE), ("bo", 0)]
    history.reads += [
        build_top_read(zero_rows, at=1.5),
        build_top_read(ana_rows, at=1.5),
        build_top_read(zero_rows, server=1),
        build_top_read(ana_rows),
        build_top_read(BOTH_ROWS),
    ]
    history.deliveries.append(build_webhook(BOTH_ROWS, received_at=13))
    assert check_history(history) == []


@pytest.mark.parametrize(
    ("read", "kind"),
    [
        (build_top_read([("bo", BO_SCORE), ("ana", 0)]), "own write not shown"),
        (build_top_read([("bo", BO_SCORE)], window="cup"), "own write not shown"),
        (build_top_read([("bo", 2 * BO_SCORE), ("ana", ANA_SCORE)]), "counted twice"),
        (build_top_read(BOTH_ROWS, at=2.5), "phantom"),
        (build_top_read([("bo", BO_SCORE + 4), ("ana", ANA_SCORE)]), "phantom"),
        (build_top_read([("ana", ANA_SCORE)]), "partial board"),
        (build_top_read([("ana", ANA_SCORE), ("ana", ANA_SCORE)]), "repeated player"),
        (build_top_read(BOTH_ROWS[::-1]), "out of order"),
        (build_top_read(BOTH_ROWS, entries=build_page(BOTH_ROWS)["entries"][1:]), "missing rows"),
        (
            Read("around", 0, "all", 5, 6, build_page(BOTH_ROWS[:1], total=2), "ana", 1),
            "around without its player",
        ),
        (
            Read("export", 1, "all", 20, 21, build_page(BOTH_ROWS[1:], total=None), is_quiescent=True),
            "ranks disagree",
        ),
        (build_top_read(BOTH_ROWS[1:], at=12, server=1, window="cup", closed=True), "closed early"),
        (build_top_read(BOTH_ROWS, at=10, window="cup", closed=True), "closed early"),
        (build_top_read(BOTH_ROWS, at=22, window="cup"), "closed twice"),
    ],
)
def test_incorrect_read_is_reported(history, read, kind):
    history.reads.append(read)
    assert kind in get_violation_kinds(history)


def test_lost_submission_is_reported(history):
    history.reads[0].page = build_page([("ana", ANA_SCORE), ("bo", 0)])
    assert get_violation_kinds(history) == {"lost"}


def test_unapplied_void_and_ban_are_reported(history):
    history.submissions[0].void_request = Request(15, {0: 16})
    history.bans["bo"] = Ban(Request(15, {0: 16}))
    assert get_violation_kinds(history) == {"void not shown", "ban not shown", "partial board"}


@pytest.mark.parametrize(
    ("deliveries", "kind"),
    [
        ([], "never closed"),
        ([build_webhook(BOTH_ROWS), build_webhook(BOTH_ROWS, id="another")], "closed twice"),
        ([build_webhook(BOTH_ROWS[1:])], "closed early"),
        ([build_webhook(BOTH_ROWS, received_at=10.5)], "closed early"),
    ],
)
def test_incorrect_period_close_is_reported(history, deliveries, kind):
    history.deliveries = deliveries
    assert get_violation_kinds(history) == {kind}


def test_webhook_and_listing_must_agree_on_a_late_submission(history):
    history.submissions[1].queued_at = 11.5
    history.deliveries = [build_webhook(BOTH_ROWS[1:])]
    assert get_violation_kinds(history) == {"closed early"}
    history.reads[1].page = build_page(BOTH_ROWS[1:], closed=True)
    assert get_violation_kinds(history) == set()


def test_missed_websocket_update_is_reported(history):
    snapshot = {"type": "snapshot", "page": build_page([("ana", ANA_SCORE), ("bo", 0)])}
    update = {"type": "update", "total": 2, "entries": build_page(BOTH_ROWS)["entries"], "removed": []}
    history.subscriptions = [
        Subscription(0, "all", 2.5, None, 10, [(3, snapshot), (5, update)], build_page(BOTH_ROWS))
    ]
    assert get_violation_kinds(history) == set()
    history.subscriptions[0].messages.pop()
    assert get_violation_kinds(history) == {"socket differs"}
