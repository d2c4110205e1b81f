"""A board's stored record, and its compiled form for the write and read paths."""

from collections.abc import Sequence
from hashlib import blake2b

from msgspec import Struct, field

from toprank.problem import build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.definition import Definition, WindowDefinition
from toprank.rules.key import Columns, KeyFormat
from toprank.rules.period import SLOT_COUNT, Period, Window, get_schedule
from toprank.rules.score import MAX_INT64, MIN_INT64, Number, scale_number, unscale_number
from toprank.rules.times import MAX_TIME, MIN_TIME, to_microseconds

_MAX_BOARD_VERSION = 2**62

Target = tuple[Window, Period | None]
"""A window and its period at a given time, or None if the window does not cover that time."""


class VoidFilter(Struct):
    """The submissions that a bulk void applies to. This is a stored format."""

    start: int
    end: int
    min_score: int = field(name="lowest")
    max_score: int = field(name="highest")
    player: str | None
    id: str | None = None
    board_version: int = _MAX_BOARD_VERSION
    """The board version that started this void. Rows written at this version or later are exempt."""
    started_at: int = 0
    """Queued scores that were received before this time are not exempt, even if they are written later."""


class BoardRecord(Struct):
    """A board as it is stored."""

    id: int
    """Never reused, so a new board with the name of a deleted one starts empty."""
    name: str
    version: int
    definition: Definition
    slots: list[str]
    """Window names in order of creation. A window's index in this list is part of its period ids."""
    filling_windows: list[str] = field(default=[], name="filling")
    """Windows that were added to an existing board, and that a job is still filling from history."""
    pending_voids: list[VoidFilter] = []
    """Bulk voids with unfinished jobs. Writers read them under the partition lock, with no extra query."""

    @property
    def partitions(self) -> range:
        return range(self.id * limits.MAX_SHARDS, self.id * limits.MAX_SHARDS + self.definition.shards)


def get_shard_index(player: str, shard_count: int) -> int:
    """Stored data depends on this hash function, so it must never change."""
    return int.from_bytes(blake2b(player.encode(), digest_size=8).digest()) % shard_count


def get_board_id(partition: int) -> int:
    return partition // limits.MAX_SHARDS


class Board:
    def __init__(self, record: BoardRecord) -> None:
        definition = record.definition
        self.record = record
        self.id = record.id
        self.name = record.name
        self.version = record.version
        self.definition = definition
        self.partitions = record.partitions
        self.key_format = KeyFormat([definition.order, *(column.order for column in definition.tiebreakers)])
        self.tie_bytes = self.key_format.column_bytes if definition.ties == "shared" else 0
        """Players whose sort keys have a common prefix of this length share a rank. 0 if ranks are unique."""
        self.windows = {
            window.name: self._compile_window(window) for window in definition.list_window_definitions()
        }
        self.first_window = next(iter(self.windows.values()))
        min_score, max_score = (
            definition.get_scaled_value("min_score"),
            definition.get_scaled_value("max_score"),
        )
        self.min_score = MIN_INT64 if min_score is None else min_score
        self.max_score = MAX_INT64 if max_score is None else max_score
        self.review_beyond = definition.get_scaled_value("review_beyond")
        self.has_limits = bool(definition.max_per_minute or definition.max_attempts)
        self._cached_targets: tuple[int, int, Sequence[Target]] = (0, 0, ())

    def needs_review(self, score: int) -> bool:
        if self.review_beyond is None:
            return False
        return score > self.review_beyond if self.definition.order == "desc" else score < self.review_beyond

    def get_shard_index(self, player: str) -> int:
        shard_count = self.definition.shards
        return 0 if shard_count == 1 else get_shard_index(player, shard_count)

    def get_partition_id(self, player: str) -> int:
        return self.partitions[self.get_shard_index(player)]

    def get_window(self, name: str | None, field: str = "window") -> Window:
        if name is None:
            return self.first_window
        if name not in self.windows:
            raise build_field_error(
                field, f"must be one of this board's: {', '.join(self.windows)}; got {quote_value(name)}"
            )
        return self.windows[name]

    def get_window_by_period(self, period_id: int) -> Window:
        return self.windows[self.record.slots[period_id % SLOT_COUNT]]

    def get_targets(self, at: int) -> Sequence[Target]:
        """Return the identical object while the periods are unchanged, so callers can compare with `is`."""
        start, end, targets = self._cached_targets
        if not start <= at < end:
            targets = [(window, window.get_period_at(at)) for window in self.windows.values()]
            periods = [period for _, period in targets if period]
            if len(periods) == len(targets):
                self._cached_targets = (
                    max(period.start for period in periods),
                    min(period.end for period in periods),
                    targets,
                )
        return targets

    def get_next_period_end(self, now: int) -> int:
        """Return the earliest end of a current period after `now`, or `MAX_TIME` if there is none."""
        ends = (window.get_current_period(now).end for window in self.windows.values())
        return min((end for end in ends if end > now), default=MAX_TIME)

    def check_segment_name(self, name: str, field: str) -> str:
        if name not in self.definition.segments:
            segment_names = ", ".join(self.definition.segments) or "none"
            raise build_field_error(
                field, f"names {quote_value(name)}, but this board's segments are: {segment_names}"
            )
        return name

    def scale_columns(self, score: Number, tiebreakers: list[Number]) -> Columns:
        definitions = self.definition.tiebreakers
        scaled = scale_number(score, self.definition.decimals, "score")
        if len(tiebreakers) != len(definitions):
            names = ", ".join(column.name for column in definitions) or "none"
            raise build_field_error(
                "tiebreakers", f"must have {len(definitions)} values ({names}), got {len(tiebreakers)}"
            )
        if not definitions:
            return (scaled,)
        return scaled, *(
            scale_number(value, column.decimals, f"tiebreakers[{index}]")
            for index, (value, column) in enumerate(zip(tiebreakers, definitions, strict=True))
        )

    def unscale_score(self, scaled: int) -> Number:
        return unscale_number(scaled, self.definition.decimals)

    def unscale_tiebreakers(self, columns: Columns) -> list[Number] | None:
        definitions = self.definition.tiebreakers
        if not definitions:
            return None
        return [
            unscale_number(columns[index], column.decimals) for index, column in enumerate(definitions, 1)
        ]

    def _compile_window(self, window: WindowDefinition) -> Window:
        cron = window.effective_cron
        return Window(
            window.name,
            self.record.slots.index(window.name),
            get_schedule(cron, self.definition.timezone) if cron else None,
            self.definition.grace_seconds if window.grace_seconds is None else window.grace_seconds,
            to_microseconds(window.start) if window.start else MIN_TIME,
            to_microseconds(window.end) if window.end else MAX_TIME,
        )
