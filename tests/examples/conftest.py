import sys
from pathlib import Path

import pytest

from stack.service import HttpService
from stack.toprank import get_inherited_environment

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


class ExampleService(HttpService):
    """Runs an example under uvicorn, as its README describes."""

    start_timeout_seconds = 180.0
    ready_path = "/openapi.json"

    def __init__(self, directory, app):
        super().__init__()
        self.arguments = ["--app-dir", EXAMPLES_DIRECTORY / directory, app]
        self.env = get_inherited_environment()

    def build_command(self):
        return [sys.executable, "-m", "uvicorn", *self.arguments, "--port", str(self.port)]

    def get_popen_options(self):
        return {"env": self.env, "cwd": self.directory}


@pytest.fixture
def create_example():
    return ExampleService
