import asyncio
from datetime import UTC, datetime, timedelta
from pathlib import Path
from shutil import copytree

import pytest
from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import RecordsToDelete
from aiokafka.protocol.admin import DeleteGroupsRequest

from tests.harness import Server
from tests.ingest.kafka.helpers import queue_score, wait_for_lag, wait_for_top_rows
from tests.polling import wait_until
from toprank.engine.backends import create_store
from toprank.engine.runtime.clock import Clock
from toprank.store.backup import restore_from_backup

FORMAT_1_DIRECTORY = Path(__file__).parents[2] / "stored" / "format-1"


@pytest.fixture
def restore_server(topic, make_settings, tmp_path):
    """Restores `backup` into a new store. Returns a server for it, not yet started, on the same topic."""

    async def restore_server(backup, stack="sqlite+memory"):
        (path := tmp_path / "backup").write_bytes(backup)
        settings = make_settings(stack)
        await restore_from_backup(path, create_store(settings["data"], settings["store"]))
        return Server({**settings, "kafka": topic.kafka_settings}, Clock())

    return restore_server


async def create_backup(api):
    return (await api.send("POST", "/v1/backup")).raise_for_status().content


async def create_backup_without_kafka(server):
    async with Server({**server.settings, "kafka": None}, Clock()) as api:
        return await create_backup(api)


async def produce_scores(topic, player, count=1):
    await topic.produce(*[{"player": player, "score": 1}] * count)


async def back_up_after_two_scores(topic):
    """Returns the stopped server and its backup."""
    async with topic.create_server() as original:
        await original.put_board(operator="sum")
        await produce_scores(topic, "A", 2)
        await wait_for_top_rows(original, [(1, "A", 2)])
    return original, await create_backup_without_kafka(original)


async def get_group_offset(topic, group_id):
    async with topic.connect_admin() as admin:
        offsets = await admin.list_consumer_group_offsets(group_id)
    return sum(metadata.offset for metadata in offsets.values())


@pytest.mark.parametrize("stack", ["sqlite+memory", "postgres+redis"])
async def test_a_restored_store_consumes_exactly_the_messages_after_the_backup(topic, restore_server, stack):
    async with topic.create_server() as original:
        await original.put_board(operator="sum", max_score=1)
        await topic.produce({"player": "refused", "score": 9}, {"player": "A", "score": 1})
        await wait_for_top_rows(original, [(1, "A", 1)])
        await wait_for_lag(original, 0)
        await original.put_board(operator="sum", max_score=9)  # A replay would now accept the first message.
    backup = await create_backup_without_kafka(original)
    async with original:
        await produce_scores(topic, "A", 2)
        await queue_score(original, "B", 1)
        await wait_for_top_rows(original, [(1, "A", 3), (2, "B", 1)])
        await wait_for_lag(original, 0)

    async with await restore_server(backup, stack) as restored:
        await wait_for_lag(restored, 0)
        assert await restored.get_top_rows() == [(1, "A", 3), (2, "B", 1)]
        assert restored.engine.writer.stats.outcome_counts == {"accepted": 3}


async def test_restored_copies_and_the_original_store_each_consume_every_message(topic, restore_server):
    async with topic.create_server() as original:
        await original.put_board(operator="sum")
        async with (
            await restore_server(await create_backup(original)) as copy,
            await restore_server(await create_backup(copy)) as second_copy,
            AIOKafkaProducer(bootstrap_servers=topic.url) as producer,
        ):
            for partition in range(topic.kafka_settings.partitions):
                message = b'{"board": "b", "player": "A", "score": 1}'
                await producer.send_and_wait(topic.kafka_settings.topic, message, partition=partition)
            for api in (original, copy, second_copy):
                await wait_for_top_rows(api, [(1, "A", 2)])


async def test_a_running_server_saves_checkpoints(topic, restore_server):
    async with topic.create_server() as original:
        await original.put_board(operator="sum")
        await produce_scores(topic, "A", 3)

        async def has_checkpoint():
            return any(
                topic.kafka_settings.topic in name
                for name in await original.engine.store.read().get_settings()
            )

        await wait_until(has_checkpoint, 15)
        backup = await create_backup(original)
    async with await restore_server(backup) as restored:
        await wait_for_lag(restored, 0)
        assert await restored.get_top_rows() == [(1, "A", 3)]
        assert restored.engine.writer.stats.outcome_counts == {}


async def test_a_period_stays_open_until_the_replay_has_caught_up(topic, restore_server):
    async with topic.create_server() as original:
        await wait_for_lag(original, 0)
        end = datetime.now(UTC) + timedelta(seconds=4)
        await original.put_board(windows=[{"name": "cup", "end": end}], grace_seconds=0)
        await original.submit("A", 2)
        backup = await create_backup(original)
        await produce_scores(topic, "B")
        await wait_for_top_rows(original, [(1, "A", 2), (2, "B", 1)])
        await wait_for_lag(original, 0)
    await asyncio.sleep((end - datetime.now(UTC)).total_seconds())
    async with await restore_server(backup) as restored:

        async def get_revision():
            return (await restored.read("top"))["period"].get("revision")

        assert await wait_until(get_revision) == 1
        assert await restored.get_top_rows() == [(1, "A", 2), (2, "B", 1)]


async def test_a_checkpoint_is_ignored_after_the_topic_is_recreated(topic, restore_server):
    original, backup = await back_up_after_two_scores(topic)
    async with original:
        async with topic.connect_admin() as admin:
            await admin.delete_topics([topic.kafka_settings.topic])
        for _ in range(3):
            await queue_score(original, "B", 1)
        await produce_scores(topic, "B", 3)
        await wait_for_top_rows(original, [(1, "B", 6), (2, "A", 2)])
        await wait_for_lag(original, 0)
    async with await restore_server(backup) as restored:
        await wait_for_lag(restored, 0)
        assert await restored.get_top_rows() == [(1, "B", 6), (2, "A", 2)]


@pytest.mark.parametrize(("oldest_offset", "expected_gaps"), [(2, 0), (3, 1)])
async def test_only_messages_deleted_after_the_checkpoint_are_a_gap(
    topic, restore_server, oldest_offset, expected_gaps
):
    original, backup = await back_up_after_two_scores(topic)
    async with original:
        await produce_scores(topic, "A", 3)
        await wait_for_top_rows(original, [(1, "A", 5)])
        await wait_for_lag(original, 0)
    async with topic.connect_admin() as admin:
        await admin.delete_records(
            {TopicPartition(topic.kafka_settings.topic, 0): RecordsToDelete(oldest_offset)}
        )
    async with await restore_server(backup) as restored:
        await wait_for_lag(restored, 0)
        assert await restored.get_top_rows() == [(1, "A", 5 - expected_gaps)]
        assert await restored.get_metric("toprank_kafka_gaps_total") == expected_gaps


async def test_a_format_1_store_keeps_its_group_and_its_backup_replays_the_topic(topic, restore_server):
    copytree(FORMAT_1_DIRECTORY / "data", topic.server_settings["data"], dirs_exist_ok=True)
    async with topic.create_server() as upgraded:
        await upgraded.put_board(operator="sum")
        await produce_scores(topic, "A", 2)
        await wait_for_top_rows(upgraded, [(1, "A", 2)])
        await wait_for_lag(upgraded, 0)
    assert await get_group_offset(topic, topic.kafka_settings.prefix) == 2

    restored = await restore_server((FORMAT_1_DIRECTORY / "backup").read_bytes())
    async with Server({**restored.settings, "kafka": None}, Clock()) as api:
        await api.put_board(operator="sum")
    async with restored:
        await wait_for_lag(restored, 0)
        assert await restored.get_top_rows() == [(1, "A", 2)]
        assert (
            await get_group_offset(topic, f"{topic.kafka_settings.prefix}.{restored.engine.store.epoch}") == 2
        )


async def test_a_store_whose_group_has_no_offsets_does_not_replay_the_topic(topic):
    async with topic.create_server() as api:
        await api.put_board(operator="sum", max_score=1)
        await topic.produce({"player": "refused", "score": 9}, {"player": "A", "score": 1})
        await wait_for_top_rows(api, [(1, "A", 1)])
        await wait_for_lag(api, 0)
        await api.put_board(operator="sum", max_score=9)

    async def delete_group():
        """Has the same effect as the expiry of its offsets. It fails until the group is empty."""
        async with topic.connect_admin() as admin:
            coordinator = await admin.find_coordinator(topic.kafka_settings.prefix)
            response = await admin._send_request(
                DeleteGroupsRequest([topic.kafka_settings.prefix]), coordinator
            )
        return response.results == [(topic.kafka_settings.prefix, 0)]

    await wait_until(delete_group)
    await produce_scores(topic, "A")
    async with topic.create_server() as api:
        await wait_for_lag(api, 0)
        assert await api.get_top_rows() == [(1, "A", 2)]
