"""A real browser and server. Every test fails on a script error or a Content-Security-Policy violation."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect, sync_playwright

from stack import Toprank
from stack.programs import require_program
from toprank.client import Client

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]

expect.set_options(timeout=15_000)


# Playwright keeps an event loop running in this thread, so it must stop before any async test starts.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def expected_errors():
    """Regular expressions for the browser console errors that the test causes on purpose."""
    return []


@pytest.fixture
def page(browser, expected_errors):
    errors = []
    with browser.new_context(locale="en-US", timezone_id="UTC") as context:
        context.on("console", lambda message: message.type == "error" and errors.append(message.text))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        yield context.new_page()
    assert [text for text in errors if not any(re.search(pattern, text) for pattern in expected_errors)] == []


@pytest.fixture(scope="session")
def guest_server():
    with Toprank(args=["--guests"]) as server:
        yield server


@pytest.fixture
def admin(guest_server):
    """An admin client of `guest_server`, after all boards have been deleted."""
    with Client(guest_server.url, guest_server.key) as client:
        for board in list(client.boards()):
            client.delete_board(board["name"])
        yield client


@pytest.fixture
def site_url(tmp_path):
    """Serves `tmp_path` from another origin, like a site that embeds a board."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
