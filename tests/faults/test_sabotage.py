"""The checker reports violations when a safeguard in the server is disabled."""

import asyncio
from pathlib import Path

from stack import Redis
from tests.faults.system import run_system


def build_sabotaged_launcher(safeguard):
    return "-P", str(Path(__file__).with_name("sabotage.py")), safeguard


async def test_checker_detects_broken_deduplication():
    with run_system(launcher=build_sabotaged_launcher("deduplication")) as system:
        async with system.create_workload(
            with_moderation=False, period_seconds=None, raise_on_violation=False
        ) as workload:
            await workload.wait_for_progress(min_writes=500)
    assert "counted twice" in {violation.kind for violation in workload.violations}


async def test_checker_detects_broken_catch_up(postgres):
    with (
        Redis() as redis,
        run_system(postgres, redis, launcher=build_sabotaged_launcher("catch_up")) as system,
    ):
        async with system.create_workload(
            with_moderation=False, period_seconds=None, raise_on_violation=False
        ) as workload:
            await asyncio.to_thread(redis.stop)
            await workload.wait_for_progress(min_writes=500, min_reads=0)
            await asyncio.to_thread(redis.start)
    assert "lost" in {violation.kind for violation in workload.violations}
