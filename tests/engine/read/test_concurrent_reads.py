"""Reads that arrive together share work, and each must still get its own, current result."""

import asyncio

import pytest

from tests.harness import DAY
from tests.polling import wait_until
from toprank.engine.read import batcher
from toprank.engine.read.selector import Selector
from toprank.engine.runtime.cache import SingleFlight
from toprank.problem import Problem
from toprank.store.driver import StoreUnavailableError
from toprank.store.session import StoreSession


@pytest.fixture
def suspend_reads(embedded, monkeypatch):
    """Returns a function after which each read completes, but returns only once `resume` is set."""

    def suspend():
        read, completed_reads, resume = embedded.engine.reader.read, [], asyncio.Event()

        async def read_and_wait(state, query, *arguments):
            result = await read(state, query, *arguments)
            completed_reads.append(query)
            await resume.wait()
            return result

        monkeypatch.setattr(embedded.engine.reader, "read", read_and_wait)
        return completed_reads, resume

    return suspend


@pytest.mark.parametrize("rules", [{}, {"shards": 3}, {"ties": "shared"}])
@pytest.mark.parametrize("period", ["current", "previous"])
async def test_concurrent_reads_equal_sequential_reads(api, rules, period):
    async def read(path, query):
        response = await api.send("GET", f"/v1/boards/b/players/{path}", period=period, **query)
        return response.status_code, response.json()

    await api.put_board(windows=["daily"], segments=["region"], **rules)
    for index in range(20):
        await api.submit(f"p{index}", index // 2, name=f"Name {index}", segments={"region": f"r{index % 2}"})
    if period == "previous":
        await api.advance_time(DAY)
    requests = [
        (player + suffix, query | segment)
        for player in ("p0", "absent", "p9", "p19", "p9", "p18")
        for suffix, query in (
            ("", {}),
            ("", {"approximate": "true"}),
            ("/around", {}),
            ("/around", {"radius": 1}),
        )
        for segment in ({}, {"segment": "region:r1"}, {"segment": "unknown:r1"})
    ]
    expected = [await read(*request) for request in requests]
    assert {status for status, _ in expected} == {200, 404, 422}
    assert await asyncio.gather(*(read(*request) for request in requests)) == expected


@pytest.mark.single_process
async def test_concurrent_reads_share_batches_of_bounded_size(embedded, suspend_reads, monkeypatch):
    monkeypatch.setattr(batcher, "MAX_BATCH_ROWS", 4)
    await embedded.put_board()
    await embedded.submit_scores((f"p{index}", -index) for index in range(10))
    completed_reads, resume = suspend_reads()
    resume.set()
    entries = await asyncio.gather(*(embedded.read(f"players/p{index}") for index in range(10)))
    assert [entry["rank"] for entry in entries] == list(range(1, 11))
    assert len(completed_reads) == 3


@pytest.mark.single_process
async def test_a_write_conflict_on_one_player_omits_no_details_of_the_others_in_a_batch(
    embedded, monkeypatch
):
    async def conflict_on_player_a(state, ranking, entries, keys):
        return all(entry.player != "A" for entry in entries) and await populate_entries(
            state, ranking, entries, keys
        )

    await embedded.put_board()
    for player in "AB":
        await embedded.submit(player, 1, metadata={"car": player})
    populate_entries = embedded.engine.details.populate_entries
    monkeypatch.setattr(embedded.engine.details, "populate_entries", conflict_on_player_a)
    entries = await asyncio.gather(embedded.read("players/A"), embedded.read("players/B"))
    assert [entry.get("metadata") for entry in entries] == [None, {"car": "B"}]


@pytest.mark.single_process
async def test_a_store_outage_omits_only_the_uncached_metadata_of_a_batch(embedded, monkeypatch):
    def raise_outage(*_):
        raise StoreUnavailableError("outage")

    await embedded.put_board()
    for player in "AB":
        await embedded.submit(player, 1, metadata={"car": player})
    await embedded.read("players/B")
    monkeypatch.setattr(StoreSession, "get_standings", raise_outage)
    entries = await asyncio.gather(embedded.read("players/A"), embedded.read("players/B"))
    assert [entry.get("metadata") for entry in entries] == [None, {"car": "B"}]


@pytest.mark.single_process
@pytest.mark.parametrize("path", ["top", "players/A/around"])
async def test_a_read_after_a_write_does_not_join_an_earlier_read(embedded, suspend_reads, path):
    await embedded.put_board()
    await embedded.submit("A", 1)
    completed_reads, resume = suspend_reads()
    earlier_reads = asyncio.gather(embedded.read(path), embedded.read(path))
    await wait_until(lambda: completed_reads)
    await embedded.submit("A", 2)
    later_read = asyncio.create_task(embedded.read(path))
    await wait_until(lambda: len(completed_reads) == 2)
    resume.set()
    pages = [*await earlier_reads, await later_read, await embedded.read(path)]
    assert [page["entries"][0]["score"] for page in pages] == [1, 1, 2, 2]


@pytest.mark.single_process
@pytest.mark.parametrize("path", ["top", "players/A/around"])
async def test_a_cancelled_read_does_not_fail_those_that_share_it(embedded, suspend_reads, path):
    await embedded.put_board()
    await embedded.submit("A", 1)
    completed_reads, resume = suspend_reads()
    cancelled_read, other_read = (asyncio.create_task(embedded.read(path)) for _ in range(2))
    await wait_until(lambda: completed_reads)
    cancelled_read.cancel()
    resume.set()
    assert (await other_read)["total"] == 1


@pytest.mark.single_process
async def test_a_read_that_races_the_deletion_of_its_board_gets_a_404_and_leaves_no_repair(embedded):
    await embedded.put_board()
    await embedded.submit("A", 1)
    state = embedded.engine.catalog.get_state("b")
    await embedded.call("DELETE", "/v1/boards/b")
    with pytest.raises(Problem) as error:
        await embedded.engine.reader.read(state, Selector(), lambda view: view.get_top_page(1))
    assert error.value.code == "board_not_found"
    assert all(partition.repair_task.done() for partition in state.partitions)


async def test_single_flight_shares_a_failure_only_with_concurrent_calls():
    single_flight, results = SingleFlight(), iter([failure := ValueError("first"), "second"])

    async def compute():
        await asyncio.sleep(0)
        if isinstance(result := next(results), Exception):
            raise result
        return result

    calls = [single_flight.run("key", compute) for _ in range(2)]
    assert await asyncio.gather(*calls, return_exceptions=True) == [failure, failure]
    assert await single_flight.run("key", compute) == "second"
