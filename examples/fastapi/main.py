"""toprank inside a FastAPI application: one process and one port."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI

from toprank.server.app import App

leaderboards = App(
    os.environ.get("TOPRANK_DATA", "./toprank-data"), admin_key=os.environ["TOPRANK_ADMIN_KEY"]
)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # FastAPI does not run the lifespan of a mounted application.
    async with leaderboards:
        yield


app = FastAPI(lifespan=lifespan)
app.mount("/leaderboards", leaderboards)


@app.get("/")
async def get_home() -> dict[str, str]:
    return {"game": "your own routes go here", "leaderboards": "/leaderboards/"}
