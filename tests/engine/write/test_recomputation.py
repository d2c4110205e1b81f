"""A player's standings are recomputed from history once per batch, in bounded transactions."""

import asyncio

import pytest

from toprank.engine import transaction
from toprank.engine.write import batch

PAST_TIME_TEMPLATE = "2026-03-04T11:{:02}:00Z"


@pytest.fixture
def folded_row_counts(monkeypatch):
    """The length of each history that is folded."""
    counts, fold_history = [], transaction.fold_history

    def count_and_fold(board, history):
        counts.append(len(history))
        return fold_history(board, history)

    monkeypatch.setattr(transaction, "fold_history", count_and_fold)
    # Background verification folds too.
    monkeypatch.setattr("toprank.engine.engine._VERIFICATION_DELAY_SECONDS", 3600)
    return counts


async def test_many_versions_for_one_player_cause_one_recomputation(folded_row_counts, api):
    await api.put_board(operator="sum")
    await api.submit_batch({"player": "A", "score": 1, "id": n} for n in range(500))
    receipt = await api.submit_batch({"player": "A", "score": 3, "id": n, "version": 2} for n in range(100))
    assert (receipt["accepted"], await api.get_top_rows()) == (100, [(1, "A", 700)])
    assert folded_row_counts == [500]


async def test_many_late_scores_on_a_latest_board_cause_one_recomputation(folded_row_counts, embedded):
    await embedded.put_board(operator="latest")
    await embedded.submit_batch(
        {"player": "A", "score": 1, "at": PAST_TIME_TEMPLATE.format(n)} for n in range(0, 60, 2)
    )
    await embedded.submit_batch(
        {"player": "A", "score": 2, "at": PAST_TIME_TEMPLATE.format(n)} for n in range(1, 58, 2)
    )
    (entry,) = (await embedded.read("top"))["entries"]
    assert (entry["score"], entry["at"], folded_row_counts) == (1, PAST_TIME_TEMPLATE.format(58), [59])


async def test_other_writes_commit_between_the_histories_of_a_batch(folded_row_counts, api, monkeypatch):
    monkeypatch.setattr(batch, "_HISTORY_ROWS_PER_TRANSACTION", 30)
    players = [f"p{n:02}" for n in range(40)]
    for board in ("b", "other"):
        await api.put_board(board, operator="sum")
    await api.submit_batch({"player": player, "score": 1, "id": n} for player in players for n in range(20))
    batch_task = asyncio.create_task(
        api.submit_batch(
            {"player": player, "score": version, "id": 0, "version": version}
            for version in (2, 3)
            for player in players
        )
    )
    while not folded_row_counts:
        await asyncio.sleep(0)
    await api.submit("A", 1)
    assert len(folded_row_counts) < len(players)
    assert (await batch_task)["accepted"] == 2 * len(players)
    assert folded_row_counts == [20] * len(players)
    assert [score for _, _, score in await api.get_top_rows()] == [22] * len(players) + [1]


async def test_histories_are_loaded_in_submission_order(folded_row_counts, embedded, monkeypatch):
    """Otherwise a steady load from players whose ids sort first would starve the others."""
    monkeypatch.setattr(batch, "_HISTORY_ROWS_PER_TRANSACTION", 10)
    await embedded.put_board(operator="sum")
    row_counts = {"z": 13, "b": 12, "a": 11}
    await embedded.submit_batch(
        {"player": player, "score": 1, "id": n} for player in row_counts for n in range(row_counts[player])
    )
    await embedded.submit_batch(
        {"player": player, "score": 2, "id": 0, "version": 2} for player in row_counts
    )
    assert folded_row_counts == [13, 12, 11]
