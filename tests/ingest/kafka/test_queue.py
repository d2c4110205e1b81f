import asyncio
import json
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic, RecordsToDelete

from stack import get_certificates
from tests.harness import Server
from tests.ingest.kafka.helpers import RESPOND_ASYNC_HEADERS, wait_for_top_rows
from tests.polling import wait_until
from toprank.engine.runtime.clock import Clock
from toprank.engine.write import batch
from toprank.ingest.kafka.settings import KafkaSettings
from toprank.problem import StartupError


async def reset_group_offsets(url, settings):
    """Resets the committed offsets of a stopped consumer group to 0."""
    partitions = [TopicPartition(settings.topic, index) for index in range(settings.partitions)]
    async with AIOKafkaConsumer(
        bootstrap_servers=url, group_id=settings.prefix, enable_auto_commit=False
    ) as consumer:
        consumer.assign(partitions)
        await consumer.commit(dict.fromkeys(partitions, 0))


async def test_respond_async_queues_scores_and_preserves_batch_order(topic):
    async with topic.create_server() as api:
        await api.put_board()
        players = [f"p{n * 7 % 40}" for n in range(40)]
        scores = [*({"player": player, "score": 1} for player in players), {"player": "", "score": 1}]
        receipt = await api.submit_batch(scores, headers=RESPOND_ASYNC_HEADERS, expect=[202])
        assert (receipt["queued"], receipt["rejected"][0]["index"]) == (40, 40)
        single_receipt = await api.call(
            "POST",
            "/v1/boards/b/scores",
            {"player": "A", "score": 2**62 + 1},
            headers=RESPOND_ASYNC_HEADERS,
            expect=[202],
        )
        await wait_for_top_rows(
            api, [(1, "A", 2**62 + 1), *((n, player, 1) for n, player in enumerate(players, 2))]
        )
        assert (await api.read("players/A/history"))["submissions"][0]["id"] == single_receipt["id"]


async def test_respond_async_is_ignored_without_kafka(embedded):
    await embedded.put_board()
    assert (
        await embedded.submit_batch(
            [{"player": "A", "score": 1}], headers=RESPOND_ASYNC_HEADERS, expect=[200]
        )
    )["accepted"] == 1


async def test_invalid_messages_go_to_the_rejected_topic_and_do_not_block_the_partition(topic, monkeypatch):
    fold = batch.fold_submission
    monkeypatch.setattr(
        batch,
        "fold_submission",
        lambda board, old, new: 1 / 0 if new.columns == (13,) else fold(board, old, new),
    )
    async with topic.create_server() as api:
        await api.put_board(operator="latest", max_score=100)
        invalid_messages = [b"\xff{", None, {"player": "A"}, {"board": "missing", "player": "A", "score": 1}]
        invalid_messages += [{"player": "A", "score": 101}, {"player": "A", "score": 13}]
        await topic.produce(
            *invalid_messages,
            *({"player": "A", "score": score} for score in (9, 8, 7)),
            compression_type="zstd",
        )
        await wait_for_top_rows(api, [(1, "A", 7)])
        rejections = sorted(
            await topic.read_rejections(len(invalid_messages)), key=lambda rejection: rejection["offset"]
        )
    assert [rejection["code"] for rejection in rejections] == [
        "malformed",
        "malformed",
        "invalid",
        "board_not_found",
        "out_of_bounds",
        "internal",
    ]
    assert "`score`" in rejections[2]["detail"] and json.loads(rejections[2]["message"])["player"] == "A"


async def test_a_replay_is_idempotent_and_restores_no_erased_player_or_deleted_board(topic):
    async with topic.create_server() as api:
        for board in ("b", "deleted"):
            await api.put_board(board, operator="sum")
        await topic.produce(
            {"board": "deleted", "player": "A", "score": 1},
            {"player": "erased-player", "score": 5},
            *[{"player": "A", "score": 1}] * 3,
        )
        await wait_for_top_rows(api, [(1, "erased-player", 5), (2, "A", 3)])
        await api.call("DELETE", "/v1/players/erased-player")
        await api.call("DELETE", "/v1/boards/deleted")
        await api.put_board("deleted")
    await reset_group_offsets(topic.url, topic.kafka_settings)
    await topic.produce({"player": "B", "score": 1})
    async with topic.create_server() as api:
        await wait_for_top_rows(api, [(1, "A", 3), (2, "B", 1)])
        assert await api.get_top_rows("deleted") == []
        assert api.engine.writer.stats.outcome_counts["duplicate"] == 3
        assert "erased-player" not in json.dumps(await topic.read_rejections(2))


async def test_a_period_stays_open_for_scores_queued_while_all_servers_were_down(topic):
    async with topic.create_server() as api:
        end = datetime.now(UTC) + timedelta(seconds=6)
        await api.put_board(windows=[{"name": "cup", "end": end}], grace_seconds=0)
        await api.submit("A", 1)
    # A Kafka transaction ends with a control record, which uses an offset but is not a message.
    await topic.produce({"player": "in time", "score": 2}, transactional_id=topic.kafka_settings.prefix)
    assert datetime.now(UTC) < end
    await asyncio.sleep((end - datetime.now(UTC)).total_seconds() + 0.05)
    await topic.produce(
        {"player": "late", "score": 3, "at": (end - timedelta(seconds=1)).isoformat()},
        transactional_id=topic.kafka_settings.prefix,
    )
    async with topic.create_server() as api:

        async def get_revision():
            return (await api.read("top"))["period"].get("revision")

        assert await wait_until(get_revision) == 1
        assert await api.get_top_rows() == [(1, "in time", 2), (2, "A", 1)]
        assert (await topic.read_rejections(1))[0]["code"] == "period_closed"


@pytest.mark.parametrize("consumed_count", [0, 1])
async def test_messages_deleted_before_consumption_are_logged_and_counted_as_a_gap(
    topic, caplog, consumed_count
):
    async with topic.create_server() as api:
        await api.put_board(operator="sum")
        await topic.produce(*[{"player": "A", "score": 1}] * consumed_count)
        await wait_for_top_rows(api, [(1, "A", 1)] * consumed_count)
    await topic.produce(*[{"player": "A", "score": 1}] * 3, {"player": "B", "score": 9})
    async with topic.connect_admin() as admin:
        await admin.delete_records(
            {TopicPartition(topic.kafka_settings.topic, 0): RecordsToDelete(consumed_count + 3)}
        )
    async with topic.create_server() as api:
        await wait_for_top_rows(api, [(1, "B", 9)] + [(2, "A", 1)] * consumed_count)
        assert await api.get_metric("toprank_kafka_gaps_total") == 1
    assert any(
        record.levelname == "ERROR" and "scores may be missing" in record.message for record in caplog.records
    )


async def test_tls_and_sasl_accept_only_the_correct_password(kafka, make_settings):
    def create_server(password):
        secure_settings = KafkaSettings(
            kafka.secure_url,
            uuid.uuid4().hex,
            1,
            ca=get_certificates().authority,
            username=kafka.username,
            password=password,
        )
        return Server({**make_settings("sqlite+memory"), "kafka": secure_settings}, Clock())

    async with create_server(kafka.password) as api:
        await api.put_board()
        await api.submit_batch([{"player": "A", "score": 1}], headers=RESPOND_ASYNC_HEADERS, expect=[202])
        await wait_for_top_rows(api, [(1, "A", 1)])
    with pytest.raises(StartupError, match="SASL") as exception_info:
        await create_server("hunter2").__aenter__()
    assert "hunter2" not in str(exception_info.value)


async def test_a_period_stays_open_for_a_score_queued_after_an_open_transaction(topic):
    async with (
        topic.create_server() as api,
        AIOKafkaProducer(
            bootstrap_servers=topic.url, transactional_id=topic.kafka_settings.prefix
        ) as producer,
    ):
        async with producer.transaction():
            await producer.send_and_wait(topic.kafka_settings.topic, b"{}", partition=0)
            end = datetime.now(UTC) + timedelta(seconds=2)
            await api.put_board(windows=[{"name": "cup", "end": end}], grace_seconds=0)
            await api.submit("A", 1)
            await topic.produce({"player": "in time", "score": 2})
            assert datetime.now(UTC) < end
            await asyncio.sleep(5)

        async def get_revision():
            return (await api.read("top"))["period"].get("revision")

        assert await wait_until(get_revision) == 1
        assert await api.get_top_rows() == [(1, "in time", 2), (2, "A", 1)]


async def test_a_batch_that_kafka_rejects_does_not_block_later_batches(topic):
    async with topic.connect_admin() as admin:
        await admin.create_topics(
            [NewTopic(topic.kafka_settings.topic, 1, 1, topic_configs={"max.message.bytes": "1000"})]
        )
    async with topic.create_server() as api:
        await api.put_board()
        await api.submit_batch([{"player": "A", "score": 1}], headers=RESPOND_ASYNC_HEADERS, expect=[202])
        oversized_score = {"player": "B", "score": 2, "metadata": {"filler": "a" * 1500}}
        await api.submit_batch([oversized_score], headers=RESPOND_ASYNC_HEADERS, expect=[503])
        await api.submit_batch([{"player": "C", "score": 3}], headers=RESPOND_ASYNC_HEADERS, expect=[202])
        await wait_for_top_rows(api, [(1, "C", 3), (2, "A", 1)])
