from contextlib import closing

import httpx

from toprank.client import Client


def test_mounted_server_supports_ids_with_slash_and_live_pages(create_example):
    app = create_example("fastapi", "main:app")
    app.env["TOPRANK_ADMIN_KEY"] = key = "a-key-for-the-mounted-server"
    with app, Client(f"{app.url}/leaderboards", key) as client:
        assert httpx.get(app.url).json()["leaderboards"] == "/leaderboards/"
        client.put_board("arcade")
        with closing(client.watch_around("arcade", "clan/a%2Fb")) as pages:
            assert next(pages).entries == []
            client.submit("arcade", "clan/a%2Fb", 7)
            assert next(pages).entries[0].player == "clan/a%2Fb"
        app.restart()
        assert client.entry("arcade", "clan/a%2Fb").score == 7
