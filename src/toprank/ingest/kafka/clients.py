"""Starts and stops aiokafka's clients. Every use of aiokafka's private names is in this module."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any

import aiokafka.client
import aiokafka.consumer.consumer
import aiokafka.consumer.fetcher
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import for_code
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.memory_records import MemoryRecords

from toprank.ingest.kafka.records import LenientRecords
from toprank.ingest.kafka.settings import KafkaSettings

_START_GRACE_SECONDS = 2
_FLUSH_TIMEOUT_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 10

_is_toprank_client = ContextVar("is_toprank_client", default=False)
"""Inherited by a client's background tasks, so the patches below affect no other client in the process."""


def _build_metadata_request(topics: list[str] | None) -> Any:
    # Otherwise a metadata refresh recreates a deleted topic with the broker's default settings.
    return MetadataRequest(topics, allow_auto_topic_creation=not _is_toprank_client.get())


def _build_records(data: bytes) -> Any:
    return LenientRecords(data) if _is_toprank_client.get() else MemoryRecords(data)


class _CheckedCoordinator(GroupCoordinator):  # type: ignore[misc]
    """aiokafka ignores OffsetFetch's group-level error, such as that of a coordinator that is still loading.

    It then reports no committed offset, and consumes the partition again from its oldest message.
    """

    async def _send_req(self, request: Any) -> Any:
        response = await super()._send_req(request)
        if isinstance(request, OffsetFetchRequest) and response.error_code:
            self.coordinator_dead()
            raise for_code(response.error_code)()
        return response


def _build_coordinator(*args: Any, **options: Any) -> Any:
    return (_CheckedCoordinator if _is_toprank_client.get() else GroupCoordinator)(*args, **options)


# aiokafka has no option for any of these.
aiokafka.consumer.consumer.GroupCoordinator = _build_coordinator
aiokafka.client.MetadataRequest = _build_metadata_request
aiokafka.consumer.fetcher.MemoryRecords = _build_records


async def fetch_metadata(admin: AIOKafkaAdminClient, topics: list[str]) -> Any:
    """Unlike `describe_topics`, this does not create the `topics` that are missing."""
    return await admin._send_request(MetadataRequest(topics, allow_auto_topic_creation=False))


class Clients:
    """Each client connects through the bootstrap servers once, and from then on only to known brokers."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._options = settings.build_client_options()
        self._start_tasks: dict[Any, asyncio.Task[None]] = {}
        """The start task of every client that has not been stopped."""
        self._stop_tasks: set[asyncio.Task[None]] = set()

    async def start_admin(self) -> AIOKafkaAdminClient:
        return await self._start_client(AIOKafkaAdminClient(**self._options))

    async def start_consumer(self, *topics: str, **options: Any) -> AIOKafkaConsumer:
        return await self._start_client(AIOKafkaConsumer(*topics, **options, **self._options))

    async def start_producer(self) -> AIOKafkaProducer:
        return await self._start_client(
            AIOKafkaProducer(enable_idempotence=True, max_batch_size=256 * 1024, **self._options)
        )

    def stop_client(self, client: Any) -> None:
        """Stops `client` in the background, because that is slow if a broker does not respond."""
        if start_task := self._start_tasks.pop(client, None):
            task = asyncio.create_task(_stop_client(client, start_task))
            self._stop_tasks.add(task)
            task.add_done_callback(self._stop_tasks.discard)

    async def aclose(self) -> None:
        for client in list(self._start_tasks):
            self.stop_client(client)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*self._stop_tasks), _CLOSE_TIMEOUT_SECONDS)

    async def _start_client(self, client: Any) -> Any:
        context = copy_context()
        context.run(_is_toprank_client.set, True)
        self._start_tasks[client] = asyncio.create_task(client.start(), context=context)
        try:
            # Cancelling `start` can leak its bootstrap connection, so `_stop_client` lets it finish.
            await asyncio.shield(self._start_tasks[client])
        except BaseException:
            self.stop_client(client)
            raise
        return client


async def _stop_client(client: Any, start_task: asyncio.Task[None]) -> None:
    await asyncio.gather(asyncio.wait_for(start_task, _START_GRACE_SECONDS), return_exceptions=True)
    if isinstance(client, AIOKafkaProducer):
        with suppress(TimeoutError):  # This refuses new messages, and flushes the rest.
            await asyncio.wait_for(client._message_accumulator.close(), _FLUSH_TIMEOUT_SECONDS)
        # With a sender, `stop` retries unconfirmed messages forever. No request got a 202 for those.
        sender, client._sender = client._sender, None
        await asyncio.gather(sender.close(), return_exceptions=True)
        await client.stop()
    elif isinstance(client, AIOKafkaConsumer):
        # During a fetch's retry backoff, `stop` raises CancelledError before it closes the connections.
        await asyncio.gather(client.stop(), return_exceptions=True)
        await client._client.close()
    else:
        await client.close()
