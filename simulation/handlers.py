"""The tool, in each of its forms. All are careless, and leave it to the guard to keep them right.

The argument `sent_by` is the number of the request. The policy ignores it, so it only tells whose an effect is.
"""

from typing import TYPE_CHECKING, Any

from mrtr_state import Flow, NoEffect
from mrtr_state.flow.archive import SEGMENT_BYTES

from .facts import Json, Run, Trace
from .providers import Providers
from .settings import QUESTIONS

if TYPE_CHECKING:
    from .world import World

TOOL = "buy"
_FORM = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


def listing(*, destructive: bool) -> Json:
    return {"name": TOOL, "inputSchema": {"type": "object"}, "annotations": {"destructiveHint": destructive}}


def says(text: str, *, failed: bool = False) -> Json:
    return {"resultType": "complete", "content": [{"type": "text", "text": text}], "isError": failed}


def _a_long_text() -> str:
    return "x" * SEGMENT_BYTES


class Handler:
    """One run."""

    def __init__(self, world: "World", sent_by: int, *, in_task: bool = False) -> None:
        self._world, self._settings = world, world.settings
        self._run = Run(world.facts.requests[sent_by], world.now(), in_task)
        self._order = self._run.request.order
        self._providers = Providers(world, self._run)
        world.facts.runs.append(self._run)

    async def by_hand(self, state: str | None, answers: Json | None) -> Json:
        """Its result. It takes anything but a plain no for a yes."""
        answered = int(state or 0) + 1 if answers else 0
        answer = (answers or {}).get("sure", {})
        if answer.get("content", {}).get("sure") is False:
            return says("The user said no.", failed=True)
        if answered == 1 and "hold" in self._settings.steps:
            await self._providers.act("hold")
        if answered < QUESTIONS[self._settings.handler]:
            params = {"message": self._question(answered), "requestedSchema": _FORM}
            requests = {"sure": {"method": "elicitation/create", "params": params}}
            return {"resultType": "input_required", "inputRequests": requests, "requestState": str(answered)}
        await self._providers.act("pay")
        return says(self._receipt())

    async def in_steps(self, flow: Flow, kind_error: type[Exception]) -> str:
        """`kind_error` is the exception whose text the framework shows."""
        trace = self._world.facts.traces.setdefault(flow.idempotency_key("trace"), Trace())
        self._providers = Providers(self._world, self._run, trace)
        number = len(trace.runs)
        trace.runs.append(self._run)
        trace.endings.append(None)
        try:
            receipt = await self._buy(flow, trace, kind_error)
        except Exception:
            trace.endings[number] = "raised"
            raise
        trace.endings[number] = "returned"
        return receipt

    async def _buy(self, flow: Flow, trace: Trace, kind_error: type[Exception]) -> str:
        settings, skipped = self._settings, ""
        if settings.checks and any(effect.step == "pay" for effect in trace.effects):
            raise NoEffect("It is paid already.")
        for step in settings.steps:
            if step == "pay":
                await flow.confirm("sure", self._question(0))
            if not await self._is_done(flow, step, kind_error):
                skipped += f" Skipped {step}."
            elif step in settings.undos:
                flow.on_failure(*self._flow_call(flow, settings.undos[step]))
            elif step == "pay" and settings.once_paid == "keep":
                flow.keep()
                trace.is_kept = True
            if settings.long:
                await flow.remember(f"after {step}", _a_long_text)
        return self._receipt() + skipped

    async def _is_done(self, flow: Flow, step: str, kind_error: type[Exception]) -> bool:
        method, *arguments = self._flow_call(flow, step)
        try:
            await method(*arguments)
        except Exception as error:
            if self._settings.on_error == "goes on" and isinstance(error, NoEffect):
                return False
            if self._settings.on_error == "is kind":
                raise kind_error("Sorry, that went wrong.") from error
            raise
        return True

    def _flow_call(self, flow: Flow, step: str) -> tuple[Any, ...]:
        """The method that makes this step, and its arguments."""
        kind = self._settings.kinds[step]
        if kind == "step":
            return flow.step, step, self._providers.act, step
        if kind == "ensure":
            return flow.ensure, step, self._providers.act, step, flow.idempotency_key(step)
        return flow.transact, step, self._world.database.engine, self._providers.commit, step

    def _question(self, number: int) -> str:
        return f"Question {number} about {self._order}?"

    def _receipt(self) -> str:
        return f"Done {self._order} in chain {self._run.request.chain}."
