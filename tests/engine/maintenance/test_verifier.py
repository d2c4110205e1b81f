import asyncio
import json

import pytest

from toprank.engine import transaction
from toprank.engine.maintenance import verifier
from toprank.rules.feed import Change, Step
from toprank.rules.fold import Standing

EXPECTED_TOP = [(1, "A", 3), (2, "B", 2), (3, "C", 1)]


@pytest.fixture
async def partition(api):
    await api.put_board()
    await api.submit_scores((player, score) for _, player, score in EXPECTED_TOP)
    return api.engine.catalog.list_partitions()[0]


async def corrupt_index(partition, keys=(), removed=()):
    """Change keys in the index without changing its log position, so that it does not appear stale."""
    packed_keys = [partition.state.board.key_format.pack((score,), 0, player) for player, score in keys]
    await partition.shard.apply_step(
        Step(partition.log_position, partition.log_position, [Change(0, "", packed_keys, list(removed))], [])
    )


def get_faults(report):
    return {(fault["kind"], fault["player"]) for fault in report["examples"]}


async def test_incorrect_missing_and_extra_index_keys_are_detected_and_repaired(api, partition):
    await corrupt_index(partition, keys=[(b"A", 0), (b"ghost", 9)], removed=[b"B"])
    assert get_faults(await api.verify()) == {("index", "A"), ("index", "B"), ("index", "ghost")}
    assert await api.get_top_rows() != EXPECTED_TOP
    await api.verify(repair=True)
    assert (await api.get_top_rows(), get_faults(await api.verify())) == (EXPECTED_TOP, set())


async def test_standings_that_differ_from_history_are_detected_and_repaired(api, partition):
    async with api.engine.store.write() as session:
        session.save_standings(
            [((partition.id, player, 0), 0, Standing((7,), 0)) for player in ("A", "ghost")]
        )
        session.delete_standings([(partition.id, "B", 0)])
    assert {player for kind, player in get_faults(await api.verify()) if kind == "standing"} == {
        "A",
        "B",
        "ghost",
    }
    await api.verify(repair=True)
    assert (await api.get_top_rows(), get_faults(await api.verify())) == (EXPECTED_TOP, set())


async def test_background_verification_repairs_the_index(api, partition):
    await corrupt_index(partition, keys=[(b"ghost", 9)])
    await api.engine.verifier.verify_in_background(0)
    await api.wait_until_ready()
    assert await api.get_top_rows() == EXPECTED_TOP


async def test_background_verification_skips_a_long_history_but_checks_its_key(api, partition, monkeypatch):
    monkeypatch.setattr(verifier, "_ROWS_PER_BACKGROUND_CHUNK", 3)
    monkeypatch.setattr(verifier, "_LONG_HISTORY_ROWS", 10)
    await api.submit_scores([("B", 0)] * 20)
    folded_row_counts, fold_history = [], transaction.fold_history
    monkeypatch.setattr(
        transaction,
        "fold_history",
        lambda board, rows: folded_row_counts.append(len(rows)) or fold_history(board, rows),
    )
    await corrupt_index(partition, removed=[b"B"])
    await api.engine.verifier.verify_in_background(0)
    await api.wait_until_ready()
    assert (await api.get_top_rows(), set(folded_row_counts)) == (EXPECTED_TOP, {1})
    assert (await api.verify())["faults"] == 0 and 21 in folded_row_counts


async def test_verify_and_rebuild_during_writes_report_no_fault_and_reject_no_read(api):
    await api.put_board(operator="sum", segments=["region"], windows=["all", "daily"], shards=2)
    scores = [{"player": f"p{n}", "score": 1, "segments": {"region": str(n % 7)}} for n in range(1500)]
    await api.submit_batch(scores)

    async def verify_and_rebuild():
        assert (await api.verify())["faults"] == 0
        report = json.loads((await api.send("POST", "/v1/boards/b/rebuild")).text.splitlines()[-1])
        assert (report["done"], report["rows"]) == (True, 3000)
        assert (await api.verify())["faults"] == 0

    maintenance_task = asyncio.create_task(verify_and_rebuild())
    while not maintenance_task.done():
        await api.submit_batch(scores[::50])
        assert (await api.read("top", limit=1))["total"] == 1500
    await maintenance_task
