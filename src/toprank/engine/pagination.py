"""Keyset pagination. A cursor is a position in a list, encoded as text that is opaque to callers."""

from base64 import b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, MsgspecError, Struct, msgpack

from toprank.problem import Problem, build_field_error

K = TypeVar("K")
R = TypeVar("R")

CursorTime = Annotated[int, Meta(ge=-(2**62), le=2**62)]
CursorText = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]*\Z", max_length=200)]


class Keyset(Generic[K]):
    """The sort key of a list: its type, which validates cursors, and the bound of the first page."""

    def __init__(self, key_type: Any, initial_key: K) -> None:
        self._key_type = key_type
        self._initial_key = initial_key

    async def fetch_page(
        self,
        fetch_rows: Callable[[K, int], Awaitable[list[R]]],
        get_key: Callable[[R], K],
        limit: int,
        cursor: str | None,
    ) -> tuple[list[R], str | None]:
        """Returns up to `limit` rows, and the cursor of the next page or None on the last page.

        `fetch_rows(key, row_count)` returns the rows after `key` in list order: at least `row_count` of them,
        or all if there are fewer.
        """
        key: K = self._initial_key if cursor is None else decode_cursor(cursor, self._key_type)
        rows = await fetch_rows(key, limit + 1)
        return rows[:limit], encode_cursor(get_key(rows[limit - 1])) if len(rows) > limit else None


class PageCursor(Struct, array_like=True):
    """A position in a ranking.

    It holds a sort key and not an offset, so rank changes neither repeat nor skip a player who has not moved.
    It also holds the view, so paging across a period boundary stays in the first page's period.
    """

    board: int
    window: str
    at: CursorTime
    segment: CursorText
    key: bytes
    backward: bool


def encode_cursor(position: object) -> str:
    return urlsafe_b64encode(msgpack.encode(position)).rstrip(b"=").decode()


def decode_cursor(text: str, position_type: type[K]) -> K:
    try:
        data = b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
        return msgpack.decode(data, type=position_type)
    except (ValueError, MsgspecError, RecursionError):
        raise build_cursor_problem() from None


def build_cursor_problem() -> Problem:
    return build_field_error("cursor", "was not returned by this list")
