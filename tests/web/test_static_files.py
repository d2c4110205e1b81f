"""How the pages and modules are served."""

import threading
from contextlib import asynccontextmanager

import httpx
import pytest
import uvicorn
from fastapi import FastAPI
from playwright.sync_api import expect

from stack.ports import HOST, find_free_port
from stack.service import wait_until
from toprank.client import Client
from toprank.server.app import App

ADMIN_KEY = "the-key-of-the-mounted-server"


@pytest.fixture
def http(guest_server):
    with httpx.Client(base_url=guest_server.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize(
    "path", ["/", "/docs", "/b/any", "/toprank.js", "/toprank.d.ts", "/shared/theme.css"]
)
def test_static_file_needs_no_key_and_supports_etag(http, path):
    response = http.get(path)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "*")
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert ("frame-ancestors 'none'" in policy) == (path != "/b/any")
    conditional_response = http.get(path, headers={"if-none-match": response.headers["etag"]})
    assert (conditional_response.status_code, conditional_response.content) == (304, b"")
    assert http.get(path, headers={"if-none-match": '"older"'}).content == response.content


def test_key_in_query_is_rejected_and_not_echoed(http):
    response = http.get("/b/any?key=hunter2")
    assert response.status_code == 422 and "hunter2" not in response.text


@pytest.fixture
def mounted_url(tmp_path):
    toprank = App(tmp_path, admin_key=ADMIN_KEY)

    @asynccontextmanager
    async def lifespan(_):
        async with toprank:
            yield

    outer_app = FastAPI(lifespan=lifespan)
    outer_app.mount("/games/ranks", toprank)
    config = uvicorn.Config(outer_app, HOST, find_free_port(), ws="websockets-sansio", log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started, "the outer application", 180)
        yield f"http://{HOST}:{config.port}/games/ranks"
    finally:
        server.should_exit = True
        thread.join()


def test_pages_work_under_a_path_prefix(mounted_url, page):
    with Client(mounted_url, ADMIN_KEY) as admin:
        admin.put_board("arcade", public=True)
        admin.submit("arcade", "ana", 1)
    page.goto(f"{mounted_url}#key={ADMIN_KEY}")
    expect(page.locator("tbody bdi")).to_have_text(["ana"])
    page.get_by_role("link", name="API reference").click()
    expect(page.get_by_text("Submit a score")).to_be_visible()
    page.goto(f"{mounted_url}/b/arcade")
    expect(page.locator("[part=name]")).to_have_text(["ana"])
