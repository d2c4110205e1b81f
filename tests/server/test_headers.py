"""Caching, conditional requests and content codings."""

import gzip

import pytest

BOARD_PATH = "/v1/boards/b"
SCORE_BODY = b'{"player": "A", "score": 1}'


async def test_a_response_is_no_store_by_default(embedded):
    await embedded.put_board(public=True)
    await embedded.submit("A", 1)
    requests = [
        ("GET", "/v1/keys", 200),
        ("GET", "/metrics", 200),
        ("GET", f"{BOARD_PATH}/players/A/history", 200),
        ("GET", f"{BOARD_PATH}/players/A/screen", 200),
        ("GET", f"{BOARD_PATH}/export", 200),
        ("HEAD", "/v1/players/A/export", 200),
        ("POST", f"{BOARD_PATH}/verify", 200),
        ("PUT", "/v1/players/B/ban", 204),
        ("GET", f"{BOARD_PATH}/players/B", 404),
        ("GET", f"{BOARD_PATH}/top?limit=0", 422),
        ("GET", "/v1/nope", 404),
        ("GET", f"{BOARD_PATH}/scores", 405),
    ]
    for method, path, status in requests:
        response = await embedded.send(method, path)
        assert (response.status_code, response.headers.get("cache-control")) == (status, "no-store"), path


@pytest.mark.parametrize("path", [f"{BOARD_PATH}/top", f"{BOARD_PATH}/distribution"])
async def test_only_pages_of_public_boards_allow_shared_caching(embedded, path):
    await embedded.put_board()
    for public, expected in [(True, "no-cache"), (False, "private, no-cache")]:
        await embedded.call("PATCH", BOARD_PATH, {"public": public})
        page = await embedded.send("GET", path)
        revalidated = await embedded.send("GET", path, headers={"if-none-match": page.headers["etag"]})
        assert (page.status_code, revalidated.status_code) == (200, 304)
        assert page.headers["cache-control"] == revalidated.headers["cache-control"] == expected


@pytest.mark.parametrize("path", [f"{BOARD_PATH}/top", f"{BOARD_PATH}/distribution", "/toprank.js"])
async def test_if_none_match_accepts_a_wildcard_a_list_and_a_weak_etag(embedded, path):
    await embedded.put_board()
    etag = (await embedded.send("GET", path)).headers["etag"]
    for value, status in [("*", 304), (f'"old", {etag}', 304), (f"W/{etag}", 304), ('"*"', 200)]:
        response = await embedded.send("GET", path, headers={"if-none-match": value})
        assert (response.status_code, response.headers["etag"]) == (status, etag), value


async def test_a_wildcard_does_not_hide_an_error(embedded):
    await embedded.put_board()
    headers = {"if-none-match": "*"}
    await embedded.with_key(None).read("top", headers=headers, expect="unauthorized")
    await embedded.read("top", "missing", headers=headers, expect="board_not_found")


async def test_a_compressed_body_is_a_415(embedded):
    await embedded.put_board()
    headers = {"content-encoding": "gzip"}
    response = await embedded.send("POST", f"{BOARD_PATH}/scores", gzip.compress(SCORE_BODY), headers)
    assert (response.status_code, response.json()["code"]) == (415, "unsupported_encoding")
    assert "'gzip'" in response.json()["detail"]
    assert response.headers["accept-encoding"] == "identity"
    await embedded.call("POST", f"{BOARD_PATH}/scores", SCORE_BODY, headers={"content-encoding": "Identity"})
    await embedded.call("PUT", "/v1/players/A/ban", headers=headers)  # It has no body to decode.
