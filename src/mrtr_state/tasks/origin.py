"""The record of the call that made a task. It replays the handle, and must follow what becomes of the task.

A task that stops in doubt gives its checkpoint back to that record. From there on it is a flow like any other: it is
listed, settled or freed, and a retry takes it over. The task that this retry makes goes on from the checkpoint.
"""

import os

from ..core.ledger.endings import kept_reply, summary_of
from ..core.ledger.ledger import Ledger, progress, unknown
from ..core.ledger.moves import standing
from ..core.ledger.records import Record, StoredRecord
from ..core.ledger.revisions import revise_handle, stop_dead_leg
from ..core.protocol import Call, Json, Refused, jsontext, outcomes, replace
from .state import Task, TaskRecords

RENEWALS = 8
"""In one lifetime of a task. Its key is kept longer by the time between two."""
FIRST_ATTEMPT = (1).to_bytes(8)


def with_margin(lifetime: float) -> float:
    return lifetime + lifetime / RENEWALS


class Origins:
    def __init__(self, tasks: TaskRecords, ledger: Ledger) -> None:
        self._tasks, self._ledger, self._records = tasks, ledger, ledger.records

    async def renew(self, task: Task, lifetime: float, *, now: bool = False) -> Task:
        """Keep the task for `lifetime`, and its key for as long as the task."""
        since = (self._ledger.now() - task.state.renewed) / 1000
        if not (now or lifetime > task.record.retain or since > task.record.retain / RENEWALS):
            return task
        lifetime = max(lifetime, task.record.retain)
        retain = with_margin(lifetime) if task.state.retain else 0
        await revise_handle(
            self._records, _flow(task), task.id, lambda origin: replace(origin, retain=retain, handle_in_doubt=False)
        )
        return await self._tasks.update(task, lambda _: {"renewed": self._ledger.now()}, retain=lifetime)

    async def keep_result(self, task: Task, reply: Json) -> None:
        """From now on, a retry gets the result in place of the handle."""
        run = None
        if outcomes.is_failure(reply):
            run = await self._latest_run(task)
            if await self.take_back(task, run):
                return
        kept = kept_reply(reply)

        def with_result(origin: Record) -> Record:
            return replace(_with_steps(origin, task, run), reply=kept, retain=task.state.retain, handle_in_doubt=False)

        await revise_handle(self._records, _flow(task), task.id, with_result)
        await self._tasks.change(task, flow="")

    async def mark_gone(self, flow: bytes, id: str, task: Task | None) -> bool:
        """The task, or its record, is gone without a result. False if `flow` no longer replays its handle."""
        run = await (self._latest_run(task) if task else self._records.read(self._tasks.run_key(id, 1)))
        if run and run.alive:
            raise Refused("in_progress", "Its task is still running.")
        if task and await self.take_back(task, run):
            return False
        return await revise_handle(
            self._records, flow, id, lambda origin: replace(_with_steps(origin, task, run), handle_in_doubt=True)
        )

    async def take_back_if_settled(self, task: Task) -> bool:
        """A task that was cancelled goes on only by the operator's word."""
        run = await self._latest_run(task)
        checkpoint = run.record.checkpoint if run and run.record else None
        return bool(checkpoint and checkpoint.ruling) and await self.take_back(task, run)

    async def take_back(self, task: Task, run: StoredRecord | None) -> bool:
        """End a run that is dead, and give its checkpoint to the task's key. False if there is no such run or key."""
        if run and standing(run) == "dead":
            run = await self._stop(task, run)
        if not (run and run.record and _is_stopped(run.record) and task.key_record):
            return False
        stopped, flow = run.record, _flow(task)
        if not stopped.moved_to:
            await revise_handle(self._records, flow, task.id, lambda origin: _as_dead_leg(origin, task, run))
            moved = replace(stopped, moved_to=flow, checkpoint=summary_of(stopped))
            await self._records.swap(self._latest_key(task), run.version, os.urandom(16), moved)
        return True

    async def pass_on(self, dead: Record, id: str, task: Record) -> None:
        """The first run of the new task finds the leg that its call took over, and takes it over in turn."""
        assert dead.checkpoint
        checkpoint = replace(dead.checkpoint, journal=dead.checkpoint.state, newer_journal=None)
        run = Record("running", task.binding, task.retain, answered=FIRST_ATTEMPT, about=dead.about)
        run = replace(run, resumes=dead.resumes, checkpoint=checkpoint)
        if await self._records.swap(self._tasks.run_key(id, 1), None, os.urandom(16), run) is not True:
            raise Refused("store_unavailable")

    async def _stop(self, task: Task, run: StoredRecord) -> StoredRecord:
        """First, so that the queue and a retry can never both go on from one checkpoint."""
        assert run.record
        run_key = self._latest_key(task)
        refused = unknown(task.key_record or run_key, "its task stopped without a result", progress(run.record))
        return await stop_dead_leg(self._records, run_key, run, outcomes.refusal(Call("tools/call", "", {}), refused))

    def _latest_key(self, task: Task) -> bytes:
        return self._tasks.run_key(task.id, task.state.run)

    async def _latest_run(self, task: Task) -> StoredRecord | None:
        return await self._records.read(self._latest_key(task))


def _flow(task: Task) -> bytes:
    return bytes.fromhex(task.state.flow)


def _is_stopped(run: Record) -> bool:
    return run.phase == "ended" and run.handle_in_doubt


def _with_steps(origin: Record, task: Task | None, run: StoredRecord | None) -> Record:
    """With what the task is known to have done, so that `free` knows what it would repeat."""
    acted = bool(task and task.state.acted)
    if run and run.record:
        reply = jsontext.loads(run.record.reply) if run.record.reply else None
        acted = acted or outcomes.is_success(reply)
        if run.record.checkpoint:
            origin = replace(origin, checkpoint=run.record.checkpoint.summary())
    if origin.about and acted:
        origin = replace(origin, about=replace(origin.about, acted=True))
    return origin


def _as_dead_leg(origin: Record, task: Task, run: StoredRecord) -> Record:
    """The journal is hidden from the last release, whose retry would make a task that starts from the top."""
    assert run.record
    dead = replace(_with_steps(origin, task, run), phase="running", reply=None, handle_in_doubt=False)
    dead = replace(dead, retain=task.state.retain, resumes=run.record.resumes, answers=None)
    checkpoint = run.record.checkpoint
    if checkpoint and checkpoint.state and not run.doubtful:
        return replace(dead, checkpoint=replace(checkpoint, journal=None, newer_journal=checkpoint.state))
    return dead
