"""A period with no submissions has no row to close, so a read computes whether it is closed."""

from datetime import datetime, timedelta

from tests.harness import DAY, START


async def test_an_empty_period_is_not_closed_while_scores_for_it_may_be_queued(api):
    end = datetime.fromisoformat(START) + timedelta(hours=1)
    await api.put_board(windows=[{"name": "cup", "start": START, "end": end}])

    async def get_closed_flags():
        (listed_period,) = (await api.read("periods"))["periods"]
        return (await api.read("top"))["period"]["closed"], listed_period["closed"]

    api.engine.watermark.set_queue_time(api.clock.now())
    await api.advance_time(DAY)
    assert await get_closed_flags() == (False, False)
    api.engine.watermark.set_queue_time(api.clock.now())
    await api.advance_time(2)
    assert await get_closed_flags() == (True, True)
