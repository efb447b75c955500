"""One run of a task's function, where a queue delivers it: a leg, claimed under the task's id and the run's number.

The queue keeps the state between runs. It gets the continuation, encrypted for the one run that may use it.
"""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..core.admission import request_for
from ..core.audit import Audit
from ..core.idempotency import record_info
from ..core.ledger.claims import LegStart
from ..core.ledger.moves import Attempt, LegResult, standing
from ..core.ledger.revisions import allow_retry
from ..core.leg import run_leg
from ..core.protocol import Effect, InvalidState, Json, Refused, outcomes, replace
from ..core.questions import Asking
from ..core.request import Request
from ..core.tokens import Continuation
from ..core.transport import Transport
from .extension import Tasks
from .state import Task, with_margin
from .wire import TOOL_CALL

_RECORD_WAIT = 5  # seconds


@dataclass(frozen=True, repr=False)
class Delivery:
    task: str
    number: int
    """Of the leg, from 1."""
    state: str | None
    answers: Any
    headers: Mapping[str, str] = field(default_factory=dict)
    """Of the request that made the task."""
    attempt: int = 1
    """The queue counts up when it has seen a run fail, and not when it only delivers one again."""
    will_retry: bool = False
    has_steps: bool = False


async def deliver(tasks: Tasks, delivery: Delivery, transport: Transport) -> LegResult:
    """What the handler raises comes back as the result's `error`. Every refusal comes as its reply."""
    loop = asyncio.get_running_loop()
    patience, pause = loop.time() + max(tasks.ledger.wait, _RECORD_WAIT), 0.002
    so_far = _SoFar()
    while True:
        refused: Refused | None = None
        try:
            if task := await tasks.records.load(delivery.task):  # The worker can be ahead of the record.
                return await _Delivering(tasks, task, delivery, transport, so_far).run()
        except Refused as error:
            refused = error
        if refused and refused.reason == "in_progress":  # Another delivery has it, for however long.
            patience = loop.time() + _RECORD_WAIT
        elif refused and refused.reason != "store_unavailable":
            break
        elif loop.time() >= patience:  # To send it again is not up to the client, and an earlier delivery may have run.
            refused = Refused("outcome_unknown", "Its task's record cannot be found, so the task was stopped.")
            break
        await asyncio.sleep(pause := min(2 * pause, 1))
    return LegResult(outcomes.refusal(TOOL_CALL, refused), Effect.UNKNOWN)


@dataclass
class _SoFar:
    """What one try of a delivery leaves for the next."""

    may_have_run: bool = False


@dataclass(frozen=True, repr=False)
class _Delivering:
    tasks: Tasks
    task: Task
    delivery: Delivery
    transport: Transport
    so_far: _SoFar

    async def run(self) -> LegResult:
        task, number = self.task, self.delivery.number
        may_have_lost_its_record = task.seen.doubtful or number < task.state.run or self.so_far.may_have_run
        if may_have_lost_its_record and (await self.tasks.runs.read(task.id, number)).seen is None:
            await self.tasks.runs.bar(task.id, number, task, task.key_record)
        if task.state.run < number:
            acted = task.state.acted or self._had_acted()
            task = await self.tasks.records.update(task, lambda state: {"run": max(state.run, number), "acted": acted})
        try:
            result = await self._claim(acted=task.state.acted)
            if isinstance(result.error, Refused):
                raise result.error
        except Refused as refused:
            if refused.reason != "outcome_unknown" or task.state.run != number:
                raise
            return await self._give_up(task, refused)
        is_last_try = not (result.error and self.delivery.will_retry)
        if is_last_try and (result.is_stuck or result.resumable):
            with contextlib.suppress(Refused):  # The next poll or retry does it.
                await self.tasks.origins.take_back(task, await self.tasks.runs.read(task.id, number))
        return result

    async def _give_up(self, task: Task, refused: Refused) -> LegResult:
        """The queue will not come to this run again, so its record must not wait for that."""
        runs, number = self.tasks.runs, self.delivery.number
        await self.tasks.origins.take_back(task, await runs.read(task.id, number))
        run = await runs.read(task.id, number)
        if run.seen is None:  # Its claim was given back, or is lost. The reply must name a record that can be found.
            await runs.bar(task.id, number, task, task.key_record)
            run = await runs.read(task.id, number)
        if run.is_stopped:
            return LegResult(run.reply, Effect.UNKNOWN)
        was_only_paused = standing(run.seen) in ("running", "ended")
        raise Refused("in_progress") if was_only_paused else refused

    def _had_acted(self) -> bool:
        try:
            return self._continuation().begun
        except Refused:
            return True

    async def _claim(self, *, acted: bool) -> LegResult:
        config, ledger, delivery = self.tasks.config, self.tasks.ledger, self.delivery
        call, flow = self.task.call(replace(TOOL_CALL, headers=delivery.headers)), self._id(delivery.number)
        request = await request_for(config, self.transport, call)
        request.binding = self.task.record.binding
        request.retried_by = "a queue" if delivery.will_retry else "nobody"
        request.audit = Audit(config.audit, flow, request.call) if config.audit else None
        request.attempt = Attempt(
            flow,
            self.task.record.binding,
            with_margin(self.task.record.retain),
            request.policy.rerun_after_crash,
            answered=delivery.attempt.to_bytes(8),
            about=replace(record_info(request.call, request.policy), acted=acted),
            resumes=self.transport.resumes,
        )
        if delivery.attempt > 1:
            await allow_retry(ledger.records, flow, request.attempt.answered, has_steps=delivery.has_steps)
        on_end = request.audit.ended if request.audit else None
        return await ledger.run_here(request.attempt, partial(self._play, request), on_end=on_end)

    async def _play(self, request: Request, start: LegStart) -> LegResult:
        if not (start.checkpoint and start.continuation.state):
            continuation = self._continuation()
            if start.dead:
                continuation = continuation.after(Effect.STARTED)
            start = replace(start, continuation=continuation, answers=self.delivery.answers)
            if self.delivery.number > 1 and not self.delivery.answers:  # The queue has lost them, which is no bad try.
                return await self._ask(outcomes.question(Asking.of(continuation).shown), continuation)
        had_run, self.so_far.may_have_run = self.so_far.may_have_run, True
        result = await run_leg(request, (), start)  # The call has passed the extensions when it made the task.
        if result.continuation and result.reply and not (result.rejected and start.is_blind):
            return await self._ask(result.reply, result.continuation)
        if result.effect is Effect.NOT_REACHED:
            self.so_far.may_have_run = had_run
            return result
        if result.error and self.delivery.will_retry:
            return replace(result, resumable=True)
        return replace(result, effect=Effect.UNKNOWN)

    def _continuation(self) -> Continuation:
        if self.delivery.number == 1 and self.delivery.state is None:
            return Continuation(self._id(0)[:16], harmless=True)
        try:
            continuation = self.tasks.runs.unseal(self.task.id, self.delivery.number, self.delivery.state)
        except InvalidState:
            raise Refused("outcome_unknown", "Its task's state is lost, or belongs to another part of it.") from None
        return replace(continuation, tries=self.task.state.tries)

    async def _ask(self, reply: Json, continuation: Continuation) -> LegResult:
        """The wire goes on counting from these tries."""
        with contextlib.suppress(Refused):
            while (task := await self.tasks.records.load(self.task.id)) and task.state.tries != continuation.tries:
                await self.tasks.records.change(task, tries=continuation.tries)
        sealed = self.tasks.runs.seal(self.task.id, self.delivery.number + 1, continuation)
        return LegResult(outcomes.with_state(reply, sealed), Effect.UNKNOWN)

    def _id(self, number: int) -> bytes:
        return self.tasks.records.run_key(self.task.id, number)
