"""Calling users' functions, which may be sync or async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def awaited(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


async def off_loop(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run slow work. A sync function gets a thread: on the event loop it would stop every lease renewal."""
    if inspect.iscoroutinefunction(fn):
        return await fn(*args, **kwargs)
    return await awaited(await asyncio.to_thread(fn, *args, **kwargs))
