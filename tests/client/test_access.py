"""Keys, sessions, guests and moderation."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from stack import Toprank
from stack.service import wait_until
from toprank.client import Client, Score, ToprankError


def test_key_is_created_listed_and_revoked(server, client, board):
    new_key = client.create_key("reader", "screen", [board])
    assert new_key.key not in repr(new_key)
    assert {key["id"]: key["boards"] for key in client.keys()}[new_key.id] == [board]  # noqa: SIM118
    with Client(server.url, new_key.key) as reader:
        assert reader.top(board).total == 0
        with pytest.raises(ToprankError, match="forbidden"):
            reader.submit(board, "ana", 1)
        client.delete_key(new_key.id)
        with pytest.raises(ToprankError, match="unauthorized"):
            reader.top(board)


def test_session_secret_signs_scores(server, client, board):
    client.patch_board(board, client_writes=True)
    session = client.open_session("Zoë/1", ttl_seconds=60)
    assert session.player == "Zoë/1" and session.expires_at <= datetime.now(UTC) + timedelta(seconds=60)
    assert session.token not in repr(session) and session.secret not in repr(session)
    with Client(server.url, session.token, secret=session.secret) as player_client:
        assert player_client.submit(board, session.player, 5, metadata={"é": "🎮"}).status == "accepted"
        assert [submission.score for submission in player_client.history(board, session.player)] == [5]
    for secret in (None, "wrong"):
        with (
            Client(server.url, session.token, secret=secret) as player_client,
            pytest.raises(ToprankError, match="bad_signature"),
        ):
            player_client.submit(board, session.player, 5)


def test_guest_session_is_resumed_with_refresh_token():
    with (
        Toprank(args=["--guests"]) as server,
        Client(server.url, server.key) as admin,
        Client(server.url) as anonymous_client,
    ):
        admin.put_board("b", client_writes=True)
        session = anonymous_client.create_guest("NeonOtter")
        resumed_session = anonymous_client.resume_guest(session.refresh_token)
        with Client(server.url, resumed_session.token, secret=resumed_session.secret) as guest:
            guest.submit("b", session.player, 3)
            assert guest.entry("b", session.player).name == "NeonOtter"
        assert anonymous_client.create_guest().player != session.player


def test_scores_are_held_approved_and_voided(client, board):
    client.patch_board(board, review_beyond=100)
    started_at = datetime.now(UTC)
    client.submit_batch(Score(board, "a/b", n, id=f"m/{n}") for n in (1, 2, 4, 500))
    assert [(submission["player"], submission["id"]) for submission in client.held(board)] == [
        ("a/b", "m/500")
    ]
    client.approve(board, "a/b", "m/500")
    client.void(board, "a/b", "m/1")
    assert client.entry(board, "a/b").score == 506
    void_filter = {
        "start": started_at,
        "end": started_at + timedelta(hours=1),
        "player": "a/b",
        "min": 2,
        "max": "4",
    }
    assert client.void_matching(board, **void_filter, dry_run=True) == 2
    assert client.entry(board, "a/b").score == 506
    assert client.void_matching(board, **void_filter) == 2
    assert client.entry(board, "a/b").score == 500


def test_bulk_void_rejects_none_filter_and_can_be_undone(client, board):
    client.submit_batch(Score(board, player, 5) for player in ("a", "b"))
    for options in ({}, {"player": None}, {"player": None, "min": 1}):
        with pytest.raises(ToprankError, match="invalid"):
            client.void_matching(board, **options)
    void = client.bulk_void(board, all=True)
    assert (void["voided"], client.top(board).total) == (2, 0)
    assert (client.undo_void(board, void["id"]), client.top(board).total) == ({"restored": 2}, 2)


def test_void_and_approve_check_version_precondition(client, board):
    client.patch_board(board, review_beyond=100, confirm=True)
    for version, score in [(1, 90), (2, 200), (3, 9999)]:
        client.submit(board, "a", score, id="m", version=version)
    with pytest.raises(ToprankError, match="submission_changed"):
        client.approve(board, "a", "m", version=2, status="held")
    assert client.void(board, "a", "m", version=3, status="held")["status"] == "voided"
    assert client.submit_batch([Score(board, "a", 95, id="m", version=4)]).voided == 1
    (submission,) = client.history(board, "a")
    assert [(earlier.score, earlier.replaced_by) for earlier in submission.earlier_versions] == [(90, 4)]


def test_player_is_banned_unbanned_exported_and_erased(client, board):
    player = f"{board}/cheat"
    client.submit(board, player, 9)
    client.ban(player)
    assert client.is_banned(player) and player in client.bans() and client.top(board).total == 0
    assert next(client.audit())["player"] == player
    client.unban(player)
    assert not client.is_banned(player) and player not in client.bans() and client.top(board).total == 1
    assert client.export_player(player)["boards"][0]["submissions"][0]["score"] == 9
    client.erase_player(player)
    assert list(client.history(board, player)) == []


def test_refusals_lists_refused_scores(client, board):
    client.put_board(board, decimals=1, max_score=10)
    assert client.refusals(board, "ana") == []
    with pytest.raises(ToprankError, match="out_of_bounds"):
        client.submit(board, "ana", "10.1", id="m1")
    wait_until(lambda: client.refusals(board, "ana"), "the refusal", 20)
    (refusal,) = client.refusals(board, "ana")
    assert (refusal.id, refusal.score, refusal.code) == ("m1", Decimal("10.1"), "out_of_bounds")
