"""Schemathesis generates valid and invalid requests from the OpenAPI document, and validates responses."""

import os
import subprocess
import sys
from pathlib import Path

from tests.robustness.fuzzing import EFFORT, SEED

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_fails_or_hangs_and_every_response_matches_the_schema(arcade, tmp_path):
    options = {
        "header": f"Authorization: Bearer {arcade.key}",
        "checks": CHECKS,
        "phases": "fuzzing" if EFFORT == 1 else "coverage,fuzzing,stateful",
        "mode": "all",
        "max-examples": 20 * EFFORT,
        "seed": SEED,
        "generation-database": "none",
        "request-timeout": 30,
        "max-redirects": 0,
        "suppress-health-check": "all",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{arcade.url}/openapi.json"]
    hooks_path = Path(__file__).with_name("schemathesis_hooks.py")
    result = subprocess.run(
        [*command, *(f"--{name}={value}" for name, value in options.items())],
        cwd=tmp_path,
        env={**os.environ, "SCHEMATHESIS_HOOKS": str(hooks_path), "no_proxy": "*"},
        capture_output=True,
        text=True,
    )
    print(result.stdout, result.stderr)  # The report has a command to reproduce each failure.
    assert result.returncode == 0
    assert not any(board.get("webhook") for board in arcade.call("GET", "/v1/boards")["boards"])
