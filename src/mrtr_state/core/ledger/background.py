"""Work that must outlive the request that started it."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any, TypeVar

from ..protocol import Refused
from ..telemetry import log
from .records import Records, StoredRecord

T = TypeVar("T")


class Background:
    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self.watched_claims = 0

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def run_detached(self, work: Coroutine[Any, Any, T], ended: asyncio.Future[None]) -> T:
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


class Waiting:
    """A duplicate's wait for a running leg. Duplicates in one process share one poll."""

    def __init__(self, records: Records, background: Background) -> None:
        self._records, self._background = records, background
        self._polls: dict[tuple[asyncio.AbstractEventLoop, bytes, bytes], asyncio.Task[StoredRecord | None]] = {}

    async def change(self, flow: bytes, seen: StoredRecord, deadline: float) -> StoredRecord | None:
        """The record once its running leg has ended or died, or a poll has. Raises `in_progress` at the deadline."""
        loop = asyncio.get_running_loop()
        key = (loop, flow, seen.version)
        if (patience := deadline - loop.time()) > 0:
            if key not in self._polls:
                self._polls[key] = self._background.start(self._poll(flow, deadline))
                self._polls[key].add_done_callback(lambda _: self._polls.pop(key))
            done, _ = await asyncio.wait([self._polls[key]], timeout=patience)
            with contextlib.suppress(Refused):  # The leg is running, so "nothing ran" would be untrue.
                for poll in done:
                    return poll.result()
        raise Refused("in_progress")

    async def _poll(self, flow: bytes, deadline: float) -> StoredRecord | None:
        pause = 0.004
        while True:
            await asyncio.sleep(pause)
            found = await self._records.read(flow)
            running = found is not None and found.alive  # Each of its checkpoints has another version.
            if not running or asyncio.get_running_loop().time() >= deadline:
                return found
            pause = min(2 * pause, 0.1)
