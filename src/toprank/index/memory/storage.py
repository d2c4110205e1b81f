"""The two regions of an arena: its words and its hash buckets. This module grows and frees them."""

import secrets

from toprank.index.interface import IndexOperationError
from toprank.index.memory import fields
from toprank.index.memory.arena import (
    ADDRESS_LIMIT,
    BUCKET_COUNT,
    HEAD_WORDS,
    HEADER_WORDS,
    HEAP_TOP,
    RECORD_COUNT,
    SEED,
)
from toprank.index.memory.descriptor import Descriptor
from toprank.index.memory.heap import Region
from toprank.index.memory.primitives import Words

_WORDS_PER_RELEASE = 1 << 20


class PartitionFullError(IndexOperationError):
    """The arena has run out of addresses. Nothing was changed."""


class Storage:
    """Not thread-safe. Once `descriptor` is published, enter it around every change, including `reserve`."""

    def __init__(
        self, descriptor: Descriptor, head_bytes: int, word_count: int = HEADER_WORDS, bucket_count: int = 1
    ) -> None:
        self.descriptor = descriptor
        self._heap = descriptor.context.heap
        self._arena_region = self._heap.allocate_region(word_count)
        self._bucket_region = self._heap.allocate_region(bucket_count)
        self._publish_regions()
        self.words[HEAD_WORDS], self.words[HEAP_TOP] = head_bytes // 4, word_count
        self.words[BUCKET_COUNT] = bucket_count
        self.words[SEED : SEED + 2] = secrets.randbits(32), secrets.randbits(32)
        self._unreleased_regions: list[tuple[Region, int]] | None = None

    @property
    def memory_bytes(self) -> int:
        if self._unreleased_regions is not None:
            return 4 * sum(used_words for _, used_words in self._unreleased_regions)
        return 4 * (self.words.item(HEAP_TOP) + self.words.item(BUCKET_COUNT))

    def check_capacity(self, extra_words: int) -> None:
        if self.words.item(HEAP_TOP) + extra_words >= ADDRESS_LIMIT:
            raise PartitionFullError(
                f"a partition holds at most {ADDRESS_LIMIT * 4 >> 30} GiB, and is full: "
                "the board needs more shards"
            )

    def reserve(self, word_count: int = 0, new_record_count: int = 0) -> None:
        """Grow the arena to `word_count` words, and the buckets for `new_record_count` more records."""
        bucket_count = self.words.item(RECORD_COUNT) + new_record_count
        if word_count > len(self.words):
            if word_count > ADDRESS_LIMIT:
                raise MemoryError("the arena ran out of addresses")
            self._arena_region = self._move_region(self._arena_region, self.words.item(HEAP_TOP), word_count)
            self._publish_regions()
        if bucket_count > len(self.buckets):
            used_words = self.words.item(BUCKET_COUNT)
            self._bucket_region = self._move_region(self._bucket_region, used_words, bucket_count)
            self._publish_regions()

    def switch_descriptor(self, descriptor: Descriptor) -> None:
        """Call it inside `descriptor`. The old descriptor is freed."""
        self.descriptor.free()
        self.descriptor = descriptor
        self._publish_regions()

    def release_part(self) -> bool:
        """Free up to `_WORDS_PER_RELEASE` words, once no descriptor refers to it.

        Returns whether more remains.
        """
        if self._unreleased_regions is None:
            self._unreleased_regions = [
                (self._arena_region, self.words.item(HEAP_TOP)),
                (self._bucket_region, self.words.item(BUCKET_COUNT)),
            ]
        while self._unreleased_regions:
            region, used_words = self._unreleased_regions.pop()
            if remaining_words := (used_words - 1) // _WORDS_PER_RELEASE * _WORDS_PER_RELEASE:
                self._heap.clear_region(region, remaining_words, used_words)
                self._unreleased_regions.append((region, remaining_words))
                return True
            self._heap.free_region(region, used_words)
        return False

    def _move_region(self, old_region: Region, used_words: int, word_count: int) -> Region:
        new_region = self._heap.allocate_region(word_count)
        self._get_words(new_region)[:used_words] = self._get_words(old_region)[:used_words]
        self._heap.free_region(old_region, used_words)
        return new_region

    def _publish_regions(self) -> None:
        self.words, self.buckets = self._get_words(self._arena_region), self._get_words(self._bucket_region)
        self.descriptor.fields[fields.ARENA_ADDRESS] = self._arena_region.address
        self.descriptor.fields[fields.BUCKETS_ADDRESS] = self._bucket_region.address

    def _get_words(self, region: Region) -> Words:
        return self._heap.words[region.address : region.address + region.capacity]
