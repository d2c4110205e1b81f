"""A dice game whose server decides every score, and awards a prize when a week ends."""

import os
import random
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from standardwebhooks import Webhook, WebhookVerificationError

from toprank.client import AsyncClient, Score, ToprankError

BOARD = "dice"
GAME_URL = os.environ.get("GAME_URL", "http://127.0.0.1:8000")
WEBHOOK_SECRET = os.environ["WEBHOOK_SECRET"]

toprank = AsyncClient(os.environ.get("TOPRANK_URL", "http://127.0.0.1:8080"), os.environ["TOPRANK_KEY"])
winners_by_webhook_id: dict[str, str] = {}
"""The `webhook-id` key deduplicates a webhook that is delivered twice. A real game persists this."""


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with toprank:
        webhook = {"url": f"{GAME_URL}/period-closed", "secret": WEBHOOK_SECRET}
        await toprank.put_board(BOARD, operator="sum", windows=["weekly", "all"], webhook=webhook)
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(ToprankError)
async def handle_toprank_error(_: Request, error: ToprankError) -> JSONResponse:
    return JSONResponse({"detail": error.detail}, 422 if error.code == "invalid" else 502)


@app.post("/join")
async def join_game(name: Annotated[str, Body(embed=True)]) -> dict[str, str]:
    """With the token, the player's device reads and watches ranks directly from toprank."""
    player = secrets.token_hex(8)  # A real game gets this id from its own login.
    await toprank.set_profile(player, name=name)
    session = await toprank.open_session(player)
    return {"player": player, "token": session.token}


@app.post("/matches/{match}")
async def play_match(
    match: str, players: Annotated[list[str], Body(embed=True, max_length=8)]
) -> dict[str, int]:
    """The match id is the submission id of each score, so a match that is reported twice counts once."""
    rolls = {player: random.Random(f"{WEBHOOK_SECRET} {match} {player}").randint(1, 6) for player in players}
    receipt = await toprank.submit_batch(Score(BOARD, player, roll, match) for player, roll in rolls.items())
    if receipt.rejected:
        raise HTTPException(422, [item.detail for item in receipt.rejected])
    return rolls


@app.post("/period-closed", status_code=204)
async def handle_period_closed(request: Request) -> None:
    try:
        event: Any = Webhook(WEBHOOK_SECRET).verify(await request.body(), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401, "the webhook signature is invalid") from None
    if entries := event["data"]["entries"]:
        winners_by_webhook_id.setdefault(request.headers["webhook-id"], entries[0]["player"])


@app.get("/winners")
async def list_winners() -> list[str]:
    return list(winners_by_webhook_id.values())
