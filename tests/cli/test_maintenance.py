import apsw
import pytest
from click.testing import CliRunner

from stack import Toprank
from toprank.cli import main
from toprank.client import Client, Score
from toprank.engine.replication import snapshot
from toprank.store.sqlite import FILE_NAME


@pytest.fixture
def seeded_server():
    with Toprank() as server:
        with Client(server.url, server.key) as client:
            client.put_board("empty")
            client.put_board("laps", shards=2, windows=["all", "yearly"])
            client.submit_batch(Score("laps", f"p{n}", n) for n in range(600))
        yield server


def run_cli(server, *arguments):
    env = {"TOPRANK_URL": server.url, "TOPRANK_KEY": server.key}
    result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)
    return result.exit_code, result.output.splitlines()


def test_consistent_boards_rebuild_and_verify_clean(seeded_server):
    assert run_cli(seeded_server, "rebuild") == (
        0,
        ["empty: rebuilt from 0 standings", "laps: rebuilt from 1,200 standings"],
    )
    assert run_cli(seeded_server, "verify") == (0, ["empty: clean", "laps: clean"])
    assert run_cli(seeded_server, "verify", "laps") == (0, ["laps: clean"])


def test_missing_standing_fails_verify_until_it_is_repaired(seeded_server):
    seeded_server.stop()
    database = apsw.Connection(str(seeded_server.data / FILE_NAME))
    database.execute("DELETE FROM player_rows WHERE player = 'p599' AND period >= 0")
    database.close()
    (seeded_server.data / snapshot.FILE_NAME).unlink()
    seeded_server.start()
    exit_code, lines = run_cli(seeded_server, "verify", "laps")
    assert (exit_code, lines[0]) == (1, "laps: 2 faults")
    assert "  the standing of 'p599' is wrong in yearly" in lines and "--repair" in lines[-1]
    exit_code, lines = run_cli(seeded_server, "verify", "laps", "--repair")
    assert (exit_code, lines[0]) == (0, "laps: 2 faults, repaired")
    assert run_cli(seeded_server, "verify", "laps") == (0, ["laps: clean"])
    with Client(seeded_server.url, seeded_server.key) as client:
        assert client.entry("laps", "p599").rank == 1


@pytest.mark.parametrize("command", ["verify", "rebuild"])
def test_failure_prints_a_single_error_line(server, command):
    for arguments, cause in [(["absent"], "'absent'"), (["absent", "--key", "wrong"], "TOPRANK_KEY")]:
        exit_code, (line,) = run_cli(server, command, *arguments)
        assert exit_code == 1 and cause in line
