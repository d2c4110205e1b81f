"""The write watermark, which tells when a period can no longer receive scores."""

from toprank.engine.runtime.clock import Clock
from toprank.rules.times import MAX_TIME


class WriteWatermark:
    """The time before which every received score is in the store.

    Writes in flight hold it back, and so do the unconsumed messages of a queue.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._start_times: dict[object, int] = {}
        """In insertion order, so the first is the minimum."""
        self._queue_consumed_until = MAX_TIME

    def get_time(self) -> int:
        now = self._clock.now()
        return min(now, next(iter(self._start_times.values()), now), self._queue_consumed_until)

    def begin_write(self) -> object:
        """Returns the token to pass to `end_write`."""
        self._start_times[token := object()] = self._clock.now()
        return token

    def end_write(self, token: object) -> None:
        del self._start_times[token]

    def set_queue_time(self, consumed_until: int) -> None:
        """All scores that were queued before `consumed_until` are in the store."""
        self._queue_consumed_until = consumed_until
