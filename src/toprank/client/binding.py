"""Typed decorators that make one method blocking on `Client` and asynchronous on `AsyncClient`."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator, Mapping
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, overload

from toprank.client.exchange import Steps
from toprank.client.pagination import Paginator
from toprank.client.responses import Page

P = ParamSpec("P")
T = TypeVar("T")


class _SyncExecutor(Protocol):
    """The methods of `Client` that perform the I/O of a decorated method."""

    def _run_steps(self, steps: Steps[T]) -> T: ...
    def _iterate_items(self, paginator: Paginator[T]) -> Iterator[T]: ...
    def _watch_pages(self, subscription: Mapping[str, object]) -> Generator[Page, None, None]: ...


class _AsyncExecutor(Protocol):
    """The methods of `AsyncClient` that perform the I/O of a decorated method."""

    async def _run_steps(self, steps: Steps[T]) -> T: ...
    def _iterate_items(self, paginator: Paginator[T]) -> AsyncIterator[T]: ...
    def _watch_pages(self, subscription: Mapping[str, object]) -> AsyncGenerator[Page, None]: ...


class api_call(Generic[P, T]):
    """Wraps a method that returns `Steps`. The client runs the steps and returns their result."""

    def __init__(self, method: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        self._method = method

    @overload
    def __get__(self, client: _SyncExecutor, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, client: _AsyncExecutor, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return _bind_method(self._method, client, client and client._run_steps)


class paginated_call(Generic[P, T]):
    """Wraps a method that returns a `Paginator`. The client yields the items, fetching pages on demand."""

    def __init__(self, method: Callable[Concatenate[Any, P], Paginator[T]]) -> None:
        self._method = method

    @overload
    def __get__(self, client: _SyncExecutor, owner: type) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, client: _AsyncExecutor, owner: type) -> Callable[P, AsyncIterator[T]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return _bind_method(self._method, client, client and client._iterate_items)


class live_call(Generic[P]):
    """Wraps a method that returns a subscription's fields. The client yields the page after each change."""

    def __init__(self, method: Callable[Concatenate[Any, P], Mapping[str, object]]) -> None:
        self._method = method

    @overload
    def __get__(self, client: _SyncExecutor, owner: type) -> Callable[P, Generator[Page, None, None]]: ...
    @overload
    def __get__(self, client: _AsyncExecutor, owner: type) -> Callable[P, AsyncGenerator[Page, None]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        return _bind_method(self._method, client, client and client._watch_pages)


def _bind_method(method: Callable[..., Any], client: object, execute: Callable[[Any], Any]) -> Any:
    if client is None:
        return method
    bound_method = method.__get__(client)
    return wraps(bound_method)(lambda *args, **kwargs: execute(bound_method(*args, **kwargs)))
