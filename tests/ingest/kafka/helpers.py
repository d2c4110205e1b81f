import asyncio
import json
import uuid
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from tests.harness import Server
from tests.polling import wait_until
from toprank.engine.runtime.clock import Clock
from toprank.ingest.kafka.settings import KafkaSettings

RESPOND_ASYNC_HEADERS = {"prefer": "respond-async"}


class Topic:
    """The settings of a server with uniquely named topics, and external Kafka clients for those topics."""

    def __init__(self, kafka, settings):
        self.url = kafka.url
        self.kafka_settings = KafkaSettings(kafka.url, prefix=uuid.uuid4().hex, partitions=2)
        self.server_settings = {**settings, "kafka": self.kafka_settings}

    def create_server(self):
        return Server(self.server_settings, Clock())

    async def produce(self, *messages, **options):
        async with AIOKafkaProducer(bootstrap_servers=self.url, **options) as producer:
            if "transactional_id" in options:
                await producer.begin_transaction()
            for message in messages:
                value = (
                    json.dumps({"board": "b", **message}).encode() if isinstance(message, dict) else message
                )
                await producer.send(self.kafka_settings.topic, value, key=b"k", partition=0)
            if "transactional_id" in options:
                await producer.commit_transaction()

    async def read_rejections(self, count):
        async with AIOKafkaConsumer(
            self.kafka_settings.rejected_topic, bootstrap_servers=self.url, auto_offset_reset="earliest"
        ) as consumer:
            return [json.loads((await asyncio.wait_for(consumer.getone(), 30)).value) for _ in range(count)]

    @asynccontextmanager
    async def connect_admin(self):
        admin = AIOKafkaAdminClient(bootstrap_servers=self.url)
        await admin.start()
        try:
            yield admin
        finally:
            await admin.close()

    async def get_config(self, name):
        """Returns the effective settings of the topic `name`, or {} if it does not exist."""
        async with self.connect_admin() as admin:
            (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
        return {key: value for key, value, *_ in response.resources[0][4]}

    async def get_partitions(self, name):
        async with self.connect_admin() as admin:
            # A request for all topics, because one that names a missing topic creates it.
            topics = await admin.describe_topics()
        return next((topic["partitions"] for topic in topics if topic["topic"] == name), [])


async def wait_for_top_rows(api, expected, **query):
    async def has_expected_rows():
        return await api.get_top_rows(**query) == expected

    await wait_until(has_expected_rows)


async def wait_for_lag(api, expected):
    async def has_expected_lag():
        await asyncio.sleep(0.05)
        return await api.get_metric("toprank_kafka_lag_messages") == expected

    await wait_until(has_expected_lag)


async def queue_score(api, player, score):
    """Retries after a 503 with the same id, as a client does."""
    body = {"player": player, "score": score, "id": uuid.uuid4().hex}

    async def is_queued():
        return (
            await api.send("POST", "/v1/boards/b/scores", body, headers=RESPOND_ASYNC_HEADERS)
        ).status_code == 202

    await wait_until(is_queued)
