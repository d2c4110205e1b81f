"""Cursor pagination."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Generic, TypeVar

from msgspec import defstruct
from msgspec.structs import asdict

from toprank.client.exchange import Exchange, Steps
from toprank.client.responses import Period

T = TypeVar("T")


class Paginator(Generic[T]):
    """Fetches the pages of `url` in order. Each response has its items in `items_field`."""

    def __init__(
        self,
        url: str,
        items_field: str,
        item_type: Callable[..., T],
        query: Mapping[str, object] | None = None,
    ):
        self._url = url
        self._items_field = items_field
        self._response_type = dict if item_type is dict else _build_page_type(items_field, item_type)
        self._query = dict(query or {})
        self.has_next_page = True

    def fetch_next_page(self, exchange: Exchange) -> Steps[list[T]]:
        response = yield from exchange.send_request("GET", self._url, self._response_type, self._query)
        page: dict[str, Any] = response if isinstance(response, dict) else asdict(response)
        self.has_next_page = page.get("next") is not None
        self._query.update(cursor=page.get("next"), from_rank=None)
        # Pin `revision`, so that iteration fails if a closed period is moderated between two pages.
        if isinstance(period := page.get("period"), Period) and period.revision is not None:
            self._query["revision"] = period.revision
        items: list[T] = page[self._items_field]
        return items


@cache
def _build_page_type(items_field: str, item_type: Any) -> type[Any]:
    return defstruct(
        "Page", [(items_field, list[item_type]), ("next", str | None, None), ("period", Period | None, None)]
    )
