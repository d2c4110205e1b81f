"""The exception that the API returns to callers, as an RFC 9457 problem document."""

STATUS_BY_CODE = {
    "malformed": 400,
    "unauthorized": 401,
    "token_expired": 401,
    "forbidden": 403,
    "bad_signature": 403,
    "banned": 403,
    "erased": 403,
    "not_found": 404,
    "board_not_found": 404,
    "not_ranked": 404,
    "period_expired": 404,
    "method_not_allowed": 405,
    "board_conflict": 409,
    "confirmation_required": 409,
    "id_conflict": 409,
    "no_attempts_left": 409,
    "period_closed": 409,
    "revision_changed": 409,
    "submission_changed": 409,
    "too_large": 413,
    "unsupported_encoding": 415,
    "invalid": 422,
    "out_of_bounds": 422,
    "overflow": 422,
    "too_many_segments": 422,
    "rate_limited": 429,
    "internal": 500,
    "overloaded": 503,
    "store_unavailable": 503,
    "index_unavailable": 503,
    "queue_unavailable": 503,
}


class Problem(Exception):
    """An API error, with a stable machine-readable `code` and a human-readable `detail`."""

    def __init__(self, code: str, detail: str, retry_after_seconds: int = 1) -> None:
        super().__init__(detail)
        self.code = code
        self.detail = detail
        self.status = STATUS_BY_CODE[code]
        self.retry_after_seconds = retry_after_seconds


class StartupError(Exception):
    """Startup failed because of an invalid setting or invalid data. The message is a single line."""


def build_field_error(field: str, reason: str) -> Problem:
    return Problem("invalid", f"`{field}` {reason}")


def quote_value(value: object) -> str:
    """Quote a caller's value for an error message, truncated so that the message size is bounded."""
    text = str(value)
    return repr(text if len(text) <= 130 else text[:130] + "…")
