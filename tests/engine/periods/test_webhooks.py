"""Retries, throttling and proxies, as the Standard Webhooks specification recommends."""

import json
import os
import ssl
from contextlib import suppress
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from stack import get_certificates
from stack.ports import HOST
from tests.harness import DAY, HOUR
from tests.polling import wait_until
from toprank.rules.times import SECOND, to_datetime


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.events.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["data"])
        self.send_response(self.server.status)
        if self.server.retry_after is not None:
            self.send_header("retry-after", self.server.retry_after)
        self.end_headers()

    def do_CONNECT(self):
        """Acts as the proxy, and then as the TLS receiver at the other end of the tunnel."""
        self.server.tunnels.append(self.path)
        self.send_response(200)
        self.end_headers()
        _, certificate, key = get_certificates()
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(certificate, key)
        with suppress(OSError), context.wrap_socket(self.connection.dup(), server_side=True) as connection:
            Handler(connection, self.client_address, self.server)

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(monkeypatch):
    """Responds with its `status` and `retry_after`, and records the `events` that it receives."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        server.status, server.retry_after, server.events, server.tunnels = 200, None, [], []
        server.url = f"http://{HOST}:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def create_board(api, url, board="b"):
    await api.put_board(board, windows=["hourly"], grace_seconds=0, webhook={"url": url, "secret": "secret"})


async def advance_and_deliver(api, seconds):
    """Advances the clock, and returns once every delivery that is then due has been processed."""

    async def is_idle():
        await api.engine.webhooks.send_due_deliveries()
        due_deliveries = await api.engine.store.read().list_due_deliveries(api.clock.now())
        return not due_deliveries and not api.engine.webhooks._sending_board_ids

    await api.advance_time(seconds)
    await wait_until(is_idle)


async def close_period(api, score=1):
    await api.submit("ana", score)
    await advance_and_deliver(api, HOUR)


async def list_deliveries(api):
    """Oldest first."""
    return (await api.read("webhooks"))["deliveries"][::-1]


async def get_statuses(api):
    return [delivery["status"] for delivery in await list_deliveries(api)]


def get_scores(receiver):
    return [event["entries"][0]["score"] for event in receiver.events]


async def test_deliveries_that_fail_together_are_retried_at_different_times(embedded, receiver):
    receiver.status, board_count = 500, 24
    for index in range(board_count):
        await create_board(embedded, receiver.url, f"b{index}")
        await embedded.submit("ana", 1, f"b{index}")
    retry_counts = []
    for seconds in (HOUR, 0.49, 0.26, 0.25):
        await advance_and_deliver(embedded, seconds)
        retry_counts.append(len(receiver.events) - board_count)
    assert retry_counts[:2] == [0, 0]
    assert 0 < retry_counts[2] < retry_counts[3] == board_count  # Fails by chance once in 8 million runs.


@pytest.mark.parametrize(
    ("status", "retry_after", "expected_seconds"),
    [
        (503, "120", 120),
        (429, "120", 120),
        (503, "{http_date}", 120),
        (503, "{asctime}", 120),
        pytest.param(503, "9" * 5000, DAY, id="capped"),
        (503, "Fri, 31 Dec 9999 23:59:59 GMT", DAY),
        (429, None, 5),
        (502, None, 5),
        (504, "soon", 5),
    ],
)
async def test_retry_waits_for_the_throttle(embedded, receiver, status, retry_after, expected_seconds):
    retry_at = to_datetime(embedded.clock.now() + (HOUR + 120) * SECOND)
    dates = {"http_date": format_datetime(retry_at, usegmt=True), "asctime": retry_at.ctime()}
    receiver.status, receiver.retry_after = status, retry_after and retry_after.format(**dates)
    await create_board(embedded, receiver.url)
    await close_period(embedded)
    await advance_and_deliver(embedded, expected_seconds - 0.1)
    assert len(receiver.events) == 1
    await advance_and_deliver(embedded, 1.1)
    assert len(receiver.events) == 2


@pytest.mark.parametrize("retry_after", ["", "0", "-5", "1e9", "\xb2", "Sun, 06 Nov 1994 08:49:37 GMT"])
async def test_invalid_or_past_retry_after_does_not_change_the_backoff(embedded, receiver, retry_after):
    receiver.status, receiver.retry_after = 503, retry_after
    await create_board(embedded, receiver.url)
    await close_period(embedded)
    assert len(receiver.events) == 1
    await advance_and_deliver(embedded, 1)
    assert len(receiver.events) == 2


async def test_retry_after_also_delays_later_periods_across_a_restart(api, receiver):
    receiver.status, receiver.retry_after = 429, str(2 * HOUR)
    await create_board(api, receiver.url)
    await close_period(api, score=1)
    await api.restart()
    receiver.status = 200  # Retry-After on a success is ignored.
    await close_period(api, score=2)
    assert [delivery["tries"] for delivery in await list_deliveries(api)] == [1, 0]
    await advance_and_deliver(api, HOUR + 1)
    assert get_scores(receiver) == [1, 1, 2]
    assert await get_statuses(api) == ["delivered", "delivered"]


@pytest.mark.parametrize("enabled_by", ["resend", "new_url"])
async def test_status_410_disables_the_url_and_keeps_later_deliveries_pending(api, receiver, enabled_by):
    receiver.status = 410
    await create_board(api, receiver.url)
    await close_period(api, score=1)
    await api.restart()
    await close_period(api, score=2)
    rejected, pending = await list_deliveries(api)
    assert (rejected["status"], rejected["tries"], rejected["error"]) == ("failed", 1, "status 410")
    assert pending["status"] == "pending"
    assert "disabled" in pending["error"]
    assert get_scores(receiver) == [1]

    receiver.status = 200
    if enabled_by == "resend":
        await api.call("POST", f"/v1/boards/b/webhooks/{rejected['id']}/resend")
    else:
        await api.call("PATCH", "/v1/boards/b", {"webhook": {"url": f"{receiver.url}/new"}})
    await advance_and_deliver(api, HOUR)
    assert get_scores(receiver) == ([1, 1, 2] if enabled_by == "resend" else [1, 2])
    assert await get_statuses(api) == ["delivered" if enabled_by == "resend" else "failed", "delivered"]


async def test_delivery_that_expired_while_the_url_was_disabled_can_be_resent(embedded, receiver):
    receiver.status = 410
    await create_board(embedded, receiver.url)
    for score in (1, 2):
        await close_period(embedded, score)
    await advance_and_deliver(embedded, 72 * HOUR)
    assert await get_statuses(embedded) == ["failed", "failed"]
    receiver.status = 200
    await embedded.call("POST", f"/v1/boards/b/webhooks/{(await list_deliveries(embedded))[1]['id']}/resend")
    await advance_and_deliver(embedded, 0)
    assert get_scores(receiver) == [1, 2]
    assert embedded.engine.webhooks.abandoned_count == 2


async def test_status_410_does_not_disable_another_board(embedded, receiver):
    for board in ("b", "other"):
        await create_board(embedded, receiver.url, board)
    receiver.status = 410
    await close_period(embedded)
    await embedded.submit("ana", 1, "other")
    await advance_and_deliver(embedded, HOUR)
    assert [event["board"] for event in receiver.events] == ["b", "other"]


async def test_https_proxy_is_used(embedded, receiver, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", receiver.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(get_certificates().authority))
    await create_board(embedded, receiver.url.replace("http", "https"))
    await close_period(embedded)
    assert receiver.tunnels == [f"{HOST}:{receiver.server_port}"]
    assert await get_statuses(embedded) == ["delivered"]


async def test_no_proxy_bypasses_the_proxy(embedded, receiver, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", receiver.url)
    monkeypatch.setenv("NO_PROXY", HOST)
    await create_board(embedded, receiver.url.replace("http", "https"))
    await close_period(embedded)
    assert receiver.tunnels == []
    assert [delivery["tries"] for delivery in await list_deliveries(embedded)] == [1]


@pytest.mark.parametrize("proxy", ["ftp://user:hunter2@{host}:{port}", "http://user:hunter2@{host}:port"])
async def test_invalid_proxy_is_recorded_as_a_delivery_failure(
    embedded, receiver, monkeypatch, caplog, proxy
):
    monkeypatch.setenv("HTTP_PROXY", proxy.format(host=HOST, port=receiver.server_port))
    await create_board(embedded, receiver.url)
    await close_period(embedded)
    (delivery,) = await list_deliveries(embedded)
    assert (delivery["status"], delivery["tries"]) == ("pending", 1)
    assert "HTTP_PROXY" in delivery["error"]
    assert "hunter2" not in caplog.text
    assert receiver.events == []
