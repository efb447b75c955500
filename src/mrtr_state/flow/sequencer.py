"""Flow calls take effect one at a time, in the order of the code, however they are awaited."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextvars import ContextVar
from typing import Any, TypeVar

from ..core.protocol import Declined, Refused
from ..core.questions import Asking
from .journal import FlowError

T = TypeVar("T")

_CATCH_UP = 500  # hundredths of a second
_inside: ContextVar["CallSequencer | None"] = ContextVar("mrtr_state.inside", default=None)


class Interruption(BaseException):
    """Ends a run of the handler. It is no `Exception`, so that `except Exception` cannot swallow it."""


class Pending(Interruption):
    """Ends the leg with a question."""

    def __init__(self, asking: Asking) -> None:
        super().__init__()
        self.asking = asking


class Halt(Interruption):
    """Stops the leg where it is, as a crash would. A handler must not clean up after what another may go on with."""

    def __init__(self, why: Refused) -> None:
        super().__init__()
        self.why = why


class CallSequencer:
    def __init__(self) -> None:
        self.pending: Interruption | None = None
        self.cleaning_up = False
        """Whether the current call stands in an `except` block."""
        self.caller: asyncio.Task[Any] | None = None
        """The task that made the current call. `gather` and its like run the call in another."""
        self.forgot_await = False
        """Whether an earlier call has not been awaited."""
        self._outer_exception = sys.exception()
        self._handler = asyncio.current_task()
        self._lock = asyncio.Lock()
        self._made = 0
        self._unawaited: dict[int, None] = {}  # an ordered set
        self._failure: tuple[int, BaseException] | None = None
        self._askers: set[object] = set()  # the tasks that have asked a question themselves
        self._declined: tuple[Collection[object], Declined] | None = None  # with the tasks that were running then
        self._closed = False

    def enlist(
        self, work: Callable[[], Awaitable[T]], *, asks: bool = False, ready: Callable[[], bool] | None = None
    ) -> Coroutine[Any, Any, T]:
        """Call this where the handler makes the call, which may be before it awaits it. A step has a `ready`."""
        if _inside.get() is self:
            raise FlowError("A step or a check cannot use the flow. Make the call from the handler itself.")
        self._made += 1
        self._unawaited[self._made] = None
        task, cleaning_up = asyncio.current_task(), sys.exception() not in (None, self._outer_exception)
        if asks:
            self._askers.add(task)
        if ready and not cleaning_up and task is not self._handler:
            return self._run_beside(ready, task, self._made, work)
        return self._run(task, self._made, cleaning_up, work)

    async def close(self) -> None:
        """Let the running call end, and start no other."""
        self._closed = True
        async with self._lock:
            self.forgot_await = self.forgot_await or bool(self._unawaited)

    async def _run_beside(
        self, ready: Callable[[], bool], task: asyncio.Task[Any] | None, number: int, work: Callable[[], Awaitable[T]]
    ) -> T:
        """A step of a helper that runs beside others. If it is ahead, they get time to catch up with the last leg."""

        async def unless_declined() -> T:
            if self._declined and task in self._declined[0] and task not in self._askers:  # It cannot have heard.
                raise self._declined[1]
            return await work()

        if not ready():
            del self._unawaited[number]
            for _ in range(_CATCH_UP):
                if ready() or self.pending or self._closed:
                    break
                await asyncio.sleep(0.01)
            self._unawaited[number] = None
        return await self._run(task, number, False, unless_declined)

    async def _run(
        self, task: asyncio.Task[Any] | None, number: int, cleaning_up: bool, work: Callable[[], Awaitable[T]]
    ) -> T:
        async with self._lock:
            if self.pending:
                raise self.pending
            if self._closed:
                raise FlowError("The handler has ended. Await each flow call before it returns.")
            del self._unawaited[number]
            # In gather(confirm, step), the step was made before the handler could hear of a decline.
            if self._failure and number <= self._failure[0]:
                raise self._failure[1]
            self.caller, self.cleaning_up = task, cleaning_up
            self.forgot_await = next(iter(self._unawaited), number) < number
            reset = _inside.set(self)
            try:
                return await work()
            except Interruption as pending:
                self.pending = pending
                raise
            except BaseException as failure:
                self._failure = (self._made, failure)
                if isinstance(failure, Declined):
                    self._declined = (asyncio.all_tasks(), failure)
                raise
            finally:
                _inside.reset(reset)
