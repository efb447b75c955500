"""Calling users' functions, which may be sync or async."""

import asyncio
import contextlib
import contextvars
import inspect
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

from .protocol import NoEffect

T = TypeVar("T")

THREADS = 256


class NoThread(NoEffect):
    """A sync function waited for a thread in vain, and never ran."""


async def awaited(value: T | Awaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


async def off_loop(fn: Callable[[], Any], deadline: float | None = None) -> Any:
    """Run slow work. A sync function gets a thread: on the event loop it would stop every lease renewal.

    Nothing can stop a thread, so a cancellation waits for it. `deadline` is the loop's time by which it must start.
    """
    try:
        return await (fn() if inspect.iscoroutinefunction(fn) else awaited(await in_thread(fn, deadline)))
    except asyncio.CancelledError as error:
        if is_cancelled():
            raise
        raise RuntimeError("The function raised CancelledError, though its caller was not cancelled.") from error


def is_cancelled() -> bool:
    """False where a `CancelledError` is only the failure of something that this task awaited."""
    task = asyncio.current_task()
    return bool(task and task.cancelling())


async def in_thread(fn: Callable[[], T], deadline: float | None) -> T:
    loop = asyncio.get_running_loop()
    job, over = _threads(os.getpid()).submit(contextvars.copy_context().run, fn), asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(over.set)

    job.add_done_callback(wake)
    timer = None if deadline is None else loop.call_at(deadline, job.cancel)  # which spares a job that runs
    try:
        await over.wait()
    except asyncio.CancelledError:
        job.cancel()
        await despite_cancellation(over)
        raise
    finally:
        if timer:
            timer.cancel()
    if job.cancelled():
        raise NoThread(f"All {THREADS} threads were busy, so a part of the call never started.")
    if isinstance(error := job.exception(), BaseException) and not isinstance(error, Exception):
        raise RuntimeError(f"The function raised {type(error).__name__}.") from error
    return job.result()


async def despite_cancellation(event: asyncio.Event) -> None:
    while not event.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await event.wait()


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Not the loop's own pool, which is small, and which the store's name look-ups need."""
    return ThreadPoolExecutor(THREADS, "mrtr-state-step")
