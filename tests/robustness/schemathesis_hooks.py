"""Loaded by Schemathesis, in its own process."""

import zlib

import schemathesis

PATH_PARAMETERS = {"board": "arcade", "player": "ana", "id": "s2"}
QUERY_PARAMETERS = {
    "window": "daily",
    "period": "current",
    "segment": "region:DE",
    "prefix": "arc",
    "tiebreakers": "1",
}
SCORE_FIELDS = {"tiebreakers": [1], "segments": {"region": "DE"}, "windows": None}
DESTRUCTIVE_PATHS = (
    "/v1/boards/{board}",
    "/v1/boards/{board}/void",
    "/v1/players/{player}",
    "/v1/players/{player}/ban",
)
"""A write to these paths could remove the board or player that later requests need."""


@schemathesis.hook
def before_call(context, case, kwargs):
    # Remove webhooks, or the server would send requests to a generated URL.
    if isinstance(case.body, dict):
        case.body.pop("webhook", None)
    elif isinstance(case.body, bytes | str) and "webhook" in str(case.body):
        case.body = {}
    # The choice depends on a hash of the request, so that a seed reproduces the run.
    if zlib.crc32(ascii((case.path_parameters, case.query, case.body)).encode()) % 4:
        _use_existing_resources(case)


def _use_existing_resources(case):
    """With only generated names, almost every response would be a 404 or a 422."""
    is_destructive = case.path in DESTRUCTIVE_PATHS and case.method.upper() != "GET"
    case.path_parameters = {
        name: "spare" if is_destructive else PATH_PARAMETERS.get(name, generated_value)
        for name, generated_value in (case.path_parameters or {}).items()
    }
    case.query = {
        name: QUERY_PARAMETERS.get(name, generated_value)
        for name, generated_value in (case.query or {}).items()
        if name not in ("cursor", "revision")
    }
    if case.path == "/v1/boards/{board}/scores" and isinstance(case.body, dict):
        case.body.update(SCORE_FIELDS)
