"""Resolves the parameters of a read to a window, a period and a segment."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

from msgspec import Meta, Struct

from toprank.engine.pagination import PageCursor, build_cursor_problem, decode_cursor
from toprank.problem import build_field_error, quote_value
from toprank.rules import limits
from toprank.rules.board import Board
from toprank.rules.period import Period, Window
from toprank.rules.text import check_id
from toprank.rules.times import check_datetime


class Selector(Struct, frozen=True, kw_only=True):
    window: Annotated[str, Meta(description="The board's first window by default.")] | None = None
    period: Annotated[str, Meta(description="`current`, `previous`, or a date or time inside it.")] = (
        "current"
    )
    segment: Annotated[str, Meta(description="Such as `region:DE`.")] | None = None
    revision: Annotated[int, Meta(description="Fail if the closed period is at another revision.")] | None = (
        None
    )
    approximate: Annotated[bool, Meta(description="Let one rank beyond 1,000 be estimated, if sharded.")] = (
        False
    )


def resolve_selector(
    board: Board, selector: Selector, now: int, cursor: PageCursor | None = None
) -> tuple[Window, Period, str]:
    window = board.get_window(selector.window)
    segment = "" if selector.segment is None else _parse_segment(board, selector.segment)
    if cursor is None:
        return window, _resolve_period(board, window, selector.period, now), segment
    if selector.window is None:
        window = board.windows.get(cursor.window, window)
    period = window.get_period_by_start(cursor.at)
    is_relative = selector.period in ("current", "previous")
    if (
        period is None
        or (cursor.board, cursor.window) != (board.id, window.name)
        or (segment and segment != cursor.segment)
        or not (is_relative or period == _resolve_period(board, window, selector.period, now))
    ):
        raise build_cursor_problem()
    return window, period, cursor.segment


def parse_page_cursor(board: Board, text: str | None) -> PageCursor | None:
    if text is None:
        return None
    cursor = decode_cursor(text, PageCursor)
    player = cursor.key[board.key_format.head_bytes :]
    if not 0 < len(player) <= limits.MAX_ID_BYTES or min(player) < 0x20:
        raise build_cursor_problem()
    return cursor


def _parse_segment(board: Board, text: str) -> str:
    name, colon, value = text.partition(":")
    if not colon:
        raise build_field_error(
            "segment", f"must be a name and a value, like 'region:DE', got {quote_value(text)}"
        )
    board.check_segment_name(name, "segment")
    check_id(value, "segment")
    return text


def _resolve_period(board: Board, window: Window, text: str, now: int) -> Period:
    if text == "current":
        return window.get_current_period(now)
    period = (
        window.get_previous_period(now)
        if text == "previous"
        else window.get_period_at(_parse_time(board, text))
    )
    if period is None:
        raise build_field_error(
            "period", f"is {quote_value(text)}, but the window {window.name!r} has no such period"
        )
    return period


def _parse_time(board: Board, text: str) -> int:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        hint = "; in a URL, + is written %2B" if " " in text else ""
        reason = (
            f"must be 'current', 'previous', or a date or time like 2027-01-04, got {quote_value(text)}{hint}"
        )
        raise build_field_error("period", reason) from None
    return check_datetime(
        parsed if parsed.tzinfo else parsed.replace(tzinfo=ZoneInfo(board.definition.timezone)), "period"
    )
