"""Queues and consumes scores, replaces stale Kafka clients, and holds the write watermark back by the lag."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import wraps
from typing import Self

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from toprank.engine.engine import Engine
from toprank.engine.runtime.tasks import BackgroundTasks, log
from toprank.engine.write.writer import MAX_QUEUED_SCORES
from toprank.ingest.kafka.checkpoints import Checkpoints
from toprank.ingest.kafka.clients import Clients
from toprank.ingest.kafka.consumer import Consumer
from toprank.ingest.kafka.messages import RECEIVED_HEADER, build_message_key
from toprank.ingest.kafka.settings import KafkaSettings
from toprank.ingest.kafka.topics import Topology, check_topic_configs, create_missing_topics
from toprank.problem import Problem, StartupError
from toprank.rules.decoding import encode_json
from toprank.rules.submission import BoardScore
from toprank.rules.times import MIN_TIME
from toprank.store.driver import StoreUnavailableError
from toprank.store.epochs import get_restored_epoch

OutgoingMessage = tuple[bytes, bytes | None, list[tuple[str, bytes]]]
"""Value, key and headers."""

UNKNOWN_LAG = -1

_SEND_TIMEOUT_SECONDS = 5
_TOPIC_CREATION_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.5
_CHECKPOINT_INTERVAL_SECONDS = 1
_MESSAGES_PER_YIELD = 250


class KafkaQueue:
    """An async context manager, which must be nested inside the engine's context."""

    def __init__(self, engine: Engine, settings: KafkaSettings) -> None:
        self._engine = engine
        self._settings = settings
        self._clients = Clients(settings)
        self._admin: AIOKafkaAdminClient | None = None
        self._offset_consumer: AIOKafkaConsumer | None = None
        self._topic_config_error: str | None = None
        self._in_flight_count = 0
        self._tasks = BackgroundTasks()
        self._consumer_tasks = BackgroundTasks()
        self._stale_producer: AIOKafkaProducer | None = None
        self._producer_lock = asyncio.Lock()
        self._pending_watermark: tuple[int, dict[TopicPartition, int]] | None = None
        """A time and the end offsets sampled at it, which the group has not been seen to commit yet."""
        self._checkpoints = Checkpoints(engine.store)
        self.consumer = Consumer(engine, settings, self._clients, self._checkpoints, self._send_rejections)
        self.lag = UNKNOWN_LAG
        """Messages that no server has committed yet, or `UNKNOWN_LAG` if the last poll of Kafka failed."""
        engine.watermark.set_queue_time(MIN_TIME)

    async def __aenter__(self) -> Self:
        restored_epoch = get_restored_epoch(await self._engine.store.read().get_settings())
        self._group_id = self._settings.get_group_id(restored_epoch)
        log.info("Consuming topic %s in consumer group %s.", self._settings.topic, self._group_id)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._clients.aclose)
            try:
                self._admin = await self._clients.start_admin()
                self._topology = await self._wait_for_topic()
                if config_error := await check_topic_configs(self._admin, self._settings):
                    raise StartupError(f"cannot use Kafka at {self._settings.servers}: {config_error}")
                self._producer = await self._clients.start_producer()
            except (KafkaError, TimeoutError) as error:
                hint = "check the address, and the TLS and SASL settings"
                raise StartupError(
                    f"cannot use Kafka at {self._settings.servers} ({error!r}): {hint}"
                ) from None
            stack.push_async_callback(self._save_final_checkpoints)
            stack.push_async_callback(self._consumer_tasks.stop)
            stack.push_async_callback(self._tasks.stop)
            await self._restart_consumer()
            self._tasks.run_periodically(_POLL_INTERVAL_SECONDS, _convert_kafka_errors(self._poll_cluster))
            self._tasks.run_periodically(_CHECKPOINT_INTERVAL_SECONDS, self._checkpoints.save)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def send(self, scores: Sequence[tuple[BoardScore, int]]) -> None:
        """Returns once Kafka has acknowledged `scores`, which are pairs of a score and its received time."""
        if self._topic_config_error:
            raise Problem("queue_unavailable", self._topic_config_error)
        if self._in_flight_count + len(scores) > MAX_QUEUED_SCORES:
            raise Problem("overloaded", f"{self._in_flight_count} scores are already waiting for Kafka")
        self._in_flight_count += len(scores)
        messages = [
            (encode_json(score), build_message_key(score), [(RECEIVED_HEADER, received_at.to_bytes(8))])
            for score, received_at in scores
        ]
        try:
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                await self._produce_messages(self._settings.topic, messages)
        except (KafkaError, TimeoutError):
            raise Problem(
                "queue_unavailable", "Kafka did not confirm the scores; they may or may not be queued"
            ) from None
        finally:
            self._in_flight_count -= len(scores)

    async def _send_rejections(self, rejections: list[bytes]) -> None:
        # The timeout is needed because a producer that is replaced during the send never acknowledges it.
        async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
            await self._produce_messages(
                self._settings.rejected_topic, [(value, None, []) for value in rejections]
            )

    async def _produce_messages(self, topic: str, messages: Sequence[OutgoingMessage]) -> None:
        if messages and self._stale_producer:
            await self._replace_producer()
        producer, delivery_futures = self._producer, []
        try:
            for sent_count, (value, key, headers) in enumerate(messages, 1):
                delivery_futures.append(await producer.send(topic, value, key, headers=headers))
                if sent_count % _MESSAGES_PER_YIELD == 0:
                    await asyncio.sleep(0)
            await asyncio.gather(*delivery_futures)
        except KafkaError:
            # A failed batch leaves a gap in the producer's sequence numbers, which aiokafka never repairs,
            # and the broker then rejects every later batch from that producer to that partition.
            if producer is self._producer:
                self._stale_producer = producer
            raise

    async def _replace_producer(self) -> None:
        async with self._producer_lock:
            if stale_producer := self._stale_producer:
                self._producer, self._stale_producer = await self._clients.start_producer(), None
                self._clients.stop_client(stale_producer)

    async def _restart_consumer(self) -> None:
        await self._consumer_tasks.stop()
        self._consumer_tasks.run_periodically(0.2, _convert_kafka_errors(self._run_consumer))

    async def _run_consumer(self) -> None:
        await self.consumer.run(self._group_id)

    async def _save_final_checkpoints(self) -> None:
        with suppress(StoreUnavailableError):  # The previous checkpoints remain valid lower bounds.
            await self._checkpoints.save()

    async def _wait_for_topic(self) -> Topology:
        """A new topic appears in the brokers' metadata shortly after its creation is confirmed."""
        async with asyncio.timeout(_TOPIC_CREATION_TIMEOUT_SECONDS):
            while not (topology := await create_missing_topics(self._admin, self._settings)).partitions:
                await asyncio.sleep(0.05)
        return topology

    async def _poll_cluster(self) -> None:
        try:
            self._admin = self._admin or await self._clients.start_admin()
            # With read_committed, a partition's end offset is the start of its first open transaction,
            # although acknowledged scores from other producers may follow it.
            self._offset_consumer = self._offset_consumer or await self._clients.start_consumer(
                isolation_level="read_uncommitted"
            )
            now = self._engine.clock.now()
            await self._update_topology(await create_missing_topics(self._admin, self._settings))
            config_error = await check_topic_configs(self._admin, self._settings)
            if config_error and config_error != self._topic_config_error:
                log.error("Requests to queue scores get 503 because %s", config_error)
            self._topic_config_error = config_error
            if self._topology.partitions:
                await self._poll_offsets(self._admin, self._offset_consumer, now)
            else:
                self.lag = UNKNOWN_LAG
        except (KafkaError, OSError):
            # The brokers may have new addresses, which only a new client looks up on the bootstrap servers.
            self._clients.stop_client(self._admin)
            self._clients.stop_client(self._offset_consumer)
            self._admin = self._offset_consumer = None
            self.lag = UNKNOWN_LAG
            raise

    async def _update_topology(self, topology: Topology) -> None:
        """The producer and the consumer retry stale addresses without raising, so they are replaced here."""
        previous, self._topology = self._topology, topology
        if topology.brokers - previous.brokers or topology.partitions - previous.partitions:
            self._stale_producer = self._producer
            await self._restart_consumer()

    async def _poll_offsets(
        self, admin: AIOKafkaAdminClient, offset_consumer: AIOKafkaConsumer, now: int
    ) -> None:
        """Updates `lag` and the write watermark.

        Once the end offsets sampled at some time are committed, every score queued before that time is
        ranked.
        """
        partitions = list(self._topology.partitions)
        end_offsets = await offset_consumer.end_offsets(partitions)
        offsets = await admin.list_consumer_group_offsets(self._group_id, partitions=partitions)
        if not offsets:  # aiokafka's result for a group-level error.
            raise KafkaError(f"the coordinator of group {self._group_id} returned no offsets")
        committed_offsets = {partition: max(metadata.offset, 0) for partition, metadata in offsets.items()}
        self.lag = sum(
            max(end_offset - committed_offsets.get(partition, 0), 0)
            for partition, end_offset in end_offsets.items()
        )
        await self._engine.transactions.catch_up()  # Apply the scores that other servers consumed.
        self._pending_watermark = self._pending_watermark or (now, end_offsets)
        sampled_at, target_offsets = self._pending_watermark
        if all(
            committed_offsets.get(partition, 0) >= min(end_offset, end_offsets.get(partition, 0))
            for partition, end_offset in target_offsets.items()
        ):
            self._engine.watermark.set_queue_time(sampled_at)
            self._pending_watermark = (now, end_offsets)
        if not self.lag:
            self._engine.watermark.set_queue_time(now)
            self._pending_watermark = None


def _convert_kafka_errors(operation: Callable[[], Awaitable[None]]) -> Callable[[], Awaitable[None]]:
    """Converts the Kafka errors of `operation` to a `Problem`, so that an outage logs no traceback."""

    @wraps(operation)
    async def run_operation() -> None:
        try:
            await operation()
        except (KafkaError, OSError) as error:
            raise Problem("queue_unavailable", f"Kafka is unavailable: {error!r}") from None

    return run_operation
