"""Polling for async tests. Blocking tests use `stack.service.wait_until`."""

import asyncio
import inspect
import time
from contextlib import suppress


async def wait_until(
    condition, timeout_seconds=30, *, description=None, ignored_errors=(), interval_seconds=0.005
):
    """Polls `condition`, sync or async, and returns its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        with suppress(ignored_errors):
            result = condition()
            if result := await result if inspect.isawaitable(result) else result:
                return result
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_seconds:g} s for {description or condition}")
        await asyncio.sleep(interval_seconds)
