"""Jobs that wait together go to a server together. A batch has its own task, so no caller's fate is another's."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Generic, TypeVar

from ..core.store import StoreError

T = TypeVar("T")

MAX_JOBS = 128
MAX_BYTES = 1 << 20  # A larger job goes alone.


class Job(Generic[T]):
    __slots__ = ("future", "request")

    def __init__(self, request: T) -> None:
        self.request = request
        self.future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    @property
    def is_waiting(self) -> bool:
        """False once it has ended, or its caller was cancelled."""
        return not self.future.done()

    def end(self, outcome: object) -> None:
        """The caller gets `outcome` returned, or raised if it is an exception."""
        if self.future.done():
            return
        if isinstance(outcome, BaseException):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)


class _Batch(Generic[T]):
    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.jobs: list[Job[T]] = []
        self.size = 0
        self.is_open = True

    def takes(self, size: int) -> bool:
        return self.is_open and len(self.jobs) < MAX_JOBS and self.size + size <= MAX_BYTES


class Batcher(Generic[T]):
    """At most `in_flight` batches are under way, and the next one fills meanwhile. No timer holds a job back.

    `send` ends each job that is still waiting. If it raises, the jobs that are left get its error.
    """

    def __init__(self, send: Callable[[list[Job[T]]], Awaitable[None]], in_flight: int) -> None:
        self._send = send
        self._turns = asyncio.Semaphore(in_flight)
        self._batches: list[_Batch[T]] = []
        self._alone = 0

    @property
    def is_idle(self) -> bool:
        return not (self._batches or self._alone)

    async def send_alone(self, request: T) -> Any:
        """From the caller's own task, which saves two turns of the loop. It takes the place of one batch."""
        job = Job(request)
        self._alone += 1
        try:
            async with self._turns:
                await self._send([job])
        finally:
            self._alone -= 1
        return job.future.result()

    async def submit(self, request: T, size: int) -> Any:
        job = Job(request)
        batch = self._add(job, size)
        try:
            return await job.future
        except asyncio.CancelledError:
            if not any(other.is_waiting for other in batch.jobs):
                self._abandon(batch)
            raise

    def _add(self, job: Job[T], size: int) -> _Batch[T]:
        joins = bool(self._batches) and self._batches[-1].takes(size)
        batch = self._batches[-1] if joins else _Batch()
        batch.jobs.append(job)
        batch.size += size
        if not joins:
            self._batches.append(batch)
            batch.task = asyncio.create_task(self._run(batch), context=contextvars.Context())
            batch.task.add_done_callback(partial(self._end, batch))
        return batch

    async def _run(self, batch: _Batch[T]) -> None:
        async with self._turns:
            batch.is_open = False
            await self._send(batch.jobs)

    def _abandon(self, batch: _Batch[T]) -> None:
        """This is what ends a trip that hangs: each caller has a deadline, and the batch has none."""
        batch.is_open = False
        if not batch.task.cancelling():
            batch.task.cancel()

    def _end(self, batch: _Batch[T], task: asyncio.Task[None]) -> None:
        self._batches.remove(batch)
        error = StoreError("The trip to the store was cancelled.") if task.cancelled() else task.exception()
        if error:
            for job in batch.jobs:
                job.end(error)
