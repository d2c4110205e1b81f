import asyncio
import secrets
import socket
import threading
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from stack import Toprank
from tests.faults.workload import Workload
from tests.harness import DAY, Server
from toprank.cli import main
from toprank.client import Client

EDGE_CASE_IDS = [
    "=1+1",
    "'=a",
    "''-b",
    "'c",
    "-7",
    "007",
    " pad ",
    'a,"b";c',
    "e\u0301",
    "a\u2028b",
    "Total",
    "1e5",
]


def run_cli(server, *arguments, key=None, stdin=None, exit_code=0):
    url, server_key = (server.url, server.key) if server else (None, None)
    env = {"TOPRANK_URL": url, "TOPRANK_KEY": key or server_key, "TOPRANK_STORE": None, "TOPRANK_DATA": None}
    result = CliRunner().invoke(main, list(map(str, arguments)), stdin, env, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


def call_api(server, method, path, body=None, key=None):
    with Client(server.url, key or server.key) as client:
        response = client._http.request(method, path, json=body)
    assert response.is_success, response.text
    return response.json() if response.content else None


@contextmanager
def serve_raw_response(response):
    """Runs a server that sends `response` and closes the connection. Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def send_response():
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(response)

        threading.Thread(target=send_response, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("export_format", ["csv", "jsonl"])
def test_export_then_import_gives_the_same_board(server, export_format):
    source_board, target_board = (f"export-{secrets.token_hex(4)}" for _ in range(2))
    tiebreakers = [{"name": "score", "order": "asc", "decimals": 3}, {"name": "laps"}]
    for board in (source_board, target_board):
        definition = {
            "decimals": 8,
            "ties": "shared",
            "tiebreakers": tiebreakers,
            "segments": ["name", "team"],
        }
        call_api(server, "PUT", f"/v1/boards/{board}", definition)
    scores = [
        {
            "board": source_board,
            "player": text,
            "score": ["-0.00000001", "92233720368.54775807", 0][n % 3],
            "tiebreakers": ["1.234", -(n % 2)],
            "segments": {"name": text, "team": "x"} if n % 4 else {},
            "metadata": {"n": n},
            "name": text if n % 5 else None,
        }
        for n, text in enumerate(EDGE_CASE_IDS)
    ]
    assert call_api(server, "POST", "/v1/scores", {"scores": scores})["accepted"] == len(EDGE_CASE_IDS)
    text = run_cli(server, "export", source_board, "--format", export_format)
    assert text.count("\n") == len(EDGE_CASE_IDS) + (export_format == "csv")
    run_cli(server, "import", target_board, "-", stdin=text)
    assert run_cli(server, "export", target_board, "--format", export_format) == text
    assert run_cli(server, "export", source_board, "--format", export_format, "--top", 1).count("\n") == 2 + (
        export_format == "csv"
    )


def test_truncated_response_fails_and_leaves_no_backup_file(tmp_path):
    truncated_response = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nrank\n\r\n"
    for command in (["export", "b"], ["backup", tmp_path / "backup"]):
        with serve_raw_response(truncated_response) as url:
            assert "no complete response" in run_cli(None, *command, "--url", url, exit_code=1)
    with serve_raw_response(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi") as url:
        assert "corrupt" in run_cli(None, "backup", tmp_path / "backup", "--url", url, exit_code=1)
    assert list(tmp_path.iterdir()) == []


def test_backup_is_private_audited_and_requires_an_unrestricted_admin_key(server, tmp_path):
    file = tmp_path / "backup"
    for restricted_key in ({"role": "server"}, {"role": "admin", "boards": ["a"]}):
        key = call_api(server, "POST", "/v1/keys", restricted_key)["key"]
        assert "admin key with no `boards`" in run_cli(server, "backup", file, key=key, exit_code=1)
    run_cli(server, "backup", file)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "'action': 'backup'" in str(call_api(server, "GET", "/v1/audit?limit=1"))
    assert "already exists" in run_cli(server, "backup", file, exit_code=1)
    run_cli(server, "backup", file, "--force")
    assert list(tmp_path.iterdir()) == [file]
    assert "No such file" in run_cli(server, "backup", tmp_path / "no" / "backup", exit_code=1)
    assert "another toprank server" in run_cli(None, "restore", file, "--data", server.data, exit_code=1)
    assert "choose one" in run_cli(None, "restore", file, "--data", tmp_path, "--store", "x", exit_code=2)


async def test_backup_under_load_round_trips_through_postgres(postgres, redis, tmp_path):
    def read_state(server):
        assert run_cli(server, "verify", key=key) == "b: clean\n"
        return {
            "all": run_cli(server, "export", "b", "--format", "jsonl", key=key),
            "era": run_cli(server, "export", "b", "--window", "era", key=key),
            "history": [
                call_api(server, "GET", f"/v1/boards/b/players/p{n}/history", key=key) for n in range(20)
            ],
            "player": call_api(server, "GET", "/v1/players/p1/export", key=key),
            "friends": call_api(server, "GET", "/v1/boards/b/players/p1/friends", key=token),
        }

    def run_round_trip():
        url = postgres.create_database()
        run_cli(None, "restore", tmp_path / "first", "--store", url)
        with Toprank(args=["--store", url, "--index", redis.url]) as cluster:
            postgres_state = read_state(cluster)
            run_cli(cluster, "backup", tmp_path / "second", key=key)
        run_cli(None, "restore", tmp_path / "second", "--data", tmp_path / "data")
        with Toprank(tmp_path / "data") as embedded:
            return postgres_state, read_state(embedded)

    with Toprank() as original:
        key = call_api(original, "POST", "/v1/keys", {"role": "admin"})["key"]
        token = call_api(original, "POST", "/v1/players/p1/sessions", {}, key)["token"]
        call_api(original, "PUT", "/v1/players/p1", {"name": "Ana", "metadata": {"level": 3}})
        call_api(original, "PUT", "/v1/players/p1/friends", {"friends": ["p2"]})
        async with Workload([original], shards=2) as workload:
            min_totals = workload.acknowledged_totals.copy()
            await asyncio.to_thread(run_cli, original, "backup", tmp_path / "first")
            max_totals = workload.sent_totals.copy()
    postgres_state, sqlite_state = await asyncio.to_thread(run_round_trip)
    assert postgres_state == sqlite_state
    rows = [line.split(",") for line in sqlite_state["era"].splitlines()[1:]]
    assert len(rows) == len(workload.players)
    assert all(min_totals[player] <= int(score) <= max_totals[player] for _, player, score, *_ in rows)
    assert {entry.get("name") for entry in sqlite_state["friends"]["entries"]} == {"Ana", None}


async def test_restored_copy_on_the_same_redis_keeps_webhook_ids_and_separate_ranks(make_settings, tmp_path):
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        webhook = {
            "url": f"http://127.0.0.1:{unlistening_socket.getsockname()[1]}/",
            "secret": "whsec_" + "a" * 32,
        }
        async with Server(make_settings("postgres+redis")) as original:
            await original.put_board(windows=["all", "daily"], webhook=webhook)
            await original.submit("ana", 1)
            await original.advance_time(DAY)
            (tmp_path / "backup").write_bytes((await original.send("POST", "/v1/backup")).content)
            settings = make_settings("sqlite+redis")
            await asyncio.to_thread(run_cli, None, "restore", tmp_path / "backup", "--data", settings["data"])
            async with Server(settings, original.clock) as copy:
                await original.submit("bo", 2)
                await copy.submit("cy", 3)
                assert await original.get_top_rows() == [(1, "bo", 2), (2, "ana", 1)]
                assert await copy.get_top_rows() == [(1, "cy", 3), (2, "ana", 1)]
                (original_delivery,), (restored_delivery,) = [
                    (await server.read("webhooks"))["deliveries"] for server in (original, copy)
                ]
                assert (restored_delivery["id"], restored_delivery["status"]) == (
                    original_delivery["id"],
                    "pending",
                )
