"""Changes to the set of brokers. These tests share a broker that no other module uses."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest
from aiokafka import TopicPartition

from stack import Kafka
from stack.ports import HOST, find_free_port
from tests.ingest.kafka.helpers import RESPOND_ASYNC_HEADERS, queue_score, wait_for_lag, wait_for_top_rows
from tests.polling import wait_until
from toprank.ingest.kafka.clients import Clients

pytestmark = pytest.mark.xdist_group("heavy")


@pytest.fixture(scope="module")
def kafka():
    with Kafka() as broker:
        yield broker


async def test_clients_reconnect_when_the_broker_returns_at_a_new_address(kafka, topic):
    initial_tasks = asyncio.all_tasks()
    new_port = find_free_port()
    topic.server_settings["kafka"] = replace(topic.kafka_settings, servers=f"{kafka.url},{HOST}:{new_port}")
    async with topic.create_server() as api:
        await api.put_board()
        await queue_score(api, "A", 1)
        await wait_for_top_rows(api, [(1, "A", 1)])
        await wait_for_lag(api, 0)

        kafka.kill()
        kafka.set_port(new_port)
        topic.url = kafka.url
        restart_task = asyncio.create_task(asyncio.to_thread(kafka.start))
        # The old producer is left with a message that it can never deliver.
        await api.submit_batch([{"player": "A", "score": 1}], headers=RESPOND_ASYNC_HEADERS, expect=[503])
        await restart_task

        await topic.produce({"player": "B", "score": 2}, b"{")
        await wait_for_top_rows(api, [(1, "B", 2), (2, "A", 1)])
        assert (await topic.read_rejections(1))[0]["code"] == "malformed"
        await queue_score(api, "C", 3)
        await wait_for_top_rows(api, [(1, "C", 3), (2, "B", 2), (3, "A", 1)])
        await wait_for_lag(api, 0)
        await wait_until(lambda: api.engine.closer.get_delay_seconds() < 3)
    await wait_until(lambda: asyncio.all_tasks() <= initial_tasks, 5)


async def test_lag_is_unknown_while_the_broker_is_unreachable(kafka, topic):
    async with topic.create_server() as api:
        await wait_for_lag(api, 0)
        kafka.pause()
        try:
            await wait_for_lag(api, -1)
        finally:
            kafka.resume()
        await wait_for_lag(api, 0)


class TestThreeBrokers:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def start_additional_brokers(cls, kafka):
        with kafka.create_broker(2), kafka.create_broker(3):
            yield

    async def test_topics_require_two_in_sync_replicas(self, topic):
        async with topic.create_server() as api:
            await api.put_board()
            await queue_score(api, "A", 1)
            await wait_for_top_rows(api, [(1, "A", 1)])
            for name in (topic.kafka_settings.topic, topic.kafka_settings.rejected_topic):
                assert {len(partition["replicas"]) for partition in await topic.get_partitions(name)} == {3}
                assert (await topic.get_config(name))["min.insync.replicas"] == "2"

    async def test_a_coordinator_error_is_not_read_as_a_missing_offset(self, topic):
        async with topic.create_server() as api:
            await topic.produce(b"{")
            await topic.read_rejections(1)
            await wait_for_lag(api, 0)
        async with aclosing(Clients(topic.kafka_settings)) as clients:
            consumer = await clients.start_consumer(
                topic.kafka_settings.topic, group_id=topic.kafka_settings.prefix, enable_auto_commit=False
            )
            # As after a coordinator change: the request goes to a broker that returns NOT_COORDINATOR.
            coordinator = consumer._coordinator
            coordinator.coordinator_id = coordinator.coordinator_id % 3 + 1
            assert await consumer.committed(TopicPartition(topic.kafka_settings.topic, 0)) == 1
