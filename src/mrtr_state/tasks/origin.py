"""The record of the call that made a task. It replays the handle, and must follow what becomes of the task.

A task that stops in doubt gives its checkpoint back to that record. From there on it is a flow like any other: it is
listed, settled or freed, and a retry takes it over. The task that this retry makes goes on from the checkpoint.
"""

import os
from collections.abc import Callable

from ..core.ledger.endings import kept_reply, summary_of
from ..core.ledger.ledger import Ledger, progress, unknown
from ..core.ledger.moves import standing
from ..core.ledger.records import Record, StoredRecord
from ..core.ledger.revisions import keep_for, revise_handle, stop_dead_leg
from ..core.protocol import Call, Json, Refused, jsontext, outcomes, replace
from ..core.tokens import Binding
from .state import SHORTEST_LIFETIME, Task, TaskRecords
from .wire import final_reply

RENEWALS = 8
"""In one lifetime of a task. Its key and its latest run are kept longer by the time between two."""

_FIRST_ATTEMPT = (1).to_bytes(8)
_LONG_AGO = 1


def with_margin(lifetime: float) -> float:
    return lifetime + lifetime / RENEWALS


class Origins:
    def __init__(self, tasks: TaskRecords, ledger: Ledger) -> None:
        self._tasks, self._ledger, self._records = tasks, ledger, ledger.records

    async def renew(self, task: Task, lifetime: float, *, now: bool = False) -> Task:
        """Keep the task for `lifetime`, and its key and its latest run for as long as the task."""
        since = (self._ledger.now() - task.state.renewed) / 1000
        if not (now or lifetime > task.record.retain or since > task.record.retain / RENEWALS):
            return task
        lifetime = max(lifetime, task.record.retain)
        retain = with_margin(lifetime) if task.key_record else 0
        await self._revise(task, lambda origin: replace(origin, retain=retain, handle_in_doubt=False))
        await keep_for(self._records, self._latest_key(task), with_margin(lifetime))
        return await self._tasks.update(task, lambda _: {"renewed": self._ledger.now()}, retain=lifetime)

    async def keep_result(self, task: Task, reply: Json) -> None:
        """From now on, a retry gets the result in place of the handle."""
        run = None
        if outcomes.is_failure(reply):
            run = await self._latest_run(task)
            may_yet_turn_out_dead = run is not None and run.alive  # as after a time limit of the queue
            if may_yet_turn_out_dead or await self.take_back(task, run):
                return

        def with_result(origin: Record) -> Record:
            origin = replace(origin, reply=kept_reply(reply), retain=task.state.retain, handle_in_doubt=False)
            return _with_steps(origin, task, run)

        if task.state.flow:
            await self._revise(task, with_result)
            await self._tasks.change(task, flow="")

    async def mark_gone(self, flow: bytes, id: str, task: Task | None) -> bool:
        """The task is gone without a result. False if `flow` no longer replays its handle."""
        number = task.state.run if task else 1
        run = await self._records.read(self._tasks.run_key(id, number))
        if run and run.alive:
            raise Refused("in_progress", "Its task is still running.")
        if task and await self.take_back(task, run):
            return False
        if run is None or outcomes.is_question(_reply_of(run) or {}):
            await self._bar_run(flow, id, task, number + 1 if run else number)

        def in_doubt(origin: Record) -> Record:
            return replace(_with_steps(origin, task, run), handle_in_doubt=True)

        return await revise_handle(self._records, flow, id, in_doubt)

    async def mark_unrecorded(self, flow: bytes, id: str) -> bool:
        """The task has no record, and may be running. It is left as a leg that died just after it had made it."""
        return await revise_handle(
            self._records, flow, id, lambda origin: replace(origin, phase="running", handle_in_doubt=True)
        )

    async def take_back_if_over(self, task: Task, account: Json) -> bool:
        """For a retry. A task that was cancelled goes on only by the operator's word."""
        final = final_reply(account)
        if final and outcomes.is_failure(final):
            return await self.take_back(task, await self._latest_run(task))
        if account.get("status") != "cancelled":
            return False
        run = await self._latest_run(task)
        checkpoint = run.record.checkpoint if run and run.record else None
        return bool(checkpoint and checkpoint.ruling) and await self.take_back(task, run)

    async def take_back(self, task: Task, run: StoredRecord | None) -> bool:
        """End a run that is dead, and give its checkpoint to the task's key. False if there is no such run or key."""
        run_key = self._latest_key(task)
        if run and standing(run) == "dead":  # First, so that the queue and a retry never both go on from it.
            reply = _in_doubt(task.key_record or run_key, run.record)
            run = await stop_dead_leg(self._records, run_key, run, reply)
        if not (run and run.record and _is_stopped(run.record) and task.key_record):
            return False
        if run.record.moved_to:
            return not await self._revise(task, lambda origin: origin)
        await self._revise(task, lambda origin: _as_dead_leg(origin, task, run))
        moved = replace(run.record, moved_to=task.key_record, checkpoint=summary_of(run.record))
        await self._records.swap(run_key, run.version, os.urandom(16), moved)
        return True

    async def pass_on(self, dead: Record, id: str, task: Record) -> None:
        """The first run of the new task finds the leg that its call took over, and takes it over in turn."""
        assert dead.checkpoint
        checkpoint = replace(dead.checkpoint, journal=dead.checkpoint.state, newer_journal=None)
        run = Record("running", task.binding, with_margin(task.retain), answered=_FIRST_ATTEMPT, about=dead.about)
        run = replace(run, resumes=dead.resumes, checkpoint=checkpoint)
        if await self._records.swap(self._tasks.run_key(id, 1), None, os.urandom(16), run) is not True:
            raise Refused("store_unavailable")

    async def _bar_run(self, flow: bytes, id: str, task: Task | None, number: int) -> None:
        """A queue may still deliver a task that its server no longer finds, also after the key has been freed."""
        binding = task.record.binding if task else Binding(b"", b"", b"")
        retain = with_margin(task.record.retain if task else SHORTEST_LIFETIME)
        barred = Record("ended", binding, retain, reply=jsontext.dumps(_in_doubt(flow, None)))
        barred = replace(barred, handle_in_doubt=True, moved_to=flow)
        found = await self._records.swap(self._tasks.run_key(id, number), None, os.urandom(16), barred)
        is_barred = found is True or bool(found and found.record and found.record.moved_to)
        if not is_barred:
            raise Refused("in_progress", "Its task is still running.")

    def _latest_key(self, task: Task) -> bytes:
        return self._tasks.run_key(task.id, task.state.run)

    async def _latest_run(self, task: Task) -> StoredRecord | None:
        return await self._records.read(self._latest_key(task))

    async def _revise(self, task: Task, change: Callable[[Record], Record]) -> bool:
        flow = bytes.fromhex(task.state.flow)
        return bool(flow) and await revise_handle(self._records, flow, task.id, change)


def _in_doubt(named: bytes, run: Record | None) -> Json:
    refused = unknown(named, "its task stopped without a result", progress(run))
    return outcomes.refusal(Call("tools/call", "", {}), refused)


def _reply_of(run: StoredRecord) -> Json | None:
    return dict(jsontext.loads(run.record.reply)) if run.record and run.record.reply else None


def _is_stopped(run: Record) -> bool:
    return run.phase == "ended" and run.handle_in_doubt


def _with_steps(origin: Record, task: Task | None, run: StoredRecord | None) -> Record:
    """With what the task is known to have done, so that `free` knows what it would repeat."""
    acted = task is not None and (task.state.acted or task.seen.doubtful)
    if run and run.record:
        acted = acted or outcomes.is_success(_reply_of(run))
        origin = replace(origin, checkpoint=summary_of(run.record) or origin.checkpoint)
    if origin.about and acted:
        origin = replace(origin, about=replace(origin.about, acted=True))
    return origin


def _as_dead_leg(origin: Record, task: Task, run: StoredRecord) -> Record:
    assert run.record
    dead = replace(_with_steps(origin, task, run), phase="running", reply=None, handle_in_doubt=False)
    dead = replace(dead, retain=task.state.retain, resumes=run.record.resumes, answers=None)
    checkpoint = run.record.checkpoint
    if not (checkpoint and checkpoint.state) or run.doubtful:
        return dead
    if task.state.cancelled:  # Only the operator's word lets it go on.
        checkpoint = replace(checkpoint, until=_LONG_AGO)
    # The last release would take it over in a task that starts from the top.
    return replace(dead, checkpoint=replace(checkpoint, journal=None, newer_journal=checkpoint.state))
