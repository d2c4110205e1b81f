"""Runs the JavaScript client under Node, against a real server."""

import os
import subprocess
from pathlib import Path

from stack.programs import require_program

SCRIPT_DIRECTORY = Path(__file__).parent


def start_node(script, server):
    return subprocess.Popen(
        [require_program("node"), "--experimental-websocket", "--no-warnings", SCRIPT_DIRECTORY / script],
        env={**os.environ, "TOPRANK_URL": server.url, "TOPRANK_KEY": server.key},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_client_test_suite_passes_under_node(guest_server, admin):
    with start_node("client.test.mjs", guest_server) as process:
        try:
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0, output


def test_subscriptions_and_submissions_resume_after_restart(guest_server, admin):
    admin.put_board("arcade", operator="sum")
    with start_node("restart.mjs", guest_server) as process:
        try:
            assert process.stdout.readline() == "live\n"
            guest_server.stop()
            assert process.stdout.readline() == "lost\n"
            guest_server.start()
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "live\nana has 3\n")
