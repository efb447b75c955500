"""The callbacks of `Flow.on_failure`. Each run of the handler adds them anew, and the journal counts them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any

from .journal import Journal

Undo = Callable[[], Awaitable[object] | object]

_follows: ContextVar[object] = ContextVar("mrtr_state.follows", default=None)
"""The handler's latest step. A helper inherits the one that was the latest when it was started."""


class Undos:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._added: list[Undo] = []
        self._handler = asyncio.current_task()
        self._uncovered: set[tuple[asyncio.Task[Any] | None, asyncio.Task[Any] | None]] = set()
        """Of each step that no undo follows: the task that called it, and the one that ran it."""
        self._handlers_step = object()

    def note_a_step(self, caller: asyncio.Task[Any] | None) -> None:
        self._uncovered.add((caller, task := asyncio.current_task()))
        if task is self._handler:
            self._handlers_step = object()
            _follows.set(self._handlers_step)

    def add(self, undo: Undo) -> None:
        self._added.append(undo)
        self._uncovered = {tasks for tasks in self._uncovered if self._stays_uncovered(*tasks)}
        if not self._journal.failing:  # A replay may get further than the run that failed did.
            self._journal.undos_added = max(self._journal.undos_added, len(self._added))

    def drop(self) -> None:
        self._uncovered.clear()
        if not self._journal.failing:
            self._journal.undos_dropped = max(self._journal.undos_dropped, len(self._added))

    @property
    def follow_the_last_step(self) -> bool:
        """That of each helper too. If not, they may not cover that step."""
        return not self._uncovered

    @property
    def are_at_hand(self) -> bool:
        """Whether this run has added all that the journal counts."""
        return len(self._added) >= self._journal.undos_added

    def newest_first(self) -> Iterator[Undo]:
        """Each counts as run once the next is asked for.

        Those of an earlier leg are replayed too, since helpers that run beside each other may add theirs in any order.
        """
        journal = self._journal
        journal.undos_run = 0
        while journal.undos_left():
            yield self._added[journal.undos_added - journal.undos_run - 1]
            journal.undos_run += 1

    def _stays_uncovered(self, caller: asyncio.Task[Any] | None, runner: asyncio.Task[Any] | None) -> bool:
        adding = asyncio.current_task()
        if adding is runner:
            return False
        if caller is self._handler and caller not in (runner, adding):  # No helper can know that it follows this one.
            return True
        return self._owes_its_own(caller) or self._owes_its_own(runner)

    def _owes_its_own(self, task: asyncio.Task[Any] | None) -> bool:
        """A helper that runs beside this one, or has failed beside it, may not have got as far as to add its undo."""
        adding = asyncio.current_task()
        if task is None or task is adding:
            return False
        if task is self._handler:  # It runs beside each helper that it had started before its step.
            return _follows.get() is not self._handlers_step
        return not task.done() or (adding is not self._handler and (task.cancelled() or task.exception() is not None))
