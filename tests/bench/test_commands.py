"""Smoke tests of the table and each scenario. At this size only the checks are meaningful."""

import subprocess
import sys
from pathlib import Path

import pytest

from stack.kafka import require_jars
from stack.programs import require_program

pytestmark = pytest.mark.starts_services

ONE_ROUND = "--rounds 1 --seconds 1"


@pytest.fixture
def run_benchmark(cache_directory):
    def run_command(arguments, player_count=2000):
        require_program("wrk")
        command = [sys.executable, "-m", "bench", *arguments.split(), "--players", str(player_count)]
        if arguments != "footprint":
            command += ["--cache", cache_directory]
        result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        assert result.stdout.endswith("All checks passed.\n")
        return result.stdout

    return run_command


def test_table_gives_the_ratio_to_the_release_and_the_background_write_rate(run_benchmark):
    output = run_benchmark(f"{ONE_ROUND} --rows top --systems toprank,toprank-0.1.0")
    current_line, release_line = [
        line.replace(",", "") for line in output.split("CPU microseconds")[0].splitlines() if "%" in line
    ]
    rate, ratio, write_rate = map(float, current_line.split(" toprank ")[1].split()[:3])
    assert ratio == pytest.approx(rate / float(release_line.split()[1]), rel=0.05)
    assert 0 < write_rate <= 1050


def test_table_compares_systems_and_reports_cpu_per_component(run_benchmark):
    require_program("postgres"), require_program("redis-server"), require_jars()
    output = run_benchmark(
        f"{ONE_ROUND} --rows around,batch,async-write,topic --systems toprank-full,textbook"
    )
    rates_table, cpu_table = output.split("CPU microseconds")
    assert rates_table.count(" textbook ") == 2
    [kafka_line] = [line for line in cpu_table.splitlines() if "straight to the topic" in line]
    *components, total, _ = (float(cell.replace(",", "")) for cell in kafka_line.split()[5:])
    assert len(components) == 4
    assert sum(components) == pytest.approx(total, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "expected_label"),
    [
        (f"access --tokens 500 {ONE_ROUND}", "single write, token against key"),
        ("void --submissions 3000 --rate 300", "voiding 3,000"),
        (
            "mixed --reads 300 --writes 100 --seconds 1 --import-rows 1000 --systems toprank",
            "read p99 importing",
        ),
        ("live --sockets 40 --rate 200 --seconds 1 --systems toprank", "push p99, around"),
        (f"transfer --rows 3000 --rate 300 {ONE_ROUND}", "export of 3,000 rows"),
        (f"scale --windows 1 --rows top,lookup,write --rate 300 --sustain 1 {ONE_ROUND}", "after a kill"),
        (
            "large --parts crash,midnight --systems toprank --warm-up 1 --snapshot-timeout 0 --linger 1 "
            "--reads 100 --writes 100",
            "first read of the day, after a restart",
        ),
        ("footprint", "a second server, following"),
    ],
    ids=lambda text: text.split()[0],
)
def test_scenario_passes_its_checks(run_benchmark, arguments, expected_label):
    assert expected_label in run_benchmark(arguments)


def test_workers_scenario_reports_each_worker(run_benchmark):
    output = run_benchmark(f"workers --workers 2 {ONE_ROUND}")
    assert output.count("--workers 2: worker ") == 2


def test_wide_passes_its_checks_in_every_part(run_benchmark):
    require_program("node"), require_program("chromium")
    output = run_benchmark("wide --boards 20 --seconds 0.01 --rounds 1 --systems toprank", player_count=1000)
    assert all(label in output for label in ("ranks painted", "approximate rank", "first read", "restart"))
