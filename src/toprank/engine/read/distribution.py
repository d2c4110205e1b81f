"""A view's histogram and percentiles, computed from counts and offsets without a scan."""

from itertools import pairwise

from toprank.engine.read.view import ViewReader
from toprank.engine.responses import Bucket, Distribution

PERCENTILES = (1, 10, 25, 50, 75, 90, 95, 99)


async def compute_distribution(view: ViewReader, bucket_count: int) -> Distribution:
    board, ranking = view.board, view.ranking
    total, _ = await ranking.count_keys_before([])
    is_descending = board.definition.order == "desc"

    async def get_nth_lowest_score(position: int) -> int | None:
        rows = await ranking.get_keys_at_offset(total - position if is_descending else position - 1, 1)
        if not rows.keys:  # Players were removed after `total` was read.
            rows = await ranking.get_keys_at_probe(board.key_format.end_probe, 1, 0)
        return board.key_format.unpack(rows.keys[0])[0] if rows.keys else None

    # Nearest-rank method: the minimum score that at least `percent`% of the players do not exceed.
    positions = [1, total, *(-(-total * percent // 100) for percent in PERCENTILES)] if total else []
    scores = [
        score
        for score in await ranking.await_calls([get_nth_lowest_score(position) for position in positions])
        if score is not None
    ]
    if not scores or len(scores) < len(positions):
        return Distribution(board.name, view.window.name, view.info, 0, None, None, [], {})

    min_score, max_score = min(scores), max(scores)
    span = max_score - min_score + 1
    edges = sorted({min_score + span * index // bucket_count for index in range(bucket_count + 1)})
    ranges = [(start, stop - 1) for start, stop in pairwise(edges)]
    total, counts = await ranking.count_keys_before(
        [probe for score_range in ranges for probe in board.key_format.build_range_probes(*score_range)]
    )
    unscale = board.unscale_score
    return Distribution(
        board.name,
        view.window.name,
        view.info,
        total,
        unscale(min_score),
        unscale(max_score),
        [
            Bucket(unscale(bucket_min), unscale(bucket_max), stop - start)
            for (bucket_min, bucket_max), start, stop in zip(ranges, counts[::2], counts[1::2], strict=True)
        ],
        {f"p{percent}": unscale(score) for percent, score in zip(PERCENTILES, scores[2:], strict=True)},
    )
