"""Passes scores from the topic to the writer. An offset is committed only after its score is on disk."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError

from toprank.engine.engine import Engine
from toprank.engine.runtime.tasks import log
from toprank.engine.write.pending_score import Origin
from toprank.engine.write.writer import MAX_GROUP_SCORES
from toprank.ingest.kafka.checkpoints import Checkpoint, Checkpoints
from toprank.ingest.kafka.clients import Clients
from toprank.ingest.kafka.messages import compute_received_times, decode_score, encode_rejection
from toprank.ingest.kafka.settings import KafkaSettings
from toprank.problem import Problem
from toprank.rules.submission import BoardScore

ReceivedScore = tuple[Any, BoardScore, int]
"""A Kafka record, its decoded score, and the time at which it was received."""
RefusedRecord = tuple[Any, Problem]

_RETRY_DELAY_SECONDS = 0.25


class Consumer:
    def __init__(
        self,
        engine: Engine,
        settings: KafkaSettings,
        clients: Clients,
        checkpoints: Checkpoints,
        send_rejections: Callable[[list[bytes]], Awaitable[None]],
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._clients = clients
        self._checkpoints = checkpoints
        self._send_rejections = send_rejections
        self._committed_partition: TopicPartition | None = None
        """Any partition for which this server has committed an offset."""
        self._last_received_times: dict[int, int] = {}
        self.gap_count = 0
        """The number of times that messages were detected as deleted before they were consumed."""

    async def run(self, group_id: str) -> None:
        """Consumes until an error, a rebalance or a topic deletion.

        Calling it again is always safe, because it resumes from the committed offsets.
        """
        consumer = await self._clients.start_consumer(
            self._settings.topic,
            group_id=group_id,
            enable_auto_commit=False,
            # `_check_for_gap` detects the messages that such a reset skips.
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            session_timeout_ms=6000,
            heartbeat_interval_ms=500,
            fetch_max_bytes=8 * 1024 * 1024,
            metadata_max_age_ms=30_000,
        )
        try:
            committed_offsets: dict[TopicPartition, int] = {}
            while True:
                batches = await consumer.getmany(timeout_ms=500, max_records=2 * MAX_GROUP_SCORES)
                try:
                    # Unlike the last offset plus one, a position also advances past transaction markers.
                    positions = {
                        partition: await consumer.position(partition) for partition in consumer.assignment()
                    }
                    for partition, position in positions.items():
                        first_offset = batches[partition][0].offset if partition in batches else position
                        if first_offset != committed_offsets.get(partition) and await self._resume_partition(
                            consumer, partition, first_offset
                        ):
                            positions[partition] = await consumer.position(partition)
                            batches.pop(partition, None)
                    await self._process_batches(batches)
                    if await self._detect_topic_deletion(consumer):
                        return  # Saving `positions` would skip the first messages of a recreated topic.
                    for partition, records in batches.items():
                        self._checkpoints.record(
                            partition, Checkpoint(positions[partition], records[-1].timestamp)
                        )
                    if positions and positions != committed_offsets:
                        await consumer.commit(positions)
                        self._committed_partition = min(positions)
                    committed_offsets = positions
                except (CommitFailedError, IllegalStateError):
                    # The group is rebalancing. A new consumer rejoins it, and starts from committed offsets.
                    return
        finally:
            self._clients.stop_client(consumer)

    async def _detect_topic_deletion(self, consumer: AIOKafkaConsumer) -> bool:
        """Kafka deletes a group's offsets with their topic, which is detectable even if it is recreated."""
        partition = self._committed_partition
        if partition is None or await consumer.committed(partition) is not None:
            return False
        self._committed_partition = None
        self.gap_count += 1
        log.error(
            "Topic %s or its committed offsets were deleted: the scores of unread messages may be missing. "
            "Continuing from the oldest available message.",
            partition.topic,
        )
        return True

    async def _resume_partition(
        self, consumer: AIOKafkaConsumer, partition: TopicPartition, first_offset: int
    ) -> bool:
        """Seeks to a checkpoint and returns True, or checks for a gap before the fetched `first_offset`."""
        expected_offset = await consumer.committed(partition)
        if expected_offset is None and (checkpoint := await self._checkpoints.load(partition)):
            expected_offset = checkpoint.offset
            if await checkpoint.matches_partition(consumer, partition):
                # Without this commit, a rebalance would undo the seek.
                await consumer.commit({partition: expected_offset})
                consumer.seek(partition, expected_offset)
                return True
        await self._check_for_gap(consumer, partition, expected_offset or 0, first_offset)
        return False

    async def _check_for_gap(
        self, consumer: AIOKafkaConsumer, partition: TopicPartition, expected_offset: int, first_offset: int
    ) -> None:
        if expected_offset < first_offset and expected_offset < (
            oldest_offset := (await consumer.beginning_offsets([partition]))[partition]
        ):
            self.gap_count += 1
            log.error(
                "Kafka deleted offsets %d to %d of %s partition %d, and no commit shows that they were read: "
                "their scores may be missing. Continuing from the oldest available message.",
                *(expected_offset, oldest_offset - 1, partition.topic, partition.partition),
            )

    async def _process_batches(self, batches: dict[TopicPartition, list[Any]]) -> None:
        items: list[ReceivedScore] = []
        refusals: list[RefusedRecord] = []
        for partition, records in batches.items():
            received_times = compute_received_times(
                records, self._last_received_times.get(partition.partition, 0), self._engine.clock.now()
            )
            self._last_received_times[partition.partition] = received_times[-1]
            for record, received_at in zip(records, received_times, strict=True):
                try:
                    items.append((record, decode_score(record), received_at))
                except Problem as problem:
                    refusals.append((record, problem))
            await asyncio.sleep(0)
        refusals += await self._write_scores(items)
        await self._send_rejections([encode_rejection(record, problem) for record, problem in refusals])

    async def _write_scores(self, items: Sequence[ReceivedScore]) -> list[RefusedRecord]:
        """Retries while the store is unavailable, and bisects `items` to isolate an internal error."""
        refusals: list[RefusedRecord] = []
        while items:
            scores = [(score.board, score) for _, score, _ in items]
            received_times = [received_at for _, _, received_at in items]
            try:
                outcomes = await self._engine.writer.write(scores, Origin(queued=True), times=received_times)
            except Problem as problem:
                outcomes = [problem] * len(items)
            retry_items, failed_items = [], []
            for item, outcome in zip(items, outcomes, strict=True):
                if not isinstance(outcome, Problem):
                    continue
                if outcome.status == 503:
                    retry_items.append(item)
                elif outcome.status == 500 and len(items) > 1:
                    failed_items.append(item)
                else:
                    refusals.append((item[0], outcome))
            for half in (failed_items[: len(failed_items) // 2], failed_items[len(failed_items) // 2 :]):
                refusals += await self._write_scores(half)
            if items := retry_items:
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
        return refusals
