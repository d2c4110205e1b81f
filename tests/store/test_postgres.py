"""PostgreSQL-specific behaviour: concurrent servers, outages and invalid URLs."""

import asyncio
import traceback
from contextlib import contextmanager
from functools import partial

import asyncpg
import pytest

from stack import Postgres
from stack.ports import HOST, find_free_port
from tests.polling import wait_until
from toprank.problem import StartupError
from toprank.store import Store
from toprank.store.driver import Call, Query, StoreUnavailableError
from toprank.store.postgres import PostgresDriver, connections
from toprank.store.rows import PartitionRow

PASSWORD = "hunter2"
FROM_TOPRANK_SESSIONS = (
    "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'toprank'"
)


def build_partition(partition_id, position=0):
    return PartitionRow(partition_id, 1, position, 7, 0)


async def save_partitions(store, *rows):
    async with store.write() as session:
        session.save_partitions(rows)


async def lock_partitions(store, *partitions):
    async with store.write() as session:
        return await session.lock_partitions(partitions)


wait_for_store = partial(wait_until, ignored_errors=StoreUnavailableError, interval_seconds=0.02)


async def wait_for_lock_waiters(admin, count):
    await wait_for_store(
        lambda: admin.fetchval(
            f"SELECT count(*) = {count} {FROM_TOPRANK_SESSIONS} AND wait_event_type = 'Lock'"
        )
    )


@pytest.fixture
async def store(database, open_store):
    store = await open_store(PostgresDriver(database))
    await save_partitions(store, build_partition(1), build_partition(2))
    return store


@pytest.fixture
async def admin(database):
    connection = await asyncpg.connect(database)
    yield connection
    await connection.close()


@pytest.fixture(scope="module")
def dedicated_postgres():
    with Postgres() as server:
        rules = server.directory / "data" / "pg_hba.conf"
        rules.write_text("host all guarded all scram-sha-256\n" + rules.read_text())
        server.restart()
        yield server


async def test_horizon_includes_a_transaction_that_commits_after_a_newer_one(store):
    async with store.write() as slow_session:
        slow_session.save_partitions([build_partition(1, 1)])
        await slow_session.flush()
        await save_partitions(store, build_partition(2, 1))
        session = store.read()
        horizon = session.get_horizon()
        assert await session.get_partitions_since(0) == {1: build_partition(1), 2: build_partition(2, 1)}
    assert (await store.read().get_partitions_since(await horizon))[1] == build_partition(1, 1)

    async def has_no_new_partitions():
        return not await store.read().get_partitions_since(await store.read().get_horizon())

    await wait_for_store(has_no_new_partitions)


async def test_commits_are_durable_when_the_database_disables_synchronous_commit(store, admin):
    assert await admin.fetchval("SHOW synchronous_commit") == "off"
    call = Call(Query("SELECT current_setting('synchronous_commit') AS value", returns=("value",)))
    transaction = await store.driver.begin_transaction()
    await transaction.commit([call])
    await transaction.release()
    assert call.result == [["on"]]


async def test_blocked_writers_do_not_block_reads_and_connections_are_bounded(store, admin):
    async with store.write() as holder:
        await holder.lock_partitions([1])
        writers = [asyncio.create_task(lock_partitions(store, 1)) for _ in range(30)]
        await wait_for_lock_waiters(admin, 7)
        assert all(await asyncio.gather(*(store.read().get_partitions(range(3)) for _ in range(30))))
        assert await admin.fetchval(f"SELECT count(*) {FROM_TOPRANK_SESSIONS}") == 12
    assert await asyncio.gather(*writers) == [{1: build_partition(1)}] * 30


async def test_cancelled_writers_leak_no_locks_or_connections(store, admin):
    async with store.write() as holder:
        await holder.lock_partitions([2])
        for _ in range(3):
            writers = [asyncio.create_task(lock_partitions(store, 1, 2)) for _ in range(10)]
            await wait_for_lock_waiters(admin, 7)
            for writer in writers:
                writer.cancel()
            await asyncio.wait(writers)
            await wait_for_lock_waiters(admin, 0)
        assert await lock_partitions(store, 1) == {1: build_partition(1)}
        assert await admin.fetchval(f"SELECT count(*) {FROM_TOPRANK_SESSIONS}") == 9


async def test_a_frozen_server_loses_its_locks_and_cannot_commit(database, store, open_store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(connections.SETTINGS, "idle_in_transaction_session_timeout", "500ms")
        frozen = await open_store(PostgresDriver(database))
    with pytest.raises(StoreUnavailableError):
        async with frozen.write() as session:
            session.save_partitions([build_partition(1, 99)])
            await session.flush()
            assert await lock_partitions(store, 1) == {1: build_partition(1)}
    assert await lock_partitions(frozen, 1) == {1: build_partition(1)}


async def test_deadlock_victim_cannot_commit_after_catching_the_error(store):
    barrier = asyncio.Barrier(2)

    async def lock_in_order(first, second):
        async with store.write() as session:
            await session.lock_partitions([first])
            await barrier.wait()
            try:
                await session.lock_partitions([second])
            except StoreUnavailableError as error:
                causes.append(error.detail)

    causes = []
    outcomes = await asyncio.gather(lock_in_order(1, 2), lock_in_order(2, 1), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {StoreUnavailableError, type(None)}
    assert ["deadlock" in cause for cause in causes] == [True]


@pytest.mark.parametrize(
    ("condition", "cause"), [("disk_full", "disk is full"), ("query_canceled", "timed out")]
)
async def test_outage_error_omits_the_original_database_message(store, condition, cause):
    with pytest.raises(StoreUnavailableError, match=cause) as raised:
        async with store.write() as session:
            session.execute(f"DO $$ BEGIN RAISE {condition} USING MESSAGE = 'db.internal'; END $$")
    assert "db.internal" not in raised.value.detail


async def test_a_read_only_database_serves_reads_and_later_writes_again(store, admin):
    name = await admin.fetchval("SELECT current_database()")
    await admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    await admin.execute(f"SELECT pg_terminate_backend(pid, 5000) {FROM_TOPRANK_SESSIONS}")
    await wait_for_store(lambda: store.read().get_partitions(range(3)))
    with pytest.raises(StoreUnavailableError, match="read-only"):
        await save_partitions(store, build_partition(3))
    await admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
    assert await lock_partitions(store, 1) == {1: build_partition(1)}


@contextmanager
def stop_temporarily(server):
    server.stop()
    yield
    server.start()


@contextmanager
def kill_temporarily(server):
    server.kill()
    yield
    server.start()


@contextmanager
def pause_temporarily(server):
    server.pause()
    try:
        yield
    finally:
        server.resume()


@pytest.mark.parametrize("outage", [stop_temporarily, kill_temporarily, pause_temporarily])
async def test_calls_fail_during_an_outage_and_work_after_it(dedicated_postgres, open_store, outage):
    store = await open_store(PostgresDriver(dedicated_postgres.create_database()))
    await save_partitions(store, build_partition(1, 5))
    await store.read().get_settings()

    async def fails_without_waiting():
        attempt = asyncio.ensure_future(lock_partitions(store, 1))
        await asyncio.sleep(0)
        failed_immediately = attempt.done()
        with pytest.raises(StoreUnavailableError):
            await attempt
        return failed_immediately

    with outage(dedicated_postgres):
        calls = [call for _ in range(20) for call in (lock_partitions(store, 1), store.read().get_settings())]
        for error in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(error, StoreUnavailableError)
            assert HOST not in error.detail
        await wait_for_store(fails_without_waiting)
    assert await wait_for_store(lambda: lock_partitions(store, 1)) == {1: build_partition(1, 5)}
    assert await store.read().get_partitions(range(3)) == {1: build_partition(1, 5)}


@pytest.fixture(scope="module")
def password_auth_address(dedicated_postgres):
    async def create_role_and_database():
        admin = await asyncpg.connect(dedicated_postgres.url)
        await admin.execute(f"CREATE ROLE guarded LOGIN PASSWORD '{PASSWORD}'")
        await admin.execute("CREATE DATABASE latin TEMPLATE template0 ENCODING 'LATIN1'")
        await admin.close()

    asyncio.run(create_role_and_database())
    return dedicated_postgres.address


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("mysql://guarded:{password}@{address}/postgres", "must look like"),
        ("postgresql://{host}:{password}/x@{address}/postgres", "must look like"),
        ("postgresql://guarded:{password}@{host}:port/postgres", "must look like"),
        ("postgresql://guarded:{password}@{address}/postgres?sslmode=maybe", "`sslmode` must be one of"),
        ("postgresql://guarded:{password}@{address}/postgres?sslmode", "must look like"),
        ("postgresql://guarded:{password}@{address}/postgres?sslmode=require", "does not accept TLS"),
        ("postgresql://guarded:{password}@{address}/postgres?connect_timeout=2", "not supported"),
        ("postgresql://guarded:{password}@{host}:{unused}/postgres", "cannot be reached"),
        ("postgresql://guarded:{password}@{address}/missing", "does not exist"),
        ("postgresql://guarded:{password}x@{address}/postgres", "user name or password"),
        ("postgresql://guarded@{address}/postgres", "user name or password"),
        ("postgresql://guarded:{password}@{address}/latin", "must be UTF8, got LATIN1"),
        ("postgresql://guarded:{password}@{address}/postgres", "lacks a privilege"),
    ],
)
async def test_startup_error_gives_the_cause_in_one_line_without_the_password(
    password_auth_address, url, cause
):
    url = url.format(password=PASSWORD, address=password_auth_address, host=HOST, unused=find_free_port())
    with pytest.raises(StartupError, match=cause) as raised:
        await Store(PostgresDriver(url)).open()
    assert "\n" not in str(raised.value)
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


async def test_a_server_frozen_within_a_statement_loses_its_locks(store, monkeypatch):
    frozen = await store.driver._database.connect()
    await frozen.execute("BEGIN; SELECT FROM lanes FOR UPDATE")
    # PostgreSQL now waits for the rest of the statement, and does not count that as idle.
    await frozen.prepare("SELECT 1")
    monkeypatch.setitem(connections.SETTINGS, "idle_in_transaction_session_timeout", "1s")
    assert await lock_partitions(store, 1) == {1: build_partition(1)}


async def test_standby_is_skipped_or_rejected(dedicated_postgres, open_store):
    with Postgres() as standby:
        standby.stop()
        (standby.directory / "data" / "standby.signal").touch()
        standby.start()
        with pytest.raises(StartupError, match="is a standby"):
            await Store(PostgresDriver(standby.url)).open()
        multi_host_url = dedicated_postgres.url.replace("@", f"@{standby.address},")
        await save_partitions(await open_store(PostgresDriver(multi_host_url)), build_partition(1))


async def test_the_probe_keeps_its_connection_without_pg_terminate_backend(
    dedicated_postgres, password_auth_address, open_store, monkeypatch, caplog
):
    monkeypatch.setattr(connections, "_PROBE_INTERVAL_SECONDS", 0.01)
    url = dedicated_postgres.create_database()
    admin = await asyncpg.connect(url)
    await admin.execute("GRANT CREATE ON SCHEMA public TO guarded")
    await admin.execute("REVOKE EXECUTE ON FUNCTION pg_terminate_backend FROM PUBLIC")
    await open_store(PostgresDriver(url.replace("toprank@", f"guarded:{PASSWORD}@")))
    probes = set()

    async def has_probed_repeatedly():
        rows = await admin.fetch(
            f"SELECT pid, query_start {FROM_TOPRANK_SESSIONS} AND query <> 'COMMIT' AND state = 'idle'"
        )
        probes.update(map(tuple, rows))
        return len(probes) >= 10

    await wait_for_store(has_probed_repeatedly)
    await admin.close()
    assert len({pid for pid, _ in probes}) == 1
    assert dedicated_postgres.read_output().count("permission denied for function pg_terminate_backend") == 1
    assert caplog.text.count("pg_terminate_backend") == 1
