"""The features and interfaces that the main table omits, each on a small board and a large one."""

from contextlib import ExitStack

import click

from bench import options, report
from bench.board import WINDOWS
from bench.scenarios.wide import interfaces, many_boards
from bench.scenarios.wide.costs import CostTable, Part
from bench.scenarios.wide.feature_benchmark import run_feature_benchmarks
from bench.scenarios.wide.features import FEATURES
from bench.system import VERIFY_SAMPLE_SIZE
from bench.systems import EmbeddedSystem, ServerOptions, iter_embedded_systems

_SMALL_BOARD_COUNT = 100


@click.command()
@options.player_count_option(200_000, f"Players on a large board. A small one has {VERIFY_SAMPLE_SIZE:,}.")
@options.positive_int_option(
    "--boards",
    "board_count",
    10_000,
    f"Boards in the large run of the `boards` part. The small run has {_SMALL_BOARD_COUNT}.",
)
@click.option(
    "--seconds",
    "duration_seconds",
    default=0.3,
    type=click.FloatRange(0, min_open=True),
    help="The duration of each load.",
)
@options.name_list_option("--parts", "part_names", ["interfaces", *FEATURES, "boards"])
@options.positive_int_option("--rounds", "round_count", 3, "Loads for each read and system.")
@options.embedded_systems_option
@options.with_server_options
def wide(
    player_count: int,
    board_count: int,
    duration_seconds: float,
    part_names: list[str],
    round_count: int,
    system_names: list[str],
    server_options: ServerOptions,
) -> None:
    """Finds operations that are slower than in the release or on the baseline board, or that grow with size.

    Every board has one window. The baseline, `plain`, is a sum board with uniformly random writers, and with
    no names or segments.
    """
    cost_table = CostTable(duration_seconds, round_count)

    def start_systems(resources: ExitStack, player_count: int) -> list[EmbeddedSystem]:
        systems = iter_embedded_systems(system_names, player_count, server_options, windows=WINDOWS[:1])
        return list(map(resources.enter_context, systems))

    for scale, scaled_player_count, scaled_board_count in (
        ("small", VERIFY_SAMPLE_SIZE, min(board_count, _SMALL_BOARD_COUNT)),
        ("large", player_count, board_count),
    ):
        if scale == "small" and (scaled_player_count, scaled_board_count) == (player_count, board_count):
            continue
        if set(part_names) - {"boards"}:
            with ExitStack() as resources:
                systems = start_systems(resources, scaled_player_count)
                for system in systems * round_count if "interfaces" in part_names else ():
                    interfaces.run_benchmarks(Part(cost_table, "interfaces", scale, system))
                for name in filter(part_names.__contains__, FEATURES):
                    run_feature_benchmarks([Part(cost_table, name, scale, system) for system in systems])
        if "boards" in part_names:
            with ExitStack() as resources:
                systems = start_systems(resources, VERIFY_SAMPLE_SIZE)
                parts = [Part(cost_table, "boards", scale, system) for system in systems]
                many_boards.run_benchmarks(parts, scaled_board_count)
    cost_table.print_table(f"Large: {player_count:,} players, or {board_count:,} boards")
    report.print_verdict(cost_table.failures)
