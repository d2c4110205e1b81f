"""The server's behaviour when the wall clock steps backwards."""

import pytest

from tests.harness import DAY, HOUR, ManualClock, Server
from toprank.engine.runtime.clock import Clock


class ManualWallClock(ManualClock):
    """The test sets the wall clock, and the real `Clock.now` derives the server's time from it."""

    now = Clock.now

    def get_wall_time(self):
        return self.time


@pytest.fixture
async def server(make_settings):
    async with Server(make_settings("sqlite+memory"), ManualWallClock()) as server:
        yield server


async def restart_with_clock_step(server, step_seconds):
    """Restarts with a new clock, because a new process has no record of the previous time."""
    await server.__aexit__()
    wall_time, server.clock = server.clock.time, ManualWallClock()
    server.clock.time = wall_time
    server.clock.advance(step_seconds)
    await server.__aenter__()


async def step_clock(server, seconds):
    await server.advance_time(seconds)


async def close_hourly_period(server):
    """Submits for ana at 12:00 and for bo at 13:05. Returns the top page of the closed period."""
    await server.put_board(windows=["hourly"])
    await server.submit("ana", 1)
    await server.advance_time(HOUR + 300)
    await server.submit("bo", 2)
    closed_page = await server.read("top", period="previous")
    assert closed_page["period"]["closed"]
    return closed_page


@pytest.mark.parametrize("move_clock", [step_clock, restart_with_clock_step])
async def test_scores_keep_their_arrival_order_after_a_backward_step(server, move_clock):
    await server.put_board(operator="latest")
    await server.submit("zoe", 5)
    await server.submit("bo", 9)
    await move_clock(server, -HOUR)
    await server.submit("ana", 5)
    await server.submit("bo", 1)
    assert await server.get_top_rows() == [(1, "zoe", 5), (2, "ana", 5), (3, "bo", 1)]


async def test_closed_period_does_not_become_current_after_a_backward_step(server, caplog):
    closed_page = await close_hourly_period(server)
    await server.advance_time(-HOUR)
    await server.submit("cy", 3)
    assert await server.get_top_rows() == [(1, "cy", 3), (2, "bo", 2)]
    assert await server.read("top", period="previous") == closed_page
    assert caplog.messages == ["the machine's clock stepped back by 3600 seconds"]


@pytest.mark.parametrize(("move_clock", "seconds"), [(restart_with_clock_step, HOUR), (step_clock, 2 * DAY)])
async def test_closed_period_rejects_scores_when_the_wall_clock_reenters_it(server, move_clock, seconds):
    closed_page = await close_hourly_period(server)
    await move_clock(server, -seconds)
    await server.advance_time(seconds - HOUR)
    problem = await server.submit("cy", 3, at="2026-03-04T12:05:00Z", expect="period_closed")
    assert "hourly" in problem["detail"]
    await server.advance_time(HOUR)
    await server.submit("cy", 3)
    assert await server.get_top_rows() == [(1, "cy", 3), (2, "bo", 2)]
    assert await server.read("top", period="2026-03-04T12:00Z") == closed_page
    assert (await server.verify())["faults"] == 0


async def test_rate_limits_reset_and_tokens_expire_while_the_wall_clock_is_behind(server):
    await server.put_board(max_per_minute=1)
    player = server.with_key((await server.create_session("ana", ttl_seconds=60))["token"])
    await server.submit("ana", 1)
    await server.advance_time(-HOUR)
    await server.submit("ana", 2, expect="rate_limited")
    await server.advance_time(122)
    await server.submit("ana", 2)
    await player.read("top", expect="token_expired")


@pytest.mark.parametrize(("backward_seconds", "forward_seconds"), [(HOUR, 2 * HOUR), (365 * DAY, 0)])
def test_server_clock_converges_to_the_wall_clock(backward_seconds, forward_seconds):
    clock = ManualWallClock()
    clock.allocate_timestamps(1)
    clock.advance(-backward_seconds)
    clock.allocate_timestamps(1)
    clock.advance(forward_seconds)
    assert clock.now() == clock.time <= clock.allocate_timestamps(1)[0] <= clock.time + 1
