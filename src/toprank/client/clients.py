"""`Client` and `AsyncClient`, which run the same API calls with blocking I/O and with asyncio."""

import asyncio
import ssl
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self, TypeVar

import httpx
from websockets.asyncio.client import connect as connect_async
from websockets.sync.client import connect

from toprank.client.admin import AdminCalls
from toprank.client.calls import GameCalls
from toprank.client.error import ToprankError
from toprank.client.exchange import Exchange, Steps, build_unreachable_error, parse_error_response
from toprank.client.live import WATCH_ERRORS, Watch
from toprank.client.pagination import Paginator
from toprank.client.responses import Page

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8080"


class Client(GameCalls, AdminCalls):
    """The blocking client. It is thread-safe.

    `key` is an API key or a session token. With a token, the session's `secret` signs scores.
    """

    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        secret: str | None = None,
        timeout_seconds: float = 30,
        retries: int = 4,
    ) -> None:
        self._http = httpx.Client(**_build_http_options(url, key), timeout=timeout_seconds)
        self._exchange = Exchange(self._http, secret, retries)
        self._retries = retries

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def stream(self, method: str, url: str, query: Mapping[str, object]) -> Iterator[httpx.Response]:
        """Streams a response. The request is not retried, and a truncated body raises `ToprankError`."""
        request = self._exchange.build_request(method, url, query)
        try:
            with closing(self._http.send(request, stream=True)) as response:
                if not response.is_success:
                    response.read()
                    raise parse_error_response(response)
                yield response
        except httpx.RequestError as failure:
            raise build_unreachable_error(request, failure) from None

    def _run_steps(self, steps: Steps[T]) -> T:
        result: object = None
        while True:
            try:
                step = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if not isinstance(step, httpx.Request):
                time.sleep(step)
                continue
            try:
                result = self._http.send(step)
            except httpx.RequestError as failure:
                result = failure

    def _iterate_items(self, paginator: Paginator[T]) -> Iterator[T]:
        while paginator.has_next_page:
            yield from self._run_steps(paginator.fetch_next_page(self._exchange))

    def _watch_pages(self, subscription: Mapping[str, object]) -> Generator[Page, None, None]:
        watch = Watch(self._http, self._retries, **subscription)
        while True:
            try:
                with connect(**watch.socket_options) as socket, ExitStack() as stack:
                    # Close at exit: `close` would hang once the interpreter has stopped the reader thread.
                    stack.callback(weakref.finalize(socket, socket.close))
                    for message in watch.initial_messages:
                        socket.send(message)
                    while True:
                        try:
                            watch.apply_message(socket.recv(watch.receive_timeout_seconds))
                        except TimeoutError:
                            yield from watch.pop_pending_page()
            except WATCH_ERRORS as failure:
                delay_seconds = watch.handle_failure(failure)
            yield from watch.pop_pending_page()
            time.sleep(delay_seconds)


class AsyncClient(GameCalls, AdminCalls):
    """`Client` for asyncio: await its calls, and iterate over its lists with `async for`."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        key: str | None = None,
        *,
        secret: str | None = None,
        timeout_seconds: float = 30,
        retries: int = 4,
    ) -> None:
        self._http = httpx.AsyncClient(**_build_http_options(url, key), timeout=timeout_seconds)
        self._exchange = Exchange(self._http, secret, retries)
        self._retries = retries

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_steps(self, steps: Steps[T]) -> T:
        result: object = None
        while True:
            try:
                step = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            if not isinstance(step, httpx.Request):
                await asyncio.sleep(step)
                continue
            try:
                result = await self._http.send(step)
            except httpx.RequestError as failure:
                result = failure
            except ssl.SSLError as failure:  # With asyncio, httpx wraps only TLS handshake errors.
                read_error = result = httpx.ReadError(str(failure))
                read_error.__cause__ = failure

    async def _iterate_items(self, paginator: Paginator[T]) -> AsyncIterator[T]:
        while paginator.has_next_page:
            for item in await self._run_steps(paginator.fetch_next_page(self._exchange)):
                yield item

    async def _watch_pages(self, subscription: Mapping[str, object]) -> AsyncGenerator[Page, None]:
        watch = Watch(self._http, self._retries, **subscription)
        while True:
            try:
                async with connect_async(**watch.socket_options) as socket:
                    for message in watch.initial_messages:
                        await socket.send(message)
                    while True:
                        try:
                            async with asyncio.timeout(watch.receive_timeout_seconds):
                                watch.apply_message(await socket.recv())
                        except TimeoutError:
                            for page in watch.pop_pending_page():
                                yield page
            except WATCH_ERRORS as failure:
                delay_seconds = watch.handle_failure(failure)
            for page in watch.pop_pending_page():
                yield page
            await asyncio.sleep(delay_seconds)


def _build_http_options(url: str, key: str | None) -> dict[str, Any]:
    try:
        base_url = httpx.URL(url)
    except httpx.InvalidURL:
        base_url = httpx.URL()
    if base_url.scheme not in ("http", "https") or not base_url.host:
        raise ToprankError(None, "invalid", f"the server's URL must look like {DEFAULT_URL}")
    key = (key or "").strip()
    # httpx would reject such a header with an error message that contains the key.
    if not (key.isascii() and key.isprintable()):
        raise ToprankError(None, "invalid", "the key must contain only printable ASCII characters")
    return {"base_url": base_url, "headers": {"Authorization": f"Bearer {key}"} if key else {}}
