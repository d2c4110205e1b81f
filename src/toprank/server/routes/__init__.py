"""Every HTTP route."""

from functools import cache

from toprank.rules.access import Permission
from toprank.rules.decoding import encode_json
from toprank.server.http import Request, Response
from toprank.server.openapi import build_openapi_document
from toprank.server.router import Routes
from toprank.server.routes import (
    access,
    boards,
    moderation,
    operations,
    players,
    ranks,
    scores,
    transfer,
    web,
)

ROUTES = Routes(
    route
    for module in (boards, scores, ranks, players, access, moderation, transfer, operations, web)
    for route in module.routes
)


@ROUTES.add(
    "GET /openapi.json", Permission.NONE, operation_id="openapi", response_types={200: "application/json"}
)
async def get_openapi_document(request: Request) -> Response:
    """This description of the API"""
    return Response(_encode_document())


@cache
def _encode_document() -> bytes:
    return encode_json(build_openapi_document(route for route in ROUTES if route not in web.routes))
