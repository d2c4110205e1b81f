import secrets
import shlex

import pytest
from click.testing import CliRunner

from toprank.cli import main


@pytest.fixture
def board():
    return f"import-{secrets.token_hex(4)}"


@pytest.fixture
def run_import(server, board):
    def run_import(content, *options, source="-", suffix="", exit_code=0):
        env = {"TOPRANK_URL": server.url, "TOPRANK_KEY": server.key}
        result = CliRunner().invoke(
            main, ["import", board + suffix, source, *options], content, env, catch_exceptions=False
        )
        assert result.exit_code == exit_code, result.output
        return result.output

    return run_import


@pytest.fixture
def get_ranking(client, board):
    return lambda suffix="", **view: [
        (entry.player, entry.score, *entry.tiebreakers) for entry in client.entries(board + suffix, **view)
    ]


@pytest.fixture
def import_with_create(run_import):
    """Imports with `--create` and the options of one shell-quoted string."""
    return lambda content, options="", **run_options: run_import(
        content, "--create", *shlex.split(options), **run_options
    )


@pytest.fixture
def assert_rejected(import_with_create, client, board):
    """Returns the message of an import that must create no board and must not suggest `--skip-bad`."""

    def assert_rejected(content, options="", suffix=""):
        boards = [
            definition["name"] for definition in client.boards() if definition["name"].startswith(board)
        ]
        output = import_with_create(content, options, suffix=suffix, exit_code=1)
        assert [
            definition["name"] for definition in client.boards() if definition["name"].startswith(board)
        ] == boards
        assert "--skip-bad" not in output
        return output

    return assert_rejected
