from base64 import b64encode
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from standardwebhooks import Webhook

from stack.service import wait_until
from toprank.client import Client


@pytest.fixture
def game(create_example, server, client):
    game = create_example("game-server", "game:app")
    secret = "whsec_" + b64encode(b"the secret of the dice game").decode()
    game.env.update(TOPRANK_URL=server.url, TOPRANK_KEY=server.key, GAME_URL=game.url, WEBHOOK_SECRET=secret)
    with game, httpx.Client(base_url=game.url) as http:
        yield http
    client.delete_board("dice")


def test_repeated_match_and_resent_webhook_count_once(game, server, client):
    sessions = [game.post("/join", json={"name": name}).json() for name in ("NeonOtter", "RustyYeti")]
    match = {"players": [session["player"] for session in sessions]}
    rolls = game.post("/matches/m1", json=match).json()
    assert game.post("/matches/m1", json=match).json() == rolls
    with Client(server.url, sessions[0]["token"]) as player_client:
        entries = player_client.top("dice", window="all").entries
    assert {entry.player: entry.score for entry in entries} == rolls
    assert {entry.name for entry in entries} == {"NeonOtter", "RustyYeti"}

    now = datetime.now(UTC)
    cup_window = {"name": "cup", "start": now - timedelta(hours=1), "end": now + timedelta(seconds=4)}
    client.patch_board("dice", windows=["weekly", "all", {**cup_window, "grace_seconds": 0}])

    def list_delivered_ids():
        return [delivery["id"] for delivery in client.deliveries("dice") if delivery["status"] == "delivered"]

    wait_until(list_delivered_ids, "the webhook", 60)
    assert client.resend("dice", list_delivered_ids()[0])["status"] == "pending"
    wait_until(list_delivered_ids, "the resent webhook", 60)
    assert game.get("/winners").json() == [entries[0].player]


def test_webhook_with_invalid_signature_is_rejected(game):
    body, now = '{"data": {"entries": [{"player": "cheat"}]}}', datetime.now(UTC)
    headers = {"webhook-id": "m", "webhook-timestamp": str(int(now.timestamp()))}
    for signature in (Webhook(b64encode(b"another").decode()).sign("m", now, body), "nonsense", ""):
        response = game.post(
            "/period-closed", content=body, headers={**headers, "webhook-signature": signature}
        )
        assert response.status_code == 401
    assert game.get("/winners").json() == []
