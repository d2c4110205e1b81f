"""The standings in a score's receipt: scores come from the transaction, and ranks from the index."""

from collections import defaultdict
from collections.abc import Iterable

from toprank.engine.catalog import Catalog
from toprank.engine.read.ranking import await_all
from toprank.engine.read.reader import Reader
from toprank.engine.responses import WindowStanding
from toprank.engine.transaction import StandingChanges, Transaction, is_visibly_equal
from toprank.engine.write.pending_score import PendingScore
from toprank.problem import Problem
from toprank.rules.period import Period, Window
from toprank.rules.submission import Submission


def set_receipt_standings(
    transaction: Transaction, pending: PendingScore, submission: Submission, changes: StandingChanges
) -> None:
    """Must be called before `changes` are applied to `transaction`, because it compares the two."""
    board, pending.standings = pending.board, {}
    for window, period in pending.targets:
        if period and period.id in submission.periods:
            key = (pending.partition, pending.player, period.id)
            old = transaction.get_standing(key)
            if new := changes.get(key, old):
                pending.standings[window.name] = WindowStanding(
                    None,
                    board.unscale_score(new.columns[0]),
                    None,
                    not is_visibly_equal(old, new),
                    board.unscale_tiebreakers(new.columns),
                )


async def add_receipt_ranks(catalog: Catalog, reader: Reader, pending_scores: Iterable[PendingScore]) -> None:
    """Makes one index lookup for each view."""
    by_view: dict[tuple[Window, Period], list[PendingScore]] = defaultdict(list)
    for pending in pending_scores:
        if pending.standings and not pending.problem:
            for window, period in pending.targets:
                if period and window.name in pending.standings:
                    by_view[window, period].append(pending)
    lookups = [_add_view_ranks(catalog, reader, *view, scores) for view, scores in by_view.items()]
    await await_all(lookups, reader.is_index_remote)


async def _add_view_ranks(
    catalog: Catalog, reader: Reader, window: Window, period: Period, pending_scores: list[PendingScore]
) -> None:
    """If the index is unavailable, the ranks stay null: the scores are durable, so the request succeeds."""
    board, players = pending_scores[0].board, [pending.player for pending in pending_scores]
    state = catalog.boards.get(board.name)
    if state is None or state.board.id != board.id:
        return
    try:
        total, keys, counts = await reader.read_period(
            state, window, period, "", lambda view: view.ranking.find_players(players)
        )
    except Problem:
        return
    rows = board.key_format.unpack_all([key or board.key_format.end_probe for key in keys])
    for pending, key, ahead_count, row in zip(pending_scores, keys, counts, rows, strict=True):
        if key and pending.standings:
            # The score is taken from the index too, so that it matches the rank after a later submission.
            standing = pending.standings[window.name]
            standing.rank, standing.total = ahead_count + 1, total
            standing.score, standing.tiebreakers = board.unscale_score(row[0]), board.unscale_tiebreakers(row)
