"""Those whom a handler asks to act, such as a bank. They note each try and each effect, and fail in every way."""

import asyncio
from typing import TYPE_CHECKING, Any

from mrtr_state import NoEffect

from .facts import Effect, Run, Trace, Try

if TYPE_CHECKING:
    from .world import World

_MOMENT = 1e-5  # seconds between two steps, so that the judge can tell their order by the clock


class Providers:
    """As one run of a handler sees them. That of an `@interactive` handler has a `trace`."""

    def __init__(self, world: "World", run: Run, trace: Trace | None = None) -> None:
        self._world, self._run, self._trace = world, run, trace

    async def act(self, step: str, downstream_key: str | None = None) -> None:
        async def act() -> None:
            self._note(attempt, downstream_key)

        await asyncio.sleep(_MOMENT)
        attempt = self._begin(step)
        await asyncio.sleep(self._world.duration / 2)
        fault = self._fault(attempt)
        await self._world.faults.around(fault, act)
        await asyncio.sleep(self._world.duration / 2)
        if fault == "raises after":
            self._end(attempt, "raised")
            raise ConnectionError("The bank has timed out.")
        self._end(attempt, "returned")

    def commit(self, connection: Any, step: str) -> None:
        """The commit follows with no await between, so a worker can only be stopped after it."""
        attempt = self._begin(step)
        fault = self._fault(attempt)
        self._note(attempt, None)
        self._end(attempt, "returned")
        if fault == "raises after":
            self._world.database.lose_the_answer_to_the_commit()
        self._world.faults.strike(fault, "after")

    def _begin(self, step: str) -> Try:
        attempt = Try(self._run, step, self._world.now())
        if not self._world.over:
            self._world.facts.tries.append(attempt)
            if self._trace:
                self._trace.tries.append(attempt)
        return attempt

    def _end(self, attempt: Try, outcome: str) -> None:
        attempt.outcome, attempt.ended = outcome, self._world.now()

    def _fault(self, attempt: Try) -> str | None:
        settings, faults, step = self._world.settings, self._world.faults, attempt.step
        if self._trace and (step == settings.refused or faults.draw("step", f"the step {step}")):
            self._end(attempt, "refused")
            self._world.tell(f"REFUSED {step}, by #{self._run.request.number}")
            raise NoEffect("The bank says no.")
        fault = faults.draw("effect behind the guard" if settings.has_upstream else "effect", f"the effect {step}")
        if fault == "raises":
            self._end(attempt, "raised")
            raise ConnectionError("The bank is closed.")
        return fault

    def _note(self, attempt: Try, downstream_key: str | None) -> None:
        if self._world.over:
            return
        effect = Effect(self._run, attempt.step, self._world.now(), downstream_key)
        self._world.facts.effects.append(effect)
        if self._trace:
            self._trace.effects.append(effect)
        self._world.tell(f"EFFECT {attempt.step} for {self._run.request.order}, by #{self._run.request.number}")
