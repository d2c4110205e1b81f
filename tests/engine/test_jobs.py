from toprank.engine.moderation.player_jobs import ApplyBan


async def test_failing_job_is_retried_with_backoff_and_counted(embedded, monkeypatch):
    await embedded.put_board()
    await embedded.submit("A", 1)
    attempt_times = []

    async def fail_step(*_):
        attempt_times.append(embedded.clock.time)
        raise RuntimeError("injected failure")

    async def resume_each_second(seconds):
        for _ in range(seconds):
            embedded.clock.advance(1)
            await embedded.engine.jobs.resume_abandoned()

    with monkeypatch.context() as patch:
        patch.setattr(ApplyBan, "run_step", fail_step)
        await embedded.call("PUT", "/v1/players/A/ban", expect="internal")
        await resume_each_second(200)
    assert 5 < len(attempt_times) < 15
    assert await embedded.get_metric("toprank_job_failures_total") == len(attempt_times)
    await resume_each_second(61)
    assert await embedded.get_top_rows() == []
