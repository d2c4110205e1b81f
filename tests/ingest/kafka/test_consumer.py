import asyncio
import json
from dataclasses import replace

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.producer import message_accumulator
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from tests.ingest.kafka.helpers import wait_for_lag, wait_for_top_rows


class Latin1Name(str):
    def encode(self, *_):
        return super().encode("latin-1")


async def send_batch(producer, topic, partition, records):
    batch = producer.create_batch()
    for player, header_name in records:
        # The padding makes the batch compressible. Otherwise the producer sends it uncompressed.
        value = json.dumps({"board": "b", "player": player, "score": 1}).encode() + b" " * 200
        batch.append(key=None, value=value, timestamp=None, headers=[(header_name, b"v"), ("empty", None)])
    await (await producer.send_batch(batch, topic.kafka_settings.topic, partition=partition))


@pytest.fixture
def python_batch_builder(monkeypatch):
    """Unlike the compiled builder, it calls `encode` on each header name."""
    monkeypatch.setattr(message_accumulator, "DefaultRecordBatchBuilder", _DefaultRecordBatchBuilderPy)


@pytest.mark.usefixtures("python_batch_builder")
async def test_only_the_record_with_a_non_utf8_header_name_is_rejected(topic):
    codecs = [None, "gzip", "snappy", "lz4", "zstd"]
    invalid_name = Latin1Name("é")
    records = [("A", "é"), ("invalid", invalid_name), ("A", "é"), ("invalid", invalid_name), ("A", "a")]
    async with topic.create_server() as api:
        await api.put_board(operator="sum")
        for codec in codecs:
            async with AIOKafkaProducer(bootstrap_servers=topic.url, compression_type=codec) as producer:
                await send_batch(producer, topic, 0, records)
                await send_batch(producer, topic, 1, [("B", "a")])
        async with AIOKafkaProducer(
            bootstrap_servers=topic.url, transactional_id=topic.kafka_settings.prefix
        ) as producer:
            await producer.begin_transaction()
            await send_batch(producer, topic, 0, records)
            await producer.abort_transaction()
        await topic.produce({"player": "C", "score": 1})
        await wait_for_top_rows(api, [(1, "A", 15), (2, "B", 5), (3, "C", 1)])
        rejections = await topic.read_rejections(10)
    assert [(rejection["partition"], rejection["offset"]) for rejection in rejections] == [
        (0, offset) for offset in range(25) if offset % 5 in (1, 3)
    ]
    for rejection in rejections:
        assert (rejection["code"], json.loads(rejection["message"])["player"]) == ("malformed", "invalid")
        assert "header name" in rejection["detail"]


async def test_a_consumer_that_loses_all_partitions_logs_no_error(topic, caplog):
    topic.server_settings["kafka"] = replace(topic.kafka_settings, partitions=1)
    async with topic.create_server() as api:
        await api.put_board(operator="sum")
        await topic.produce({"player": "A", "score": 1})
        await wait_for_top_rows(api, [(1, "A", 1)])
        await wait_for_lag(api, 0)
        # Partitions are assigned in order of member id, which starts with the client id.
        async with AIOKafkaConsumer(
            topic.kafka_settings.topic,
            bootstrap_servers=topic.url,
            group_id=topic.kafka_settings.prefix,
            client_id="a",
            enable_auto_commit=False,
            heartbeat_interval_ms=500,
        ) as other_member:
            assert other_member.assignment()
            await asyncio.sleep(1.5)  # Three polls of the server's consumer.
        await topic.produce({"player": "A", "score": 1})
        await wait_for_top_rows(api, [(1, "A", 2)])
    assert [record.message for record in caplog.records if record.name == "toprank"] == []
