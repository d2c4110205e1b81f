"""The CPU time for each read, and the memory of each worker, with different numbers of workers."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from bench import options, report, usage
from bench.board import WINDOWS, Model
from bench.measure import measure_round, run_interleaved_rounds
from bench.systems import EmbeddedSystem, ServerOptions
from bench.workloads import WORKLOADS, expect

# Background writes would add the primary's CPU time to that of the reads.
_READ_WORKLOADS = (
    WORKLOADS["rank"],
    WORKLOADS["around"],
    WORKLOADS["lookup"],
    replace(WORKLOADS["top"], title="top 100, cached", has_background_writes=False),
)


@click.command()
@options.player_count_option()
@click.option(
    "--workers",
    "worker_counts",
    multiple=True,
    default=[1, 4],
    type=click.IntRange(1),
    help="A value of `toprank serve --workers`. Repeat the option for each.",
)
@options.round_count_option
@options.round_seconds_option
@options.cache_directory_option
def workers(
    player_count: int,
    worker_counts: list[int],
    round_count: int,
    round_seconds: int,
    cache_directory: Path,
) -> None:
    """Compares the CPU time for each read, and the memory, between numbers of workers.

    There is one server for each number, and their rounds are interleaved.
    """
    with ExitStack() as resources:
        systems, initial_pids = {}, {}
        for worker_count in dict.fromkeys(worker_counts):
            label = f"--workers {worker_count}"
            system = EmbeddedSystem(
                Model(player_count, WINDOWS), ServerOptions(cache_directory, worker_count)
            )
            systems[label] = resources.enter_context(system)
            initial_pids[label] = system.server.list_worker_pids()
            expect("the number of worker processes", len(initial_pids[label]), worker_count)
        results = {}
        for workload in _READ_WORKLOADS:
            runners = {label: partial(measure_round, system, workload) for label, system in systems.items()}
            results[workload.title] = run_interleaved_rounds(
                workload.title, runners, round_count, round_seconds
            )
        for label, system in systems.items():
            expect("the worker pids after the load", system.server.list_worker_pids(), initial_pids[label])
            _print_memory(system, label)

    table = report.create_table("Server CPU for each read", ("per second", "CPU µs", "against the first"))
    for title, results_by_label in results.items():
        costs = list(map(report.get_median_cpu_microseconds, results_by_label.values()))
        for index, (label, rounds) in enumerate(results_by_label.items()):
            change = f"{costs[index] / costs[0] - 1:+.0%}" if index else ""
            rate = report.get_median_rate(rounds)
            table.add_row("" if index else title, label, f"{rate:,.0f}", f"{costs[index]:,.1f}", change)
    report.print_table(table)
    report.print_verdict(report.list_failures(results))


def _print_memory(system: EmbeddedSystem, label: str) -> None:
    pids = system.server.list_pids()
    report.print_metric(
        f"{label}: all processes",
        f"{usage.get_shared_memory_bytes(pids) / 1e6:,.0f} MB of shared memory; "
        f"PSS {usage.get_memory_bytes_without_files(pids) / 1e6:,.0f} MB without mapped files",
    )
    report.print_metric(f"{label}: primary", _format_private_memory(pids[0]))
    for pid in system.server.list_worker_pids():
        report.print_metric(
            f"{label}: worker {pid}",
            f"{_format_private_memory(pid)}; {usage.get_cpu_seconds([pid]):.1f} s of CPU",
        )


def _format_private_memory(pid: int) -> str:
    return (
        f"USS {usage.get_private_memory_bytes(pid) / 1e6:,.0f} MB, "
        f"anonymous {usage.get_anonymous_memory_bytes([pid]) / 1e6:,.0f} MB"
    )
