"""Buffers long responses in a temporary file, so that a slow client does not keep a store snapshot open."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from tempfile import TemporaryFile
from typing import IO

from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.problem import Problem

Chunks = AsyncGenerator[bytes, None]

_READ_BYTES = 256 * 1024
_RETRY_SECONDS = 5


class Spooler:
    def __init__(self, description: str, max_concurrent: int, tasks: BackgroundTasks) -> None:
        self._description = description
        self._max_concurrent = max_concurrent
        self._tasks = tasks
        self.active_count = 0

    async def start(self, source: Chunks) -> Chunks:
        """Returns after the first chunk of `source`, so that an earlier failure can be an error response."""
        chunks = self._spool_chunks(source)
        await anext(chunks)
        return chunks

    async def _spool_chunks(self, source: Chunks) -> Chunks:
        if self.active_count >= self._max_concurrent:
            detail = f"this server is at its limit of concurrent {self._description} ({self._max_concurrent})"
            raise Problem("overloaded", detail, _RETRY_SECONDS)
        self.active_count += 1
        try:
            with open_temporary_file() as file:
                file_changed = asyncio.Event()
                write_task = self._tasks.start(_write_chunks(file, source, file_changed))
                write_task.add_done_callback(lambda _: file_changed.set())
                try:
                    async with aclosing(_tail_file(file, write_task, file_changed)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                finally:
                    write_task.cancel()
                    await asyncio.wait([write_task])
        finally:
            self.active_count -= 1


@contextmanager
def open_temporary_file() -> Iterator[IO[bytes]]:
    """The file is unlinked, so it is removed even after a crash."""
    try:
        with TemporaryFile() as file:
            yield file
    except OSError as error:
        raise Problem(
            "overloaded", f"the server cannot use its temporary directory: {error.strerror}"
        ) from None


async def _write_chunks(file: IO[bytes], source: Chunks, file_changed: asyncio.Event) -> Exception | None:
    """Returns an exception for `_tail_file` to raise, so that an invalid query is not logged as a failure."""
    try:
        async with aclosing(source):
            async for chunk in source:
                file.write(chunk)
                file.flush()
                file_changed.set()
                await asyncio.sleep(0)
    except Exception as error:
        return error
    return None


async def _tail_file(
    file: IO[bytes], write_task: asyncio.Task[Exception | None], file_changed: asyncio.Event
) -> Chunks:
    """The first chunk is empty, and only signals that the source has started."""
    await file_changed.wait()
    offset = None
    while True:
        file_changed.clear()
        if write_task.done() and (error := write_task.result()):
            raise error
        if offset is None:
            offset = 0
            yield b""
        elif chunk := os.pread(file.fileno(), _READ_BYTES, offset):
            offset += len(chunk)
            yield chunk
            await asyncio.sleep(0)
        elif write_task.done():
            return
        else:
            await file_changed.wait()
