import asyncio
import os
from contextlib import nullcontext

import asyncpg
import pytest

from stack import Postgres, Service
from stack.ports import HOST
from stack.programs import require_program
from tests.polling import wait_until
from toprank.problem import StartupError
from toprank.store.driver import Call, Query, StoreUnavailableError
from toprank.store.postgres import PostgresDriver
from toprank.store.rows import PartitionRow


class PgBouncer(Service):
    """Transaction pooling, with fewer server connections than clients, assigned round-robin."""

    def __init__(self, postgres):
        super().__init__()
        self._postgres = postgres

    @property
    def url(self):
        return f"postgresql://toprank@{self.address}"

    def build_command(self):
        settings = self.directory / "pgbouncer.ini"
        settings.write_text(
            f"[databases]\n* = host={HOST} port={self._postgres.port} user=toprank\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )
        return [require_program("pgbouncer"), *(["--user", "nobody"] if os.geteuid() == 0 else []), settings]

    def is_ready(self):
        return "process up" in self.read_output()


async def test_settings_apply_through_a_transaction_pooler_and_do_not_leak(postgres, database, open_store):
    with PgBouncer(postgres) as pooler:
        url = f"{pooler.url}/{database.rpartition('/')[2]}"
        store = await open_store(PostgresDriver(url))
        async with store.write() as session:
            session.save_partitions([PartitionRow(1, 1, 0, 0, 0)])

        async def increment():
            async with store.write() as session:
                row = (await session.lock_partitions([1]))[1]
                session.save_partitions([row._replace(position=row.position + 1)])
            call = Call(Query("SELECT current_setting('enable_seqscan') AS value", returns=("value",)))
            await store.driver.run([call])
            assert call.result == [["off"]]

        await asyncio.gather(*(increment() for _ in range(40)))
        assert (await store.read().get_partitions(range(2)))[1].position == 40
        other_client = await asyncpg.connect(url)
        for _ in range(3):
            assert (
                await other_client.execute("SELECT WHERE current_setting('enable_seqscan') = 'on'")
                == "SELECT 1"
            )
        await other_client.close()


async def test_a_url_option_that_the_pooler_rejects_is_explained(postgres, open_store):
    with PgBouncer(postgres) as pooler, pytest.raises(StartupError, match="options in the URL"):
        await open_store(PostgresDriver(f"{pooler.url}/postgres?connect_timeout=2"))


@pytest.fixture(scope="module")
def primary_without_standby():
    """`client_min_messages=error` suppresses the warning about an unreplicated commit."""
    settings = {"synchronous_standby_names": "absent", "synchronous_commit": "local"}
    with Postgres({**settings, "client_min_messages": "error"}) as server:
        yield server


@pytest.mark.parametrize("connect_through", [nullcontext, PgBouncer], ids=["direct", "pooled"])
async def test_commit_without_standby_confirmation_raises(
    primary_without_standby, open_store, connect_through
):
    with connect_through(primary_without_standby) as server:
        store = await open_store(PostgresDriver(f"postgresql://toprank@{server.address}/postgres"))
        admin = await asyncpg.connect(primary_without_standby.url)

        async def save_on_standby():
            async with store.write() as session:
                session.execute("SET LOCAL synchronous_commit = on")
                session.save_partitions([PartitionRow(1, 1, 0, 0, 0)])

        save_task = asyncio.create_task(save_on_standby())
        cancel_wait_sql = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
        await wait_until(lambda: admin.fetchval(cancel_wait_sql))
        await admin.close()
        with pytest.raises(StoreUnavailableError, match="may not have replicated"):
            await save_task
