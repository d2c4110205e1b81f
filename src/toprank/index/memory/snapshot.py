"""Saves the index to a file while it changes, and loads it at startup.

The file only shortens startup, and is safe to delete. After a digest of the store and the layout, it has for
each partition: a header, the buckets, the arena, the undo log's entries, and a CRC-32 of those.
Partitions are saved one after another, each at its own log position.
"""

import asyncio
import os
import zlib
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec import Struct, msgpack

from toprank.index.interface import StaleIndexError
from toprank.index.memory import fields, undo_log
from toprank.index.memory.arena import BUCKET_COUNT, HEAD_WORDS, HEADER_WORDS, HEAP_TOP
from toprank.index.memory.descriptor import Descriptor, HeapContext
from toprank.index.memory.generation import Generation, PeriodViews
from toprank.index.memory.index import MemoryIndex
from toprank.index.memory.storage import Storage
from toprank.index.memory.undo_log import ENTRY_WORDS, LINE_WORDS
from toprank.rules.feed import LogPosition

# Any change to this package may be a change to the arena's layout.
LAYOUT_DIGEST = sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).digest()

_CHUNK_WORDS = 1 << 19
_BYTES_PER_SYNC = 16 << 20
"""A commit's fsync may have to wait for this file's unwritten data."""
_LENGTH_BYTES = 8


class _Header(Struct, array_like=True):
    partition: int
    log_position: LogPosition
    periods: dict[int, PeriodViews]
    bucket_count: int
    line_count: int


async def write_snapshot(
    index: MemoryIndex, file: BinaryIO, epoch: str, on_partition: Callable[[int, Generation], None]
) -> None:
    """Calls `on_partition` when that partition is in the state that the file will hold.

    Raises `StaleIndexError` if a partition is replaced while it is copied.
    """
    writer = _FileWriter(file)
    file.write(_build_prefix(epoch))
    for partition, shard in list(index.shards.items()):
        while shard.published and shard.published.dropped_views:  # They may hold an erased player.
            await asyncio.sleep(0.01)
        if generation := shard.published:
            on_partition(partition, generation)
            with closing(_copy_generation(partition, generation)) as parts:
                for part in parts:
                    await writer.append(part)
            await writer.append(None)
    await writer.flush()


def _copy_generation(partition: int, generation: Generation) -> Generator[bytes, None, None]:
    """The generation may change whenever the iterator is suspended."""
    storage, descriptor = generation.storage, generation.storage.descriptor
    heap, bucket_count = descriptor.context.heap, storage.words.item(BUCKET_COUNT)
    line_count = -(-storage.words.item(HEAP_TOP) // LINE_WORDS)
    stop = line_count * LINE_WORDS
    header = msgpack.encode(
        _Header(partition, generation.log_position, generation.periods, bucket_count, line_count)
    )
    entries_address = undo_log.get_entries_address(stop)
    log_region = heap.allocate_region(entries_address + line_count * ENTRY_WORDS)
    log = heap.words[log_region.address :]
    descriptor.fields[fields.UNDO_LOG_ADDRESS] = log_region.address
    descriptor.fields[fields.UNDO_START], descriptor.fields[fields.UNDO_STOP] = 0, stop
    try:
        yield len(header).to_bytes(_LENGTH_BYTES) + header + storage.buckets[:bucket_count].tobytes()
        for start in range(0, stop, _CHUNK_WORDS):
            if generation.is_retired:
                raise StaleIndexError(f"partition {partition} was replaced during the snapshot")
            chunk_stop = descriptor.fields[fields.UNDO_START] = min(start + _CHUNK_WORDS, stop)
            yield storage.words[start:chunk_stop].tobytes()
        entries = log[entries_address:][: log.item(undo_log.ENTRY_COUNT) * ENTRY_WORDS]
        yield len(entries).to_bytes(_LENGTH_BYTES)
        for start in range(0, len(entries), _CHUNK_WORDS):
            yield entries[start : start + _CHUNK_WORDS].tobytes()
    finally:
        if not generation.is_retired:
            descriptor.fields[fields.UNDO_STOP] = 0
        heap.free_region(log_region, entries_address + log.item(undo_log.ENTRY_COUNT) * ENTRY_WORDS)


class _FileWriter:
    """Collects small parts, and checksums and writes them in a thread."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._parts: list[bytes | None] = []
        self._pending_bytes = self._synced_bytes = self._checksum = 0

    async def append(self, part: bytes | None) -> None:
        """None appends the checksum of the parts since the previous None."""
        self._parts.append(part)
        self._pending_bytes += len(part or b"")
        if self._pending_bytes >= _CHUNK_WORDS:
            await self.flush()

    async def flush(self) -> None:
        parts, self._parts, self._pending_bytes = self._parts, [], 0
        future = asyncio.get_running_loop().run_in_executor(None, self._write_parts, parts)
        try:
            await asyncio.shield(future)
        finally:
            await asyncio.wait([future])  # The caller must not close the file while the thread uses it.

    def _write_parts(self, parts: list[bytes | None]) -> None:
        for part in parts:
            self._file.write(self._checksum.to_bytes(4) if part is None else part)
            self._checksum = 0 if part is None else zlib.crc32(part, self._checksum)
        self._file.flush()
        if self._file.tell() >= self._synced_bytes + _BYTES_PER_SYNC:
            self._synced_bytes = self._file.tell()
            os.fsync(self._file.fileno())


async def load_snapshot(index: MemoryIndex, path: Path, epoch: str, partitions: Collection[int]) -> None:
    """Publish the saved generation of each of `partitions`. The caller must then replay the feed.

    Raises `ValueError` if the file is corrupt, or was written for another store or toprank version. The
    partitions before the corruption stay loaded.
    """
    generations: dict[int, Generation] = {}
    try:
        await asyncio.to_thread(_read_generations, index.context, path, epoch, generations)
    finally:
        for partition, generation in list(generations.items()):
            head_bytes = 4 * generation.storage.words.item(HEAD_WORDS)
            index.get_shard(partition, head_bytes).replace_generation(generation)
            if partition not in partitions:
                await index.remove_shard(partition, head_bytes)


def _read_generations(
    context: HeapContext, path: Path, epoch: str, generations: dict[int, Generation]
) -> None:
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(len(prefix := _build_prefix(epoch))) != prefix:
            raise ValueError("snapshot belongs to another store or another version of toprank")
        while file.tell() < size:
            partition, generation = _read_generation(context, file, size)
            generations[partition] = generation


def _read_generation(context: HeapContext, file: BinaryIO, size: int) -> tuple[int, Generation]:
    checksum = 0

    def check_length(byte_count: int) -> int:
        if not 0 <= byte_count <= size - file.tell():
            raise ValueError(f"snapshot is truncated: expected {file.tell() + byte_count} bytes, got {size}")
        return byte_count

    def read_into(buffer: memoryview) -> memoryview:
        nonlocal checksum
        check_length(buffer.nbytes)
        file.readinto(buffer)  # type: ignore[attr-defined]
        checksum = zlib.crc32(buffer, checksum)
        return buffer

    def read_sized(unit_bytes: int) -> memoryview:
        length = int.from_bytes(read_into(memoryview(bytearray(_LENGTH_BYTES))))
        return read_into(memoryview(bytearray(check_length(length * unit_bytes))))

    header = msgpack.decode(read_sized(1), type=_Header)
    word_count, bucket_count = (
        check_length(4 * count) // 4 for count in (header.line_count * LINE_WORDS, header.bucket_count)
    )
    if word_count < HEADER_WORDS or not bucket_count:
        raise ValueError(f"snapshot has an invalid arena of {word_count} words and {bucket_count} buckets")
    storage = Storage(Descriptor(context, None), 0, word_count, bucket_count)
    try:
        read_into(storage.buckets[:bucket_count].data)
        for start in range(0, word_count, _CHUNK_WORDS):  # A chunk is checksummed while it is in the cache.
            read_into(storage.words[start : min(start + _CHUNK_WORDS, word_count)].data)
        entries = np.frombuffer(read_sized(4), np.uint32)
        if file.read(4) != checksum.to_bytes(4):
            raise ValueError("snapshot checksum does not match its content")
    except BaseException:
        storage.words[HEAP_TOP], storage.words[BUCKET_COUNT] = word_count, bucket_count
        storage.descriptor.free()
        while storage.release_part():
            pass
        raise
    entries = entries.reshape(-1, ENTRY_WORDS)
    storage.words.reshape(-1, LINE_WORDS)[entries[:, 0]] = entries[:, 1:]
    return header.partition, Generation(storage, header.log_position, header.periods)


def _build_prefix(epoch: str) -> bytes:
    return sha256(LAYOUT_DIGEST + epoch.encode()).digest()
