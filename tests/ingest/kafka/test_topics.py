import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.ingest.kafka.helpers import RESPOND_ASYNC_HEADERS, queue_score, wait_for_lag, wait_for_top_rows
from tests.polling import wait_until
from toprank.ingest.kafka.consumer import Consumer
from toprank.problem import StartupError


async def create_topic(topic, name, config, partition_count=1):
    async with topic.connect_admin() as admin:
        await admin.create_topics([NewTopic(name, partition_count, 1, topic_configs=config)])
    await wait_until(lambda: topic.get_partitions(name))


async def set_cleanup_policy(topic, policy):
    config = {"cleanup.policy": policy, "message.timestamp.type": "LogAppendTime"}
    async with topic.connect_admin() as admin:
        await admin.alter_configs(
            [ConfigResource(ConfigResourceType.TOPIC, topic.kafka_settings.topic, config)]
        )


@pytest.mark.parametrize(
    ("attribute", "policy"),
    [("topic", "compact"), ("topic", "delete,compact"), ("rejected_topic", "compact")],
)
async def test_a_compacted_topic_is_refused_at_startup(topic, attribute, policy):
    name = getattr(topic.kafka_settings, attribute)
    await create_topic(topic, name, {"cleanup.policy": policy})
    with pytest.raises(StartupError, match=f"{name} has cleanup.policy={policy}"):
        async with topic.create_server():
            pass


async def test_no_score_is_queued_while_the_topic_is_compacted(topic):
    async with topic.create_server() as api:
        await api.put_board()
        await set_cleanup_policy(topic, "compact")

        async def get_problem_detail():
            await asyncio.sleep(0.05)
            return (
                await api.submit_batch(
                    [{"player": "A", "score": 1}], headers=RESPOND_ASYNC_HEADERS, expect=[202, 503]
                )
            ).get("detail")

        assert "cleanup.policy=compact" in await wait_until(get_problem_detail, 10)
        await topic.produce({"player": "A", "score": 2})
        await wait_for_top_rows(api, [(1, "A", 2)])
        await set_cleanup_policy(topic, "delete")
        await queue_score(api, "A", 3)
        await wait_for_top_rows(api, [(1, "A", 3)])


async def test_deleted_topics_are_recreated_with_the_configured_settings(topic):
    names = [topic.kafka_settings.topic, topic.kafka_settings.rejected_topic]
    async with topic.create_server() as api:
        await api.put_board(operator="sum")
        await queue_score(api, "A", 1)
        await topic.produce(b"{")
        await topic.read_rejections(1)
        await wait_for_top_rows(api, [(1, "A", 1)])
        await wait_for_lag(api, 0)
        async with topic.connect_admin() as admin:
            await admin.delete_topics(names)
        await queue_score(api, "A", 1)
        await wait_for_top_rows(api, [(1, "A", 2)])

        assert len(await topic.get_partitions(topic.kafka_settings.topic)) == topic.kafka_settings.partitions
        assert (await topic.get_config(topic.kafka_settings.topic))[
            "message.timestamp.type"
        ] == "LogAppendTime"
        assert await topic.get_partitions(topic.kafka_settings.rejected_topic)
        assert await api.get_metric("toprank_kafka_gaps_total") == 1


async def test_no_message_is_skipped_when_another_client_recreates_the_topic(topic, monkeypatch):
    async def save_checkpoints_and_run(consumer, group_id):
        """The periodic save may happen between the end of one consumer and the start of the next."""
        await consumer._checkpoints.save()
        await run_consumer(consumer, group_id)

    run_consumer = Consumer.run
    monkeypatch.setattr(Consumer, "run", save_checkpoints_and_run)
    async with topic.create_server() as api:
        await api.put_board(operator="sum")
        await topic.produce({"player": "A", "score": 1})
        await wait_for_top_rows(api, [(1, "A", 1)])
        await wait_for_lag(api, 0)

        def recreate_topic():
            async def recreate_and_produce():
                async with topic.connect_admin() as admin:
                    await admin.delete_topics([topic.kafka_settings.topic])
                config = {"message.timestamp.type": "LogAppendTime"}
                await create_topic(topic, topic.kafka_settings.topic, config, topic.kafka_settings.partitions)
                await topic.produce(*[{"player": "B", "score": 1}] * 3)

            asyncio.run(recreate_and_produce())

        # Blocks the server's event loop, so that it never observes the topic as missing or shorter.
        with ThreadPoolExecutor() as executor:
            executor.submit(recreate_topic).result()
        await wait_for_top_rows(api, [(1, "B", 3), (2, "A", 1)])


async def test_a_topic_with_the_default_timestamp_type_gets_log_append_time(topic):
    await create_topic(topic, topic.kafka_settings.topic, {"retention.ms": "123456789"})
    async with topic.create_server():

        async def get_updated_config():
            config = await topic.get_config(topic.kafka_settings.topic)
            return config["message.timestamp.type"] == "LogAppendTime" and config

        assert (await wait_until(get_updated_config, 10))["retention.ms"] == "123456789"
