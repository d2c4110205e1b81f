"""Lets one process change an arena while others read it, with no lock that a reader could hold.

The writer makes the version odd while it changes the arena. A read fails as soon as the version differs from
its initial value, and is retried. A reader that failed takes a *lease*, which delays the writer's
next change. A lease expires by itself, so a killed or frozen reader blocks nobody.
"""

import asyncio
import os
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np

from toprank.index.interface import IndexUnavailableError
from toprank.index.memory import fields
from toprank.index.memory.compiler import Kernels
from toprank.index.memory.heap import Heap
from toprank.index.memory.primitives import WriteConflictError

Leases = list[int] | memoryview
"""The `monotonic_ns` time at which each reader's lease ends, or 0. A reader has only its own element."""

_LEASE_NANOSECONDS = 20_000_000
_SPIN_NANOSECONDS = 2_000_000
_READ_TIMEOUT_NANOSECONDS = 1_000_000_000
_RETRY_DELAY_SECONDS = 0.001

_OUTPUT_BYTES = 1 << 19


class HeapContext:
    """What all descriptors of one heap share within a process."""

    def __init__(self, heap: Heap, kernels: Kernels, leases: Leases) -> None:
        self.heap = heap
        self.kernels = kernels
        self.leases = leases
        self.output = np.empty(_OUTPUT_BYTES, np.uint8)
        self.output_view = self.output.data


class Descriptor:
    """A context manager, inside which the writer may change the arena and the fields."""

    def __init__(self, context: HeapContext, owner: int | None, address: int | None = None) -> None:
        """`owner` is None if no reader will use it. A reader passes the writer's `address`."""
        self.context = context
        self.address = address or context.heap.allocate_descriptor()
        self._owner = owner
        self._words = context.heap.words
        self.fields = context.heap.memory.bytes[4 * self.address :][: 8 * fields.FIELD_COUNT].cast("q")
        if not address:
            with self:
                self.fields[fields.OWNER] = -1 if owner is None else owner

    def __enter__(self) -> None:
        leases = self.context.leases
        while self._owner is not None and (lease_end := max(leases)) and monotonic_ns() < lease_end:
            os.sched_yield()
        self._increment_version()

    def __exit__(self, *_: object) -> None:
        self._increment_version()

    def clear(self) -> None:
        with self:
            for field in range(fields.ARENA_ADDRESS, fields.FIELD_COUNT):
                self.fields[field] = 0

    def free(self) -> None:
        self.clear()
        self.context.heap.free_descriptor(self.address)

    async def read(self, kernel: Callable[..., int], *arguments: Any) -> memoryview:
        """Run a read kernel, and return its message. Suspends only if another process is slow to write."""
        context = self.context
        try:
            return context.output_view[
                : kernel(self._words, self.address, self._owner, context.output, *arguments)
            ]
        except (BufferError, WriteConflictError):
            return await self._read_with_retries(kernel, arguments)

    async def _read_with_retries(self, kernel: Callable[..., int], arguments: tuple[Any, ...]) -> memoryview:
        context = self.context
        output, output_view, first_conflict_at = context.output, context.output_view, 0
        try:
            while True:
                try:
                    return output_view[: kernel(self._words, self.address, self._owner, output, *arguments)]
                except BufferError:
                    output = np.empty(4 * len(output), np.uint8)
                    output_view = output.data
                except WriteConflictError:
                    first_conflict_at = first_conflict_at or monotonic_ns()
                    await self._wait_for_writer(first_conflict_at)
        finally:
            if first_conflict_at:
                context.leases[0] = 0

    async def _wait_for_writer(self, first_conflict_at: int) -> None:
        while True:
            now = monotonic_ns()
            self.context.leases[0] = now + _LEASE_NANOSECONDS
            if now > first_conflict_at + _READ_TIMEOUT_NANOSECONDS:
                raise IndexUnavailableError("the primary process did not finish a change to the index")
            if not self.fields[fields.VERSION] & 1:
                return
            if now < first_conflict_at + _SPIN_NANOSECONDS:
                os.sched_yield()
            else:
                await asyncio.sleep(_RETRY_DELAY_SECONDS)

    def _increment_version(self) -> None:
        self.context.kernels.store_ordered(self._words, self.address, self.fields[fields.VERSION] + 1)
