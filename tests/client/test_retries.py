import hashlib
import hmac
import json
from types import SimpleNamespace

import httpx
import pytest

from stack.ports import HOST, find_free_port
from toprank.client import AsyncClient, Client, Score, ToprankError, clients


def drop_response(request):
    request.forward()


def build_error_fault(status, code, retry_after="0"):
    return lambda _: httpx.Response(
        status, json={"code": code, "detail": "not now"}, headers={"Retry-After": retry_after}
    )


def reject_second_item(request):
    scores = json.loads(request.body)["scores"]
    receipt = request.forward(json.dumps({"scores": scores[:1] + scores[2:]})).json()
    shifted_rejections = [{**item, "index": item["index"] + 1} for item in receipt["rejected"]]
    rejected = [{"index": 1, "code": "store_unavailable", "detail": "not now"}, *shifted_rejections]
    return httpx.Response(200, json={**receipt, "rejected": rejected})


@pytest.fixture
def retry_delays(monkeypatch):
    retry_delays = []
    monkeypatch.setattr(clients, "time", SimpleNamespace(sleep=retry_delays.append))
    return retry_delays


@pytest.fixture
def proxied_client(proxy, server, retry_delays):
    with Client(proxy.url, server.key, retries=3) as client:
        yield client


def test_retry_after_lost_response_counts_score_once(proxy, proxied_client, board):
    proxy.faults = [drop_response, drop_response]
    receipt = proxied_client.submit(board, "ana", 10)
    assert (receipt.status, receipt.standings["all"].score) == ("duplicate", 10)


async def test_async_client_retries_after_lost_response(proxy, server, board):
    proxy.faults = [drop_response]
    async with AsyncClient(proxy.url, server.key) as client:
        receipt = await client.submit_batch([Score(board, "ana", 10)])
        assert (receipt.duplicates, (await client.entry(board, "ana")).score) == (1, 10)


def test_retry_delays_grow_and_include_retry_after(proxy, proxied_client, board, retry_delays):
    proxy.faults = [
        build_error_fault(503, "overloaded"),
        build_error_fault(429, "rate_limited", "7"),
        build_error_fault(503, "overloaded"),
    ]
    assert proxied_client.top(board).total == 0
    assert retry_delays[0] <= 0.25 and 7 < retry_delays[1] <= 7.5 and 0.5 <= retry_delays[2] <= 1


def test_error_is_raised_after_max_retries(proxy, proxied_client, board):
    proxy.faults = [build_error_fault(503, "overloaded")] * 9
    with pytest.raises(ToprankError) as raised:
        proxied_client.top(board)
    assert (raised.value.status, raised.value.code, len(proxy.requests)) == (503, "overloaded", 4)


def test_retry_after_above_max_delay_is_raised_without_retry(proxy, proxied_client, board, retry_delays):
    proxy.faults = [build_error_fault(429, "rate_limited", "3600")]
    with pytest.raises(ToprankError) as raised:
        proxied_client.submit(board, "ana", 1)
    assert (raised.value.retry_after_seconds, retry_delays) == (3600, [])


@pytest.mark.parametrize("fault", [drop_response, build_error_fault(503, "store_unavailable")])
def test_non_idempotent_post_is_not_retried(proxy, proxied_client, fault):
    proxy.faults = [fault]
    with pytest.raises(ToprankError):
        proxied_client.create_key("reader", "once")
    assert len(proxy.requests) == 1


def test_batch_retries_only_transiently_rejected_items(proxy, proxied_client, board):
    proxy.faults = [reject_second_item]
    receipt = proxied_client.submit_batch(
        [Score(board, "a", 1), Score(board, "b", 2), Score(board, "c", "0.5")]
    )
    assert (receipt.accepted, [(item.index, item.code) for item in receipt.rejected]) == (2, [(2, "invalid")])
    first_batch, second_batch = (json.loads(request.body)["scores"] for request in proxy.requests)
    assert second_batch == [first_batch[1]]


def test_html_response_raises_toprank_error(proxy, proxied_client, board):
    proxy.faults = [
        lambda _: httpx.Response(200, text="<html>"),
        lambda _: httpx.Response(404, text="<html>"),
    ]
    for status in (200, 404):
        with pytest.raises(ToprankError) as raised:
            proxied_client.top(board)
        assert (raised.value.status, raised.value.code) == (status, "bad_reply")


def test_unknown_response_fields_are_ignored(proxy, proxied_client, board):
    proxy.faults = [lambda request: httpx.Response(200, json={**request.forward().json(), "new": 1})]
    assert proxied_client.top(board).board == board


def test_unreachable_error_does_not_leak_url_password(retry_delays):
    with (
        Client(f"http://me:hunter2@{HOST}:{find_free_port()}") as client,
        pytest.raises(ToprankError) as raised,
    ):
        client.top("arcade")
    assert (raised.value.status, raised.value.code, len(retry_delays)) == (None, "unreachable", 4)
    assert "hunter2" not in str(raised.value)


def test_signature_covers_board_and_body(proxy, server, board):
    with Client(proxy.url, server.key, secret="s3cret") as client:
        client.submit(board, "änä", 1)
    (request,) = proxy.requests
    expected_signature = hmac.new(b"s3cret", f"{board}\n".encode() + request.body, hashlib.sha256)
    assert request.headers["Toprank-Signature"] == expected_signature.hexdigest()


async def test_tls_failure_after_handshake_raises_toprank_error(mutual_tls_url):
    async with AsyncClient(mutual_tls_url, retries=0) as client:
        with pytest.raises(ToprankError, match="CERTIFICATE_REQUIRED"):
            await client.top("b")
