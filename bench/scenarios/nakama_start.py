"""Nakama's time from startup to correct ranks, for comparison with the `scale` scenario."""

import click

from bench import options, report, usage
from bench.board import WINDOWS, Model
from bench.peers.listeners import create_pid_lister
from bench.peers.nakama import Nakama


@click.command("nakama-start")
@options.player_count_option(10_000_000)
@click.option("--windows", "window_count", default=1, type=click.IntRange(1, len(WINDOWS)))
@options.nakama_options(required=True)
@options.positive_int_option(
    "--timeout",
    "timeout_seconds",
    Nakama.startup_timeout_seconds,
    "Seconds to wait for correct ranks. On timeout, reports a lower bound.",
)
def nakama_start(
    player_count: int,
    window_count: int,
    nakama_url: str,
    nakama_database_url: str,
    nakama_restart_command: str,
    timeout_seconds: int,
) -> None:
    """Seeds Nakama's database in bulk, restarts it, and measures the time until ranks are correct."""
    system = Nakama(
        Model(player_count, WINDOWS[:window_count]), nakama_url, nakama_database_url, nakama_restart_command
    )
    system.startup_timeout_seconds, entry_count = timeout_seconds, player_count * window_count
    label = f"start to right ranks, {entry_count:,} entries"
    try:
        with system:
            memory_bytes = usage.get_memory_bytes(system.pid_listers["server"]())
    except TimeoutError:
        create_pid_lister(nakama_url)  # Raises if Nakama did not restart, which invalidates the result.
        report.print_metric(label, f"more than {timeout_seconds} s")
        return
    report.print_metric(label, f"{system.startup_seconds:.2f} s")
    report.print_metric(
        "process, without PostgreSQL",
        f"{memory_bytes / 1e6:,.0f} MB, {memory_bytes / entry_count:,.1f} bytes an entry",
    )
    report.print_verdict([])
