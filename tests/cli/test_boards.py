import os
import secrets
import signal
import subprocess
import sys
from decimal import Decimal

import pytest
from click.testing import CliRunner

from stack.ports import HOST, find_free_port
from toprank.cli import main
from toprank.cli.boards import format_score
from toprank.cli.connect import escape_control_characters
from toprank.client import Score


@pytest.fixture
def board(client):
    name = f"laps-{secrets.token_hex(4)}"
    client.put_board(
        name,
        title="[red]Laps",
        order="asc",
        decimals=3,
        format="time",
        segments=["region"],
        windows=["all", "daily"],
    )
    client.submit_batch(
        Score(name, f"{name}.{n}", f"{83 + n}.456", segments={"region": f"R{n % 2}"}) for n in range(6)
    )
    return name


@pytest.fixture
def run_cli(server):
    env = {"TOPRANK_URL": server.url, "TOPRANK_KEY": server.key}
    return lambda *arguments: CliRunner().invoke(main, arguments, env=env, catch_exceptions=False)


def parse_table_rows(result):
    return [line.split() for line in result.stdout.splitlines()[3:]]


def test_top_shows_the_requested_view(run_cli, board):
    assert parse_table_rows(run_cli("top", board, "--limit", "1")) == [["1", f"{board}.0", "1:23.456", "R0"]]
    assert [row[1][-1] for row in parse_table_rows(run_cli("top", board, "--segment", "region:R1"))] == [
        "1",
        "3",
        "5",
    ]
    assert [
        row[0] for row in parse_table_rows(run_cli("top", board, "--around", f"{board}.3", "--limit", "3"))
    ] == [
        "3",
        "4",
        "5",
    ]
    assert "No scores yet" in run_cli("top", board, "--window", "daily", "--period", "2020-01-01").stdout


def test_markup_and_control_characters_are_escaped(run_cli, client, board):
    client.submit(board, "[bold]x[/] :fire:", 1, name="[/oops]\u202egnp")
    output = run_cli("top", board).stdout
    assert "[red]Laps" in output and "[bold]x[/] :fire:" in output and "[/oops]\\u202egnp" in output
    assert escape_control_characters("\x1b[2J\x9b\n") == "\\x1b[2J\\x9b\\n"


@pytest.mark.parametrize(
    ("score", "decimals", "expected_text"),
    [
        ("59.9", 3, "0:59.900"),
        ("3600", 0, "1:00:00"),
        ("-61.5", 1, "-1:01.5"),
        ("1e-18", 18, "0:00.000000000000000001"),
    ],
)
def test_time_scores_are_formatted_as_durations(score, decimals, expected_text):
    assert format_score(Decimal(score), {"format": "time", "decimals": decimals}) == expected_text


def test_boards_lists_each_board_with_its_rules(run_cli, board):
    rows = [line.split() for line in run_cli("boards").stdout.splitlines()]
    assert [board, "[red]Laps", "best", "asc", "all,", "daily", "region"] in rows


def test_failure_prints_a_single_error_line(run_cli):
    for arguments, cause in [
        (["top", "absent"], "'absent'"),
        (["boards", "--key", "hunter2"], "TOPRANK_KEY"),
        (["boards", "--url", f"http://{HOST}:{find_free_port()}"], "toprank serve"),
    ]:
        result = run_cli(*arguments)
        (line,) = result.stderr.splitlines()
        assert result.exit_code == 1 and cause in line and "hunter2" not in line


@pytest.mark.parametrize("is_terminal", [True, False])
def test_watch_shows_changes_until_ctrl_c(server, client, board, is_terminal):
    read_fd, write_fd = os.openpty() if is_terminal else os.pipe()
    command = [sys.executable, "-m", "toprank", "top", board, "--watch"]
    env = {"TOPRANK_URL": server.url, "TOPRANK_KEY": server.key, "TERM": "xterm"}
    with (
        os.fdopen(read_fd, "rb", 0) as output_stream,
        subprocess.Popen(command, stdout=write_fd, env=env) as watcher,
    ):
        os.close(write_fd)

        def read_until(text):
            output = b""
            while text not in output:
                output += (chunk := output_stream.read(4096))
                assert chunk
            return output

        try:
            read_until(b"1:28.456")
            client.submit(board, "newcomer", "61.5")
            has_erase_sequence = b"\x1b[2K" in read_until(b"1:01.500")
            assert has_erase_sequence == is_terminal
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.wait(20) == 0


def test_watch_rejects_a_past_period(run_cli, board):
    result = run_cli("top", board, "--watch", "--period", "previous")
    assert result.exit_code == 2 and "current period" in result.stderr
