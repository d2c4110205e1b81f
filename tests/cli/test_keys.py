import pytest
from click.testing import CliRunner

from stack import Toprank
from stack.service import wait_until
from toprank.cli import main
from toprank.client import Client, ToprankError


def run_keys_command(*arguments, server=None):
    env = {
        "TOPRANK_URL": server and server.url,
        "TOPRANK_KEY": server and server.key,
        "TOPRANK_STORE": None,
        "TOPRANK_DATA": None,
    }
    return CliRunner().invoke(main, ["keys", *map(str, arguments)], env=env, catch_exceptions=False)


def is_recovered_key_accepted(server, key):
    with Client(server.url, key) as client:
        try:
            return "recovered" in [key_info["name"] for key_info in client.keys()]  # noqa: SIM118
        except ToprankError:
            return False


def get_error_line(result):
    (line,) = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (1, "")
    return line


def test_key_is_created_listed_and_revoked(server):
    name = "[red]" + "x" * 100
    create_result = run_keys_command(
        "create", "--role=reader", "--name", name, "--board=level-*", "--board=cup", server=server
    )
    key, listing = create_result.stdout.strip(), run_keys_command(server=server).stdout
    assert (
        listing == run_keys_command("list", server=server).stdout
        and key not in listing + create_result.stderr
    )
    (row,) = [line.split() for line in listing.splitlines() if name in line]
    assert row[1:5] == ["reader", name, "level-*", "cup"] and row[0] in create_result.stderr
    with Client(server.url, key) as reader:
        assert reader.request("GET", "/v1/status")
        assert run_keys_command("revoke", row[0], server=server).exit_code == 0
        with pytest.raises(ToprankError, match="unauthorized"):
            reader.request("GET", "/v1/status")
    assert row[0] in get_error_line(run_keys_command("revoke", row[0], server=server))
    assert key not in get_error_line(run_keys_command("revoke", key, server=server))


def test_recover_on_sqlite_requires_a_stopped_server():
    with Toprank() as server:
        assert "another toprank server" in get_error_line(run_keys_command("recover", "--data", server.data))
        server.stop()
        key = run_keys_command("recover", "--data", server.data).stdout.strip()
        server.start()
        assert is_recovered_key_accepted(server, key)


def test_recovered_key_on_postgres_is_accepted_by_a_running_server(postgres):
    store = postgres.create_database()
    with Toprank(args=["--store", store]) as server:
        key = run_keys_command("recover", "--store", store).stdout.strip()
        wait_until(lambda: is_recovered_key_accepted(server, key), "the key to work", 20)


def test_recover_creates_no_files_in_a_wrong_directory(tmp_path):
    for directory in (tmp_path, tmp_path / "typo"):
        assert "no toprank data" in get_error_line(run_keys_command("recover", "--data", directory))
    assert list(tmp_path.iterdir()) == []


def test_recover_rejects_a_database_that_no_server_has_used(postgres):
    store = postgres.create_database()
    for _ in range(2):
        assert "has ever run" in get_error_line(run_keys_command("recover", "--store", store))


def test_options_without_a_command_list_the_keys(server):
    result = run_keys_command("--url", server.url, "--key", server.key)
    assert (result.exit_code, result.stdout.split()[:2]) == (
        0,
        run_keys_command(server=server).stdout.split()[:2],
    )
    assert "revoke" in run_keys_command("--help").stdout
