"""An event loop with a virtual clock, and processes on it that can be frozen or killed.

Cancelling a worker's tasks would run their `finally` blocks, which no SIGKILL does. So each callback belongs to a
process, and the loop does not run those of a process that is stopped.
"""

import asyncio
import contextvars
import selectors
import time
from collections import deque
from collections.abc import Coroutine
from types import SimpleNamespace
from typing import Any

_owner: contextvars.ContextVar["Process | None"] = contextvars.ContextVar("process", default=None)
_SKIPPED = SimpleNamespace(_cancelled=True)


class Process:
    def __init__(self, name: str) -> None:
        self.name = name
        self.dead = False
        self.frozen = False
        self.parked: list[asyncio.Handle] = []
        self.tasks: set[asyncio.Task[Any]] = set()

    def context(self) -> contextvars.Context:
        context = contextvars.Context()
        context.run(_owner.set, self)
        return context

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        return asyncio.create_task(work, context=self.context())

    def kill(self) -> None:
        self.dead = True

    def freeze(self, seconds: float) -> None:
        self.frozen = True
        asyncio.get_running_loop().call_later(seconds, self._thaw, context=contextvars.Context())

    async def dispose(self) -> None:
        """Unwind its tasks once the history is over."""
        self.dead = False
        self._thaw()
        while self.tasks:
            for task in self.tasks:
                task.cancel()
            await asyncio.wait(self.tasks, timeout=1)

    def _thaw(self) -> None:
        self.frozen = False
        asyncio.get_running_loop()._ready.extend(self.parked)
        self.parked.clear()


def current_process() -> Process | None:
    return _owner.get()


def _stopped_owner(handle: asyncio.Handle | None) -> Process | None:
    process = handle._context.get(_owner) if handle else None
    return process if process and (process.dead or process.frozen) else None


class _ReadyQueue(deque[Any]):
    def popleft(self) -> Any:
        handle = super().popleft()
        if process := _stopped_owner(handle):
            process.parked.append(handle)
            return _SKIPPED
        return handle


class _Selector(selectors.DefaultSelector):
    def __init__(self, *, virtual: bool) -> None:
        super().__init__()
        self.virtual = virtual
        self.now = 0.0

    def select(self, timeout: float | None = None) -> Any:
        found = super().select(0 if self.virtual else timeout)
        events = [(key, mask) for key, mask in found if not any(map(_stopped_owner, key.data))]
        if events or timeout == 0:
            return events
        if self.virtual:
            assert timeout is not None, "Nothing is left that could wake the loop."
            self.now += timeout
        elif found:  # The socket of a stopped process stays readable.
            time.sleep(0.001)
        return events


class Loop(asyncio.SelectorEventLoop):
    """On the virtual clock, it jumps to its next timer whenever it has nothing else to do."""

    def __init__(self, *, virtual: bool = True) -> None:
        super().__init__(_Selector(virtual=virtual))
        self._ready = _ReadyQueue()
        self._clock_resolution = 1e-6  # A finer one is lost in rounding after some weeks.
        self.set_task_factory(_owned_task)

    def time(self) -> float:
        return self._selector.now if self._selector.virtual else super().time()


def _owned_task(loop: Loop, work: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(work, loop=loop, **options)
    context = options.get("context")
    if process := context.get(_owner) if context else _owner.get():
        process.tasks.add(task)
        task.add_done_callback(process.tasks.discard, context=contextvars.Context())
    return task
