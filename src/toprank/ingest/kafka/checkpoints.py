"""Records in the store the consumed offset of each Kafka partition, so that a backup includes it.

A checkpoint is saved after the scores before it, so in any snapshot it is a lower bound of what was consumed.
It is only read for a partition without a committed offset, such as in the new group of a restored store.
"""

from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition

from toprank.store import Store


class Checkpoint(NamedTuple):
    offset: int
    """The next offset to consume."""
    timestamp_ms: int
    """The timestamp of the last message before `offset`. It detects a recreated topic of the same name."""

    async def matches_partition(self, consumer: AIOKafkaConsumer, partition: TopicPartition) -> bool:
        """Whether `partition` still has a message with `timestamp_ms` before `offset`."""
        message = (await consumer.offsets_for_times({partition: max(self.timestamp_ms, 0)}))[partition]
        return message is not None and message.timestamp == self.timestamp_ms and message.offset < self.offset


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unsaved_settings: dict[str, str] = {}

    def record(self, partition: TopicPartition, checkpoint: Checkpoint) -> None:
        self._unsaved_settings[_get_setting_name(partition)] = (
            f"{checkpoint.offset} {checkpoint.timestamp_ms}"
        )

    async def save(self) -> None:
        # Sorted, so that all servers lock the rows in the same order.
        if settings := dict(sorted(self._unsaved_settings.items())):
            async with self._store.write() as session:
                session.save_settings(**settings)
            self._unsaved_settings = dict(self._unsaved_settings.items() - settings.items())

    async def load(self, partition: TopicPartition) -> Checkpoint | None:
        value = (await self._store.read().get_settings()).get(_get_setting_name(partition))
        return Checkpoint(*map(int, value.split())) if value else None


def _get_setting_name(partition: TopicPartition) -> str:
    return f"kafka_checkpoint_{partition.topic}_{partition.partition}"
