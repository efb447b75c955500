"""The record of the call that made a task. It replays the handle, and must follow what becomes of the task.

A task that stops in doubt gives its checkpoint back to that record. From there on it is a flow like any other: it is
listed, settled or freed, and a retry takes it over. The task that this retry makes goes on from the checkpoint.
"""

import contextlib
import os

from ..core.ledger.endings import encode_reply, summary_of
from ..core.ledger.ledger import Ledger, progress, unknown
from ..core.ledger.records import Record
from ..core.ledger.revisions import keep_for, revise_handle
from ..core.protocol import InvalidState, Json, Refused, outcomes, replace
from .runs import Run, Runs
from .state import RENEWALS, Task, TaskRecords, with_margin
from .wire import TOOL_CALL, ended_with, final_reply, still_working

_LONG_AGO = 1


class Origins:
    def __init__(self, tasks: TaskRecords, runs: Runs, ledger: Ledger) -> None:
        self._tasks, self._runs, self._ledger, self._records = tasks, runs, ledger, ledger.records

    async def renew(self, task: Task, lifetime: float, *, now: bool = False) -> Task:
        """Keep the task for `lifetime`, and its key and its latest run for as long as the task."""
        since = (self._ledger.now() - task.state.renewed) / 1000
        if not (now or lifetime > task.record.retain or since > task.record.retain / RENEWALS):
            return task
        lifetime = max(lifetime, task.record.retain)

        def renewed(origin: Record) -> Record:
            return replace(origin, retain=max(origin.retain, with_margin(lifetime)), handle_in_doubt=False)

        if task.key_record:
            await revise_handle(self._records, task.key_record, task.id, renewed)
        await keep_for(self._records, (await self._runs.latest(task.id, task)).key, with_margin(lifetime))
        return await self._tasks.update(task, lambda _: {"renewed": self._ledger.now()}, retain=lifetime)

    async def corrected(self, task: Task, account: Json) -> Json:
        """No success that the record of its run contradicts.

        Two deliveries of one run share a place for their result in FastMCP's queue. If one returns and the other
        raises, the queue can show the exception's text as a success. It also shows one once a question has expired.
        """
        if not outcomes.is_success(final_reply(account)):
            return account
        run = await self._runs.latest(task.id, task)
        if run.may_have_succeeded:
            return account
        if run.is_alive:
            return still_working(account)
        run = await self._runs.stop_if_dead(run, task.key_record)
        if task.key_record:  # The success may be true, so no retry goes on from it by itself.
            await self._move_checkpoint(task.key_record, task.id, task, run, needs_settling=True)
        return ended_with(account, run.reply if run.is_stopped and run.reply else _disagreement(task, run))

    async def give_up(self, task: Task) -> None:
        """The guard has ended the task at a question. What that leaves for a person must be listed."""
        with contextlib.suppress(InvalidState):  # The key that sealed it is retired.
            run = await self._runs.list_if_unfinished(task.id, await self._runs.latest(task.id, task))
            await self.take_back(task, run)

    async def explained(self, task: Task, failure: Json) -> Json:
        """With which step may have acted, unless it says so already."""
        remark = (await self._runs.latest(task.id, task)).remark
        is_told = outcomes.is_unknown(failure) or remark in failure.get("error", {}).get("message", "")
        return failure if is_told else outcomes.with_remark(failure, remark, None)

    async def keep_result(self, task: Task, reply: Json) -> None:
        """From now on, a retry gets the result in place of the handle."""
        run = await self._runs.latest(task.id, task) if outcomes.is_failure(reply) else None
        if run and (run.is_alive or await self.take_back(task, run)):  # It seems alive just after a time limit.
            return

        def with_result(origin: Record) -> Record:
            origin = replace(origin, reply=encode_reply(reply), retain=task.state.retain, handle_in_doubt=False)
            origin = replace(origin, is_stuck=origin.is_stuck or outcomes.is_unknown(reply))
            return _with_steps(origin, task, run)

        if task.state.flow:
            await revise_handle(self._records, bytes.fromhex(task.state.flow), task.id, with_result)
            await self._tasks.change(task, flow="")

    async def mark_gone(self, flow: bytes, id: str, task: Task | None, *, has_queue: bool) -> bool:
        """The task is gone without a result. False if `flow` no longer replays its handle."""
        run = await self._runs.latest(id, task)
        if run.is_alive:
            raise Refused("in_progress", "Its task is still running.")
        if await self._move_checkpoint(flow, id, task, run, needs_settling=True):  # It may have been cancelled.
            return False
        if has_queue and (run.seen is None or run.has_asked):  # The queue may still deliver it, after `free` too.
            await self._runs.bar(id, run.number + run.has_asked, task, flow)

        def in_doubt(origin: Record) -> Record:
            outlived_its_record = has_queue and task is None and not origin.handle_in_doubt
            return replace(_with_steps(origin, task, run, acted=outlived_its_record), handle_in_doubt=True)

        return await revise_handle(self._records, flow, id, in_doubt)

    async def mark_unrecorded(self, flow: bytes, id: str) -> bool:
        """The task has no record, and may be running. It is left as a leg that died just after it had made it."""
        return await revise_handle(
            self._records, flow, id, lambda origin: replace(origin, phase="running", handle_in_doubt=True)
        )

    async def take_back_if_over(self, task: Task, account: Json) -> bool:
        """For a retry. A task that was cancelled goes on only by the operator's word."""
        final, is_cancelled = final_reply(account), account.get("status") == "cancelled"
        if not (is_cancelled or (final and outcomes.is_failure(final))):
            return False
        run = await self._runs.latest(task.id, task)
        is_settled = bool(run.record and run.record.checkpoint and run.record.checkpoint.ruling)
        return (is_settled or not is_cancelled) and await self.take_back(task, run)

    async def take_back(self, task: Task, run: Run) -> bool:
        """End a run that is dead, and give its checkpoint to the task's key. False if there is no such run or key."""
        if task.key_record:
            await self._move_stuck_ending(task.key_record, task.id, task, run)
            return await self._move_checkpoint(task.key_record, task.id, task, run)
        await self._runs.stop_if_dead(run, None)
        return False

    async def _move_stuck_ending(self, flow: bytes, id: str, task: Task, run: Run) -> None:
        """The key must stay shut for as long as its run is stuck, so it is listed in that run's place."""
        if not (run.seen and run.record and run.record.is_stuck) or run.record.moved_to or run.record.closure:
            return
        if await revise_handle(
            self._records, flow, id, lambda key: replace(_with_steps(key, task, run), is_stuck=True)
        ):
            moved = replace(run.record, moved_to=flow, is_stuck=False)
            await self._records.swap(run.key, run.seen.version, os.urandom(16), moved)

    async def _move_checkpoint(
        self, flow: bytes, id: str, task: Task | None, run: Run, *, needs_settling: bool = False
    ) -> bool:
        run = await self._runs.stop_if_dead(run, flow)  # First, so that the queue and a retry never both go on.
        if not (run.seen and run.record and run.is_stopped) or run.record.moved_to or run.record.closure:
            return False
        await revise_handle(self._records, flow, id, lambda origin: _as_dead_leg(origin, task, run, needs_settling))
        if await self._records.read(flow) is None:  # The key's record is lost, so the run must stay in the list.
            return False
        moved = replace(run.record, moved_to=flow, checkpoint=summary_of(run.record))
        await self._records.swap(run.key, run.seen.version, os.urandom(16), moved)
        return True


def _disagreement(task: Task, run: Run) -> Json:
    """Not the run's own failure, which may be that of a takeover that found the work done."""
    assert run.record
    listed = task.key_record or run.record.moved_to or (run.key if run.record.is_stuck else None)
    cause = "Its task shows a success that was not recorded."
    if run.has_asked:
        cause += " It was last known to wait for an answer, and its question may have expired."
    detail = f"{cause} {progress(run.record)}".rstrip()
    doubt = unknown(listed, "its task's queue disagrees", detail) if listed else Refused("outcome_unknown", detail)
    return outcomes.refusal(TOOL_CALL, doubt)


def _with_steps(origin: Record, task: Task | None, run: Run | None, *, acted: bool = False) -> Record:
    """With what the task is known to have done, so that `free` knows what it would repeat."""
    if task:
        acted = acted or task.state.acted or task.seen.doubtful
    if run and run.record:
        acted = acted or outcomes.is_success(run.reply)
        origin = replace(origin, checkpoint=summary_of(run.record) or origin.checkpoint)
    if origin.about and acted:
        origin = replace(origin, about=replace(origin.about, acted=True))
    return origin


def _as_dead_leg(origin: Record, task: Task | None, run: Run, needs_settling: bool) -> Record:
    assert run.seen and run.record
    dead = replace(_with_steps(origin, task, run), phase="running", reply=None, handle_in_doubt=False)
    dead = replace(dead, retain=task.state.retain if task else dead.retain, resumes=run.record.resumes, answers=None)
    checkpoint = run.record.checkpoint
    if not (checkpoint and checkpoint.state) or run.seen.doubtful:
        return dead
    if needs_settling:
        checkpoint = replace(checkpoint, until=_LONG_AGO)
    # The last release would take it over in a task that starts from the top.
    return replace(dead, checkpoint=checkpoint.hidden_from_older_workers())
