"""The tool, in each of its forms. All are careless, and leave it to the guard to keep them right.

The argument `sent_by` is the number of the request. The policy ignores it, so it only tells whose an effect is.
"""

import asyncio
from functools import cache
from typing import TYPE_CHECKING, Any

from mrtr_state import Flow

from .facts import Effect, Json, Run
from .settings import QUESTIONS

if TYPE_CHECKING:
    from .world import World

TOOL = "buy"
_FORM = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


def listing(*, destructive: bool) -> Json:
    return {"name": TOOL, "inputSchema": {"type": "object"}, "annotations": {"destructiveHint": destructive}}


def says(text: str, *, failed: bool = False) -> Json:
    return {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": failed}


class Handler:
    """One run."""

    def __init__(self, world: "World", sent_by: int, *, in_task: bool = False) -> None:
        self._world, self._settings = world, world.settings
        self._run = Run(world.facts.requests[sent_by], world.now(), in_task)
        self._order = self._run.request.order
        world.facts.runs.append(self._run)

    async def by_hand(self, state: str | None, answers: Json | None) -> Json:
        """Its result. It takes anything but a plain no for a yes."""
        answered = int(state or 0) + 1 if answers else 0
        answer = (answers or {}).get("sure", {})
        if answer.get("content", {}).get("sure") is False:
            return says("The user said no.", failed=True)
        if answered == 1 and "hold" in self._settings.steps:
            await self._act("hold")
        if answered < QUESTIONS[self._settings.handler]:
            params = {"message": self._question(answered), "requestedSchema": _FORM}
            requests = {"sure": {"method": "elicitation/create", "params": params}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": str(answered)}
        await self._act("pay")
        return says(self._receipt())

    async def in_steps(self, flow: Flow) -> str:
        for step, kind in self._settings.steps.items():
            if step == "pay":
                await flow.confirm("sure", self._question(0))
            if kind == "step":
                await flow.step(step, self._act, step)
            elif kind == "ensure":
                await flow.ensure(step, self._act, step, flow.idempotency_key(step))
            else:
                await flow.transact(step, _database(), self._commit, step)
        return self._receipt()

    def _question(self, number: int) -> str:
        return f"Question {number} about {self._order}?"

    def _receipt(self) -> str:
        return f"Done {self._order} in chain {self._run.request.chain}."

    async def _act(self, step: str, downstream_key: str | None = None) -> None:
        async def act() -> None:
            self._note(step, downstream_key)

        await asyncio.sleep(self._world.duration / 2)
        await self._world.faults.around(self._fault(step), act)
        await asyncio.sleep(self._world.duration / 2)

    def _commit(self, connection: Any, step: str) -> None:
        """The commit follows with no await between, so a worker can only be stopped after it."""
        fault = self._fault(step)
        self._note(step, None)
        self._world.faults.strike(fault, "after")

    def _fault(self, step: str) -> str | None:
        point = "effect behind the guard" if self._settings.has_upstream else "effect"
        fault = self._world.faults.draw(point, f"the effect {step}")
        if fault == "raises":
            raise ConnectionError("The bank is closed.")
        return fault

    def _note(self, step: str, downstream_key: str | None) -> None:
        if not self._world.over:
            self._world.facts.effects.append(Effect(self._run, step, self._world.now(), downstream_key))
            self._world.tell(f"EFFECT {step} for {self._order}, by #{self._run.request.number}")


@cache
def _database() -> Any:
    import sqlalchemy

    return sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.StaticPool)
