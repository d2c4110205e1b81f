"""Request building, response decoding and retries, with no I/O.

A call is a generator of steps. It yields either a request, and is then sent the response or the transport
error, or a delay in seconds. `Client` and `AsyncClient` only execute those steps, so each call is written
once for both.
"""

import hmac
import random
import ssl
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from decimal import Decimal
from numbers import Integral
from typing import Any, TypeVar
from urllib.parse import quote, urlencode
from uuid import UUID

import httpx
import msgspec

from toprank.client.error import ConnectError, TlsError, ToprankError

T = TypeVar("T")
Steps = Generator[httpx.Request | float, Any, T]

TRANSIENT_STATUSES = (429, 502, 503, 504)

_INITIAL_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 30.0
_UNSENT_REQUEST_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)

encode_json = msgspec.json.Encoder(decimal_format="number").encode
_decode_exact_json = msgspec.json.Decoder(float_hook=Decimal).decode


def to_list(items: Iterable[T], name: str) -> list[T]:
    # A string is iterable too, and would be split into characters.
    if isinstance(items, str | bytes):
        raise ToprankError(None, "invalid", f"`{name}` must be a list, such as [{items!r}], not a string")
    return list(items)


def build_path(*parts: str | int) -> str:
    return "/v1/" + "/".join(map(_encode_path_part, parts))


def _encode_path_part(part: object) -> str:
    # URL normalization removes "." and "..", so `remove_friend(player, "..")` would erase the player.
    if isinstance(part, str) and part not in ("", ".", ".."):
        return quote(part, safe="")
    # `str` of any other type would name an unrelated player, such as "None".
    if isinstance(part, Integral | UUID) and not isinstance(part, bool):
        return str(part)
    description = repr(part) if part is None or isinstance(part, str) else f"a {type(part).__name__}"
    raise ToprankError(None, "invalid", f"{description} cannot be a name or an id")


def drop_none_values(**fields: object) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def compute_backoff_seconds(attempt: int, max_seconds: float) -> float:
    """Exponential backoff, with jitter so that clients do not all retry at the same time."""
    return min(_INITIAL_RETRY_DELAY_SECONDS * (1 << min(attempt, 20)), max_seconds) * random.uniform(0.5, 1)


class Exchange:
    """Builds, signs and retries the requests of one client, and decodes their responses."""

    def __init__(self, http: httpx.Client | httpx.AsyncClient, secret: str | None, retries: int) -> None:
        self._http = http
        self._secret = secret
        self._retries = retries

    def iter_retry_delays(self) -> Iterator[float]:
        """Yields one delay in seconds for each allowed retry."""
        return (
            compute_backoff_seconds(attempt, _MAX_RETRY_DELAY_SECONDS) for attempt in range(self._retries)
        )

    def build_signature_headers(self, board: str, body: bytes) -> dict[str, str]:
        if self._secret is None:
            return {}
        digest = hmac.digest(self._secret.encode(), board.encode() + b"\n" + body, "sha256")
        return {"Toprank-Signature": digest.hex()}

    def build_request(
        self,
        method: str,
        url: str,
        query: Mapping[str, object] | None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Request:
        # httpx's `params` would replace a query that is already in `url`.
        if pairs := [
            (name, _format_query_value(name, value))
            for name, value in drop_none_values(**(query or {})).items()
        ]:
            url += ("&" if "?" in url else "?") + urlencode(pairs)
        return self._http.build_request(
            method,
            url,
            content=body if body is None or isinstance(body, bytes) else encode_json(body),
            headers={**({} if body is None else {"Content-Type": "application/json"}), **(headers or {})},
        )

    def send_request(
        self,
        method: str,
        url: str,
        response_type: type[T],
        query: Mapping[str, object] | None = None,
        body: object = None,
        *,
        repeatable: bool | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Steps[T]:
        """A `response_type` of `object` or `dict` returns untyped JSON, with fractions as `Decimal`."""
        request = self.build_request(method, url, query, body, headers)
        if repeatable is None:
            repeatable = request.method != "POST"
        retry_delays = self.iter_retry_delays()
        while True:
            result: httpx.Response | httpx.RequestError = yield request
            if isinstance(result, httpx.RequestError):
                error = build_unreachable_error(request, result)
                is_retryable = repeatable or isinstance(result, _UNSENT_REQUEST_ERRORS)
            elif result.is_success:
                return _decode_response(result, response_type)
            else:
                error = parse_error_response(result)
                is_retryable = error.status in TRANSIENT_STATUSES and (repeatable or error.status == 429)
            delay_seconds, retry_after_seconds = next(retry_delays, None), error.retry_after_seconds or 0
            if not is_retryable or delay_seconds is None or retry_after_seconds > _MAX_RETRY_DELAY_SECONDS:
                raise error
            yield retry_after_seconds + delay_seconds


class _ProblemDocument(msgspec.Struct):
    code: str
    detail: str


def _format_query_value(name: str, value: object) -> str:
    if name == "tiebreakers" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if isinstance(value, Collection | Iterator) and not isinstance(value, str):
        raise ToprankError(None, "invalid", f"`{name}` takes one value, got a {type(value).__name__}")
    if isinstance(value, bool):
        return "true" if value else "false"
    return value.isoformat() if isinstance(value, date) else str(value)


def format_origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _decode_response(response: httpx.Response, response_type: type[T]) -> T:
    try:
        if response_type is object or response_type is dict:
            return msgspec.convert(_decode_exact_json(response.content or b"null"), response_type)
        return msgspec.json.decode(response.content, type=response_type)
    except msgspec.DecodeError as error:
        detail = f"{format_origin(response.url)} did not send a valid toprank response: {error}"
        raise ToprankError(response.status_code, "bad_reply", detail) from None


def build_unreachable_error(request: httpx.Request, failure: httpx.RequestError) -> ToprankError:
    cause = str(failure) or type(failure).__name__
    if _is_tls_failure(failure.__cause__):
        return TlsError(None, "unreachable", f"TLS with {format_origin(request.url)} failed: {cause}")
    error_type = (
        ConnectError if isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout) else ToprankError
    )
    return error_type(None, "unreachable", f"no complete response from {format_origin(request.url)}: {cause}")


def _is_tls_failure(failure: BaseException | None) -> bool:
    """httpx has no TLS exception type. The `ssl.SSLError` is in the `args` of the httpcore exception."""
    return failure is not None and any(isinstance(error, ssl.SSLError) for error in (failure, *failure.args))


def parse_error_response(response: httpx.Response) -> ToprankError:
    status, retry_after = response.status_code, response.headers.get("Retry-After", "")
    # A proxy's error page is not a problem document.
    problem = _ProblemDocument(
        "bad_reply", f"{format_origin(response.url)} returned {status} {response.reason_phrase}"
    )
    with suppress(msgspec.DecodeError):
        problem = msgspec.json.decode(response.content, type=_ProblemDocument)
    return ToprankError(
        status, problem.code, problem.detail, int(retry_after) if retry_after.isdecimal() else None
    )
