"""One run of a task's function, where a queue delivers it: a leg, claimed under the task's id and the run's number.

The queue keeps the state between runs. It gets the continuation, encrypted for the one run that may use it.
"""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from ..guard.admission import Admitted
from ..guard.audit import Audit
from ..guard.host import Host
from ..guard.keys import about
from ..guard.leg import Leg
from ..guard.questions import Asking
from ..ledger.ledger import Start
from ..ledger.moves import Attempt, Ending
from ..ledger.records import Checkpoint, Ruling
from ..protocol import Call, Effect, Handler, InvalidState, Json, Refused, jsontext, outcomes, replace
from ..tokens import Continuation, pack
from ..tokens.spelling import from_base64, to_base64
from .state import Task
from .wire import Tasks

_RECORD_WAIT = 5  # seconds
_unpack = msgspec.msgpack.Decoder(Continuation).decode
_TASK = Call("tools/call", "", {})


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


async def deliver(tasks: Tasks, delivery: Delivery, handler: Handler, host: Host) -> Ending:
    """What the handler raises comes back as the ending's `error`. Every refusal comes as its reply."""
    loop = asyncio.get_running_loop()
    patience, pause = loop.time() + max(tasks.ledger.wait, _RECORD_WAIT), 0.002
    while True:
        refused: Refused | None = None
        try:
            if task := await tasks.records.load(delivery.task):  # The worker can be ahead of the record.
                return await _Run(tasks, task, delivery, handler, host).run()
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
    return Ending(outcomes.refusal(_TASK, refused), Effect.UNSEEN)


@dataclass(frozen=True, repr=False)
class _Run:
    tasks: Tasks
    task: Task
    delivery: Delivery
    handler: Handler
    host: Host

    async def run(self) -> Ending:
        task, number = self.task, self.delivery.number
        if task.state.run < number:
            acted = task.state.acted or self._had_acted()
            task = await self.tasks.records.update(task, lambda state: {"run": max(state.run, number), "acted": acted})
        try:
            ending = await self._claim(acted=task.state.acted)
            if isinstance(ending.error, Refused):
                raise ending.error
        except Refused as refused:
            if refused.reason != "outcome_unknown" or task.state.run != number:
                raise
            return await self._give_up(task, refused)
        return ending

    async def _give_up(self, task: Task, refused: Refused) -> Ending:
        """The queue will not come to this run again, so its record must not wait for that."""
        records, flow = self.tasks.ledger.records, self._id(self.delivery.number)
        await self.tasks.origins.take_back(task, await records.read(flow))
        seen = await records.read(flow)
        if seen and seen.alive:
            raise Refused("in_progress")
        if not (seen and seen.record and seen.record.task_in_doubt and seen.record.reply):
            raise refused
        return Ending(jsontext.loads(seen.record.reply), Effect.UNSEEN)

    def _had_acted(self) -> bool:
        try:
            return self._continuation().begun
        except Refused:
            return True

    async def _claim(self, *, acted: bool) -> Ending:
        call, flow, config = (
            self.task.call(replace(_TASK, headers=self.delivery.headers)),
            self._id(self.delivery.number),
            self.tasks.site.config,
        )
        policy = dataclasses.replace(
            config.policy_for(call), confirm=False, repeat_window=0
        )  # The call has passed the gate.
        binding, retain = self.task.record.binding, self.task.record.retain
        count = self.delivery.attempt.to_bytes(8)
        attempt = Attempt(
            flow,
            binding,
            retain,
            policy.rerun_after_crash,
            answered=count,
            about=replace(about(call), acted=acted),
            resumes=self.host.resumes,
        )
        if self.delivery.attempt > 1:
            await self._allow_retry(flow, count)
        audit = Audit(config.audit, flow, call) if config.audit else None
        leg = Leg(self.tasks.site, self.handler, self.host, None, audit)
        work = partial(self._play, leg, Admitted(call, policy, binding, True, attempt))
        return await self.tasks.ledger.run_here(attempt, work, tell=audit.ended if audit else None)

    async def _allow_retry(self, flow: bytes, count: bytes) -> None:
        """The queue's word that an earlier attempt failed counts as an operator's would: it is good for one run."""
        records = self.tasks.ledger.records
        while (seen := await records.read(flow)) and (record := seen.record) and record.answered < count:
            if seen.alive:
                raise Refused("in_progress")
            if record.phase == "ended" and (self.delivery.has_steps or record.task_in_doubt):
                return
            last = record.checkpoint or Checkpoint(b"", b"")
            checkpoint = replace(last, ruling=Ruling(None))
            changes = {"phase": "running", "reply": None, "lease": 0, "answered": count, "checkpoint": checkpoint}
            await records.swap(flow, seen.version, os.urandom(16), replace(record, **changes))

    async def _play(self, leg: Leg, admitted: Admitted, start: Start) -> Ending:
        if not start.continuation.state or not (start.dead and start.dead.checkpoint):
            continuation = self._continuation()
            start = replace(
                start,
                continuation=continuation.after(Effect.BEGUN) if start.dead else continuation,
                answers=self.delivery.answers,
            )
            if self.delivery.number > 1 and not self.delivery.answers:  # The queue has lost them, which is no bad try.
                asking = Asking(jsontext.loads(continuation.questions), jsontext.loads(continuation.kept))
                return await self._ask(outcomes.question(asking.shown), start.continuation)
        ending = await leg.play(admitted, start)
        if ending.continuation and ending.reply and not (ending.rejected and start.dead and not start.dead.resumes):
            return await self._ask(ending.reply, ending.continuation)
        if ending.error and self.delivery.will_retry and ending.effect is not Effect.NOT_REACHED:
            return replace(ending, resumable=True)
        return (
            replace(ending, effect=Effect.UNSEEN, resumable=False)
            if ending.effect is not Effect.NOT_REACHED
            else ending
        )

    def _continuation(self) -> Continuation:
        if self.delivery.number == 1 and self.delivery.state is None:
            return Continuation(self._id(0)[:16], harmless=True)
        try:
            plain = self.tasks.ledger.records.ring.decrypt(
                self._purpose(self.delivery.number), from_base64(self.delivery.state)
            )
        except InvalidState:
            raise Refused("outcome_unknown", "Its task's state is lost, or belongs to another part of it.") from None
        return replace(_unpack(plain), tries=self.task.state.tries)

    async def _ask(self, reply: Json, continuation: Continuation) -> Ending:
        """The wire goes on counting from these tries."""
        with contextlib.suppress(Refused):
            while (task := await self.tasks.records.load(self.task.id)) and task.state.tries != continuation.tries:
                await self.tasks.records.change(task, tries=continuation.tries)
        sealed = self.tasks.ledger.records.ring.encrypt(self._purpose(self.delivery.number + 1), pack(continuation))
        return Ending(outcomes.with_state(reply, to_base64(sealed)), Effect.UNSEEN)

    def _id(self, number: int) -> bytes:
        return self.tasks.records.run_key(self.task.id, number)

    def _purpose(self, number: int) -> bytes:
        return b"mrtr-state task state " + self._id(number)
