import subprocess
import sys
from pathlib import Path

import asyncpg
import psutil
import pytest

from stack import MissingDependencyError, Postgres, Redis, processes, programs
from stack.service import wait_until


async def fetch_value(url: str, query: str) -> object:
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval(query)
    finally:
        await connection.close()


async def test_postgres_commit_survives_a_kill() -> None:
    with Postgres() as postgres:
        url = postgres.create_database()
        await fetch_value(url, "CREATE TABLE kept AS SELECT 7 AS value")
        postgres.kill()
        assert postgres.list_pids() == []
        postgres.start()
        assert await fetch_value(url, "SELECT value FROM kept") == 7
        assert await fetch_value(postgres.create_database(), "SELECT to_regclass('kept')") is None
    assert not postgres.directory.exists()


@pytest.mark.parametrize(("valkey", "tls"), [(False, False), (False, True), (True, False)])
def test_redis_data_survives_a_restart(valkey: bool, tls: bool) -> None:
    with Redis(valkey=valkey, tls=tls, password="p@ss/word") as server:
        with server.create_client() as client:
            client.set("kept", 7)
        server.restart()
        with server.create_client() as client:
            assert client.get("kept") == b"7"


def test_startup_error_includes_the_process_output() -> None:
    with pytest.raises(RuntimeError, match="no-such-setting"), Redis(settings={"no-such-setting": "1"}):
        pass


@pytest.mark.starts_services
def test_watchdog_cleans_up_after_the_parent_is_killed() -> None:
    script = (
        "import stack; s = stack.Redis(); s.start(); print(*s.list_pids(), s.directory, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=Path(programs.__file__).parents[1],
    ) as parent:
        assert parent.stdout
        pid, directory = parent.stdout.readline().strip().split(maxsplit=1)
        server = psutil.Process(int(pid))
        parent.kill()
    wait_until(lambda: not Path(directory).exists(), "the directory to be deleted", 20)
    assert processes.list_process_tree(server) == []


def test_missing_program_error_names_the_package_to_install(
    monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "CACHE_DIRECTORY", tmp_path)
    programs.require_program.cache_clear()
    with pytest.raises(MissingDependencyError, match="install Debian's maven"):
        programs.require_program("mvn")
