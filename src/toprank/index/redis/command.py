"""A Redis command, and the futures of the callers that wait for its reply."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

from toprank.index.interface import IndexUnavailableError

Arguments = tuple[bytes | str | int, ...]


class Command(ABC):
    """Any command may be sent twice, so each must be idempotent."""

    slot = 0
    cost = 1
    """The estimated work for the server, in keys."""
    resend_count = 0
    needs_source = False
    """Whether the script is missing from the server's cache, and must be sent with EVAL."""

    def __init__(self) -> None:
        self.waiters: list[asyncio.Future[Any]] = []

    @abstractmethod
    def build_arguments(self) -> Arguments: ...

    def parse_results(self, reply: Any) -> list[Any]:
        """Return one result for each waiter."""
        return [reply]

    def add_waiter(self) -> asyncio.Future[Any]:
        future = asyncio.get_running_loop().create_future()
        self.waiters.append(future)
        return future

    def resolve(self, reply: Any) -> None:
        for future, result in zip(self.waiters, self.parse_results(reply), strict=True):
            if not future.done():
                future.set_result(result)

    def fail(self, reason: str) -> None:
        for future in self.waiters:
            if not future.done():
                future.set_exception(IndexUnavailableError(reason))


class RawCommand(Command):
    def __init__(self, *arguments: str) -> None:
        super().__init__()
        self._arguments = arguments

    def build_arguments(self) -> Arguments:
        return self._arguments
