"""Work that must outlive the request that started it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..telemetry import log

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def outlive(self, work: Coroutine[Any, Any, T], ended: asyncio.Future[None]) -> T:
        """Await `work`, which goes on if the caller is cancelled, or if `ended` is given an exception.

        A transport cancels when its client hangs up, but a handler stopped halfway is the very case that a resend
        must survive. This takes a task: anyio's shields do not stop `Task.cancel()`.
        """
        task = self.start(work)
        task.add_done_callback(lambda _: None if ended.done() else ended.set_result(None))
        await ended
        return task.result()

    async def drain(self, seconds: float) -> None:
        """Give this event loop's tasks time to finish, then cancel them."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        while tasks := [task for task in list(self._running) if task.get_loop() is loop]:
            if loop.time() >= deadline:
                log.warning("Shutting down with %d tasks unfinished. Their legs count as crashed.", len(tasks))
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)
                return
            await asyncio.wait(tasks, timeout=deadline - loop.time())

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            task.exception()  # Left unread, asyncio would log its text, which may hold arguments.
