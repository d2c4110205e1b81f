"""Read-your-writes also holds for a duplicate request, which writes nothing."""

import pytest

from toprank.engine.runtime.tasks import BackgroundTasks


@pytest.fixture(autouse=True)
def _disable_polling(monkeypatch):
    """Extends the interval between one server's commit and the other server's next poll indefinitely."""
    monkeypatch.setattr(BackgroundTasks, "run_periodically", lambda *_: None)


@pytest.fixture
async def servers(pair):
    server_a, server_b = pair
    await server_a.put_board()
    await server_a.submit("ana", 1, id="a")
    await server_b.submit("bo", 2, id="b")
    await server_b.wait_until_ready()
    assert await server_b.get_top_rows() == [(1, "bo", 2), (2, "ana", 1)]
    return pair


async def test_duplicate_submission_is_visible_on_the_responding_server(servers):
    for server in servers:
        await server.submit("cy", 3, id="c")
    assert await servers[1].get_top_rows() == [(1, "cy", 3), (2, "bo", 2), (3, "ana", 1)]


@pytest.mark.parametrize(
    ("method", "path"), [("DELETE", "/v1/boards/b/players/ana/scores/a"), ("PUT", "/v1/players/ana/ban")]
)
async def test_repeated_moderation_is_visible_on_the_responding_server(servers, method, path):
    for server in servers:
        await server.call(method, path)
    assert await servers[1].get_top_rows() == [(1, "bo", 2)]


async def test_ban_is_visible_on_the_responding_server_if_another_ran_its_job(servers, monkeypatch):
    server_a, server_b = servers
    start = server_b.engine.jobs.start

    async def start_after_other_server_finishes(job_id):
        await server_a.engine.jobs.finish_all()
        return await start(job_id)

    monkeypatch.setattr(server_b.engine.jobs, "start", start_after_other_server_finishes)
    await server_b.call("PUT", "/v1/players/ana/ban")
    assert await server_b.get_top_rows() == [(1, "bo", 2)]
