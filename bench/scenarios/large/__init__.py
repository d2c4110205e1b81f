"""The measurements on a board with 10M players. They share a server, because its first start is slow."""

import click

from bench import options, report
from bench.results import record_failures
from bench.scenarios.large.crash import measure_crash_recovery
from bench.scenarios.large.midnight import measure_midnight
from bench.systems import ServerOptions, iter_embedded_systems


@click.command()
@options.player_count_option(10_000_000)
@options.name_list_option("--parts", "part_names", ["crash", "midnight"])
@options.positive_int_option("--writes", "write_rate", 1000, "crash, midnight: single writes per second.")
@options.positive_int_option(
    "--warm-up", "warm_up_seconds", 30, "crash: seconds of writes before the kill, after the first snapshot."
)
@click.option(
    "--snapshot-timeout",
    "snapshot_timeout_seconds",
    default=900,
    type=click.IntRange(0),
    help="crash: seconds to wait for the current code's first index snapshot. 0 does not wait.",
)
@options.positive_int_option(
    "--reads", "read_rate", 1000, "midnight: reads per second of the closing period, and as many of `all`."
)
@options.positive_int_option(
    "--linger", "linger_seconds", 20, "midnight: seconds of load after the period has closed."
)
@options.embedded_systems_option
@options.with_server_options
def large(
    player_count: int,
    part_names: list[str],
    write_rate: int,
    warm_up_seconds: int,
    snapshot_timeout_seconds: int,
    read_rate: int,
    linger_seconds: int,
    system_names: list[str],
    server_options: ServerOptions,
) -> None:
    """Measures recovery from kill -9, and the close of a period.

    \b
    crash     The time from a kill under writes until the ranks are correct.
    midnight  Reads of a daily period while it closes, two hours later, and after a restart.

    The parts always run in this order. The systems run one after the other.
    """
    failures: list[str] = []
    comparison = report.Comparison()
    for system in iter_embedded_systems(system_names, player_count, server_options):
        report.print_heading(system.name)
        with record_failures(failures, system.name), system:
            comparison.record(system.name, "ready from the store alone, s", system.first_startup_seconds)
            # First, because the other part stops the server cleanly, which leaves a snapshot.
            if "crash" in part_names:
                failures += measure_crash_recovery(
                    system, comparison, write_rate, warm_up_seconds, snapshot_timeout_seconds
                )
            if "midnight" in part_names:
                measure_midnight(system, comparison, failures, read_rate, write_rate, linger_seconds)
    comparison.print_table(f"{player_count:,} players, three windows", system_names)
    report.print_verdict(failures)
