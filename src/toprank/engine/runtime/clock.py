"""The server's clock, which does not follow a backward step of the system clock."""

import time

from toprank.engine.runtime.tasks import log
from toprank.rules.times import SECOND

_MAX_BACKWARD_STEP = 86_400 * SECOND
"""Covers a system clock that was set to local time as UTC. After a larger step, the new time is accepted."""


class Clock:
    """Times are microseconds since the Unix epoch.

    Going backward would show a closed period as the current one, and date a new score before an older one.
    Stopping would keep rate limits from resetting. So it runs at half speed until the system clock
    catches up.
    """

    def __init__(self) -> None:
        self._time = self._last_wall_time = self._last_allocated = 0

    def get_wall_time(self) -> int:
        return time.time_ns() // 1000

    def now(self) -> int:
        wall_time = self.get_wall_time()
        self._time = wall_time if wall_time >= self._time else self._slew_towards(wall_time)
        self._last_wall_time = wall_time
        return self._time

    def resume(self, last_time: int) -> None:
        """Continues after `last_time`, the latest time that an earlier process used."""
        self._time, self._last_wall_time = max(self._time, last_time + 1), self.get_wall_time()

    def allocate_timestamps(self, count: int) -> range:
        """Returns `count` timestamps from now on, each later than all previous ones, so that none tie."""
        first_time = max(self.now(), self._last_allocated + 1)
        self._last_allocated = first_time + count - 1
        return range(first_time, first_time + count)

    def _slew_towards(self, wall_time: int) -> int:
        if wall_time < self._last_wall_time - SECOND:
            log.warning(
                "the machine's clock stepped back by %d seconds", (self._last_wall_time - wall_time) // SECOND
            )
        if self._time - wall_time > _MAX_BACKWARD_STEP:
            self._last_allocated = 0
            return wall_time
        return self._time + max(wall_time - self._last_wall_time, 0) // 2
