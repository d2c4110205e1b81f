"""The `not_ranked` problem of a banned player."""

import pytest

from toprank.store.driver import StoreUnavailableError


@pytest.mark.parametrize("path", ["players/A", "players/A/around"])
async def test_not_ranked_reveals_a_ban_only_to_an_admin_of_the_board(embedded, path):
    async def get_detail(key):
        return (await embedded.with_key(key).read(path, expect="not_ranked"))["detail"]

    await embedded.put_board(public=True)
    default_detail = await get_detail(embedded.key)
    assert "banned" not in default_detail
    await embedded.submit("A", 1)
    token = (await embedded.create_session("A"))["token"]
    await embedded.call("PUT", "/v1/players/A/ban")

    for key in (embedded.key, (await embedded.create_key("admin", boards=["b"]))["key"]):
        assert "'A' is banned" in await get_detail(key)
    other_keys = [
        await embedded.create_key("admin", boards=["other"]),
        await embedded.create_key("server"),
        await embedded.create_key("reader"),
    ]
    for key in (None, token, *(created["key"] for created in other_keys)):
        assert await get_detail(key) == default_detail


async def test_a_store_outage_does_not_turn_not_ranked_into_a_503(embedded, monkeypatch):
    async def raise_store_error(*_):
        raise StoreUnavailableError("connection refused")

    await embedded.put_board()
    monkeypatch.setattr(embedded.engine.records, "get_ban", raise_store_error)
    await embedded.read("players/A", expect="not_ranked")


async def test_a_profile_and_a_history_show_a_ban_only_to_an_admin(embedded):
    await embedded.put_board()
    await embedded.call("PUT", "/v1/players/A/ban")
    server = embedded.with_key((await embedded.create_key("server"))["key"])
    for path in ("/v1/players/A", "/v1/boards/b/players/A/history"):
        assert [(await api.call("GET", path)).get("banned") for api in (embedded, server)] == [True, None]
