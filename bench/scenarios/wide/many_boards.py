"""A server with many small boards, as in a game with one board per level."""

import random
import time
from collections.abc import Iterator, Sequence

from bench.request import Request
from bench.scenarios.wide.costs import Part
from bench.workloads import ResponseBody, check_batch, expect

_PLAYERS_PER_BOARD = 30
_BATCH_SIZE = 3000
_IDLE_DURATION_FACTOR = 3  # The idle server is measured for this multiple of --seconds.


def run_benchmarks(parts: Sequence[Part], board_count: int) -> None:
    """`parts` has one part for each system. They alternate, so that a temporary slowdown affects all."""
    for _ in zip(*(_run_steps(part, board_count) for part in parts), strict=True):
        pass


def _run_steps(part: Part, board_count: int) -> Iterator[None]:
    """Yields between measurements."""
    system, board_names = part.system, [f"level-{board_index:05d}" for board_index in range(board_count)]
    send, page_size = system.send, min(board_count, 100)
    with part.measure_cost("create, one by one", board_count):
        for name in board_names:
            send(Request("PUT", f"/v1/boards/{name}", {}))
    yield
    scores = [
        {"board": name, "player": f"p{player_index}", "score": player_index}
        for name in board_names
        for player_index in range(_PLAYERS_PER_BOARD)
    ]
    random.shuffle(scores)
    with part.measure_cost("new players, in batches", len(scores)):
        for offset in range(0, len(scores), _BATCH_SIZE):
            batch = scores[offset : offset + _BATCH_SIZE]
            check_batch(send(Request("POST", "/v1/scores", {"scores": batch})), len(batch))

    def build_rank_request() -> Request:
        return Request(
            "GET", f"/v1/boards/{random.choice(board_names)}/players/p{random.randrange(_PLAYERS_PER_BOARD)}"
        )

    def check_rank(entry: ResponseBody) -> None:
        expect("the rank", entry["rank"], _PLAYERS_PER_BOARD - entry["score"])

    def build_write_request() -> Request:
        score = {"player": f"p{random.randrange(_PLAYERS_PER_BOARD)}", "score": random.randrange(10**9)}
        return Request("POST", f"/v1/boards/{random.choice(board_names)}/scores", score)

    def check_write(response: ResponseBody) -> None:
        expect("the total", response["standings"]["all"]["total"], _PLAYERS_PER_BOARD)

    def measure_standings(operation: str, player: str, prefix: str, expected_count: int) -> None:
        request = Request("GET", f"/v1/players/{player}/standings?prefix={prefix}&limit=100")
        part.run_load(
            operation,
            [request] * 2,
            lambda response: expect("the boards", len(response["standings"]), expected_count),
        )

    for _ in range(part.cost_table.round_count):
        yield
        part.run_load("rank", iter(build_rank_request, None), check_rank)
        measure_standings("standings, prefix of 10 boards", "p1", "level-0000", min(board_count, 10))
        measure_standings("standings, first 100 boards", "p1", "level-", page_size)
        with part.measure_cost("standings of a newcomer"):
            response = send(Request("GET", "/v1/players/new/standings?prefix=level-"))
            expect("the boards", response["standings"], [])
        with part.measure_cost("list the boards"):
            expect("the number of boards", len(send(Request("GET", "/v1/boards"))["boards"]), board_count + 1)
    yield
    part.run_load("write", iter(build_write_request, None), check_write)
    yield
    idle_seconds = _IDLE_DURATION_FACTOR * part.cost_table.duration_seconds
    time.sleep(part.cost_table.duration_seconds)
    initial_cpu_seconds = part.get_cpu_seconds()
    time.sleep(idle_seconds)
    part.record_cost(
        "an idle second", idle_seconds, idle_seconds, part.get_cpu_seconds() - initial_cpu_seconds
    )
    yield
    with part.record_check_failures("restart"):
        system.server.stop()
        part.record_cost("restart", 1, system.measure_startup(), part.get_cpu_seconds())
        expect("the total", send(build_rank_request())["total"], _PLAYERS_PER_BOARD)
    yield
