"""The query parameters of read routes."""

from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from toprank.engine.read.selector import Selector
from toprank.rules import limits
from toprank.server.router import QueryParameters

Limit = Annotated[int, Meta(ge=1, le=limits.MAX_PAGE_ROWS)]
Radius = Annotated[int, Meta(ge=0, le=limits.MAX_RADIUS)]
Cursor = Annotated[str, Meta(max_length=1000, description="The `next` or `previous` of an earlier page.")]


class ListQuery(QueryParameters, frozen=True):
    limit: Limit = 100
    cursor: Cursor | None = None


class PeriodsQuery(ListQuery, frozen=True):
    window: str | None = None


class SubmissionsQuery(QueryParameters, frozen=True):
    player: str | None = None
    id_prefix: Annotated[str, Meta(max_length=2000, description="Comma-separated id prefixes.")] = ""
    limit: Annotated[
        int, Meta(ge=1, le=limits.MAX_SCAN_ROWS, description="The maximum number of submissions to scan.")
    ] = 1000
    cursor: Cursor | None = None


class PagedQuery(Selector, frozen=True):
    limit: Limit = 100
    cursor: Cursor | None = None


class TopQuery(PagedQuery, frozen=True):
    from_rank: Annotated[
        int, Meta(ge=1, le=2**40, description="The first rank. With shared ranks, it is a row position.")
    ] = 1


class RangeQuery(PagedQuery, frozen=True):
    min: Decimal | None = None
    max: Decimal | None = None


class StandingsQuery(PagedQuery, frozen=True):
    prefix: str = ""


class AroundQuery(Selector, frozen=True):
    radius: Radius = 5


class ScreenQuery(Selector, frozen=True):
    limit: Limit = 10
    radius: Radius = 2


class RankQuery(Selector, frozen=True):
    score: Decimal
    tiebreakers: Annotated[str, Meta(description="All tiebreaker values, comma-separated.")] | None = None


class DistributionQuery(Selector, frozen=True):
    buckets: Annotated[int, Meta(ge=1, le=limits.MAX_BUCKETS)] = 20
