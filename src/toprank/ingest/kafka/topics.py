"""Creates the two topics, and checks the settings of those that exist."""

from dataclasses import dataclass

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, UnknownTopicOrPartitionError, for_code

from toprank.engine.runtime.tasks import log
from toprank.ingest.kafka.clients import fetch_metadata
from toprank.ingest.kafka.settings import KafkaSettings

_MAX_REPLICAS = 3
_TIMESTAMP_TYPE = "message.timestamp.type"
_LOG_APPEND_TIME = "LogAppendTime"
"""The broker's append time, not the producer's clock, decides whether a message is late."""
_TOPIC_CONFIG_SOURCE = 1
"""DYNAMIC_TOPIC_CONFIG: the value is set on the topic, not inherited from the broker."""


@dataclass(frozen=True)
class Topology:
    brokers: set[tuple[int, str, int]]
    """Node id, host and port."""
    partitions: set[TopicPartition]
    """The partitions of the scores topic. Empty while that topic does not exist."""


async def create_missing_topics(admin: AIOKafkaAdminClient, settings: KafkaSettings) -> Topology:
    """Returns the topology from before any topic was created."""
    metadata = await fetch_metadata(admin, [settings.topic, settings.rejected_topic])
    partitions_by_topic = {name: partitions for _, name, _, partitions in metadata.topics}
    replica_count = min(_MAX_REPLICAS, len(metadata.brokers))
    # With 3 replicas, a confirmed message survives the loss of one broker, and so does the ability to write.
    config = {"cleanup.policy": "delete", "min.insync.replicas": str(max(1, replica_count - 1))}
    scores_config = {**config, _TIMESTAMP_TYPE: _LOG_APPEND_TIME}
    topics = [
        NewTopic(settings.topic, settings.partitions, replica_count, topic_configs=scores_config),
        NewTopic(settings.rejected_topic, 1, replica_count, topic_configs=config),
    ]
    if missing_topics := [topic for topic in topics if not partitions_by_topic[topic.name]]:
        for name, code, *_ in (await admin.create_topics(missing_topics)).topic_errors:
            if code and for_code(code) is not TopicAlreadyExistsError:
                raise for_code(code)(f"cannot create topic {name}")
    return Topology(
        {(node_id, host, port) for node_id, host, port, _ in metadata.brokers},
        {TopicPartition(settings.topic, index) for _, index, *_ in partitions_by_topic[settings.topic]},
    )


async def check_topic_configs(admin: AIOKafkaAdminClient, settings: KafkaSettings) -> str | None:
    """Returns why the topics are unsafe to use, if they are. An inherited timestamp type is corrected."""
    names = (settings.topic, settings.rejected_topic)
    (response,) = await admin.describe_configs(
        [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]
    )
    for code, _, _, name, entries in response.resources:
        if for_code(code) is UnknownTopicOrPartitionError:
            continue  # It is being created, and the next check covers it.
        if code:
            return f"cannot read the settings of topic {name} (DescribeConfigs): {for_code(code).__name__}"
        config = {key: value for key, value, *_ in entries}
        # Compaction keeps one score of each player, and refuses rejections, which have no key.
        if "compact" in (policy := config["cleanup.policy"]):
            return f"topic {name} has cleanup.policy={policy}, which loses messages: set it to delete"
        overrides = {key: value for key, value, _, source, *_ in entries if source == _TOPIC_CONFIG_SOURCE}
        # Any producer's metadata request can create the topic, with the broker's default of CreateTime.
        if (
            name == settings.topic
            and _TIMESTAMP_TYPE not in overrides
            and config[_TIMESTAMP_TYPE] != _LOG_APPEND_TIME
            and (error := await _set_log_append_time(admin, name, overrides))
        ):
            return error
    return None


async def _set_log_append_time(
    admin: AIOKafkaAdminClient, name: str, overrides: dict[str, str]
) -> str | None:
    """Returns an error message on failure. AlterConfigs resets what it omits, so `overrides` are repeated."""
    config = {**overrides, _TIMESTAMP_TYPE: _LOG_APPEND_TIME}
    (response,) = await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, config)])
    if code := response.resources[0][0]:
        return f"cannot set {_TIMESTAMP_TYPE}={_LOG_APPEND_TIME} on topic {name}: {for_code(code).__name__}"
    log.info("Set %s=%s on topic %s.", _TIMESTAMP_TYPE, _LOG_APPEND_TIME, name)
    return None
