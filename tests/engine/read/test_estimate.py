import random

import pytest

PLAYER_COUNT = 30_000
SCORE_GENERATORS = {
    "uniform": lambda rng: rng.randrange(10**9),
    "skewed": lambda rng: int(rng.paretovariate(0.8) * 100),
    "heavily tied": lambda rng: int(rng.expovariate(0.2)),
}


async def measure_errors(api, players):
    """Returns the relative error of each estimate. Ranks without `approximate` must be exact."""
    errors = []
    for player in players:
        exact, estimate = [
            await api.read(f"players/{player}", approximate=is_approximate)
            for is_approximate in (False, True)
        ]
        if estimate.get("approximate"):
            assert exact["rank"] > 1000
            errors.append(abs(estimate["rank"] / exact["rank"] - 1))
        else:
            assert estimate == exact
    return sorted(errors)


@pytest.mark.parametrize(("shards", "ties"), [(2, "earliest"), (8, "earliest"), (8, "shared")])
@pytest.mark.parametrize("distribution", SCORE_GENERATORS)
async def test_an_estimate_is_within_one_percent_for_99_reads_in_100(embedded, distribution, shards, ties):
    rng = random.Random(1)
    await embedded.put_board(shards=shards, ties=ties)
    for start in range(0, PLAYER_COUNT, 10_000):
        await embedded.submit_scores(
            (f"p{index}", SCORE_GENERATORS[distribution](rng)) for index in range(start, start + 10_000)
        )
    errors = await measure_errors(embedded, [f"p{index}" for index in rng.sample(range(PLAYER_COUNT), 400)])
    p99_error = errors[len(errors) * 99 // 100]
    print(f"{distribution}, {shards} shards, {ties}: p99 {p99_error:.2%}, worst {errors[-1]:.2%}")
    assert len(errors) > 350 and p99_error <= 0.01


async def test_an_estimate_stays_accurate_after_many_new_top_scores(api):
    await api.put_board(shards=4)
    await api.submit_scores((f"p{index}", -index) for index in range(10_000))
    players = [f"p{index}" for index in range(0, 10_000, 250)]
    assert await measure_errors(api, players)
    assert (await api.read("rank", score=-5000, approximate=True))["approximate"]
    await api.submit_scores((f"new{index}", 1) for index in range(400))
    assert max(await measure_errors(api, players), default=0) <= 0.01
