"""The services that answer reads. Every process has them; only the primary has those of `Engine`."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack

from toprank.engine.auth.key_cache import KeyCache
from toprank.engine.auth.sessions import Sessions
from toprank.engine.catalog import BoardState, Catalog, build_board_not_found_problem
from toprank.engine.live.publisher import LivePublisher
from toprank.engine.read.batcher import ReadBatcher
from toprank.engine.read.closed_periods import ClosedPeriodCache
from toprank.engine.read.details import DetailsCache
from toprank.engine.read.listings import Listings
from toprank.engine.read.page_cache import PageCache
from toprank.engine.read.profiles import ProfileReader
from toprank.engine.read.reader import Reader
from toprank.engine.runtime.clock import Clock
from toprank.engine.runtime.tasks import BackgroundTasks
from toprank.index.interface import Index
from toprank.index.memory import MemoryIndex
from toprank.store import Store


class ReadEngine(ABC):
    def __init__(
        self,
        store: Store,
        index: Index,
        memory: MemoryIndex,
        clock: Clock,
        admin_key: str | None,
        guests: bool,
    ) -> None:
        """The heap of `memory` holds the names. It is `index` itself, unless that is in Redis."""
        self.store = store
        self.index = index
        self.memory = memory
        self.clock = clock
        self.tasks = tasks = BackgroundTasks()
        self.catalog = catalog = Catalog(index)
        self.closed_periods = ClosedPeriodCache(store, tasks, self.request_ranking)
        self.details = details = DetailsCache(store, tasks)
        self.key_cache = KeyCache(store, admin_key)
        self.sessions = Sessions(store, self.key_cache, clock, guests)
        self.reader = reader = Reader(
            self.closed_periods,
            details,
            self._recover_from_failed_read,
            self.get_watermark,
            clock,
            index is not memory,
        )
        self.batcher = ReadBatcher(reader, tasks)
        self.page_cache = PageCache(reader, details, clock)
        self.profiles = ProfileReader(store, details)
        self.listings = Listings(store, reader, self.get_watermark, clock)
        self.live = LivePublisher(catalog, reader, details, clock, tasks)

    def is_behind(self) -> bool:
        """Whether a request must await `catch_up` first, to see every write that has been acknowledged."""
        return False

    async def catch_up(self) -> None:  # noqa: B027
        """The primary makes every change itself, and so is never behind."""

    @abstractmethod
    def get_watermark(self) -> int: ...

    @abstractmethod
    async def wait_for_repair(self, state: BoardState) -> bool:
        """Repair the board after a failed read. Returns whether that finished in time to retry the read."""

    @abstractmethod
    async def request_ranking(self, board: str, period: int) -> None:
        """Returns when the missing ranking of a closed period may be readable."""

    async def _recover_from_failed_read(self, state: BoardState) -> bool:
        is_repaired = await self.wait_for_repair(state)
        if self.catalog.boards.get(state.board.name) is not state:
            raise build_board_not_found_problem(state.board.name)
        return is_repaired

    async def _open_indexes(self, stack: AsyncExitStack) -> None:
        for index in dict.fromkeys([self.memory, self.index]):
            await index.open(self.store.epoch)
            stack.push_async_callback(index.close)
