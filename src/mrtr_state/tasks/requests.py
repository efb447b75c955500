"""A client's request about a task: a poll, an answer, a cancellation, or a retry of the call that made it."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from ..core.admission import authorize, principal_of, request_for, with_tool
from ..core.audit import Audit
from ..core.config import Config
from ..core.ledger.endings import answer_in_doubt
from ..core.ledger.ledger import unknown
from ..core.policy import is_gated
from ..core.protocol import Call, Json, NotRun, Refused, is_modern, outcomes, replace
from ..core.questions import answers_digest
from ..core.request import Request
from ..core.telemetry import log
from ..core.tokens import milliseconds
from ..core.transport import Transport
from . import answers
from .origin import Origins
from .state import Task, TaskRecords, lifetime
from .wire import (
    ACKNOWLEDGED,
    NO_SUCH_METHOD,
    NOT_FOUND,
    OLDER_TASK_METHODS,
    UNDECLARED,
    declares_tasks,
    final_reply,
    meta_for,
)

_LOOKS = 20

Send = Callable[[Json], Awaitable[Json]]
"""Gives the server these answers, and returns its reply."""


class TaskRequest:
    def __init__(
        self, config: Config, records: TaskRecords, origins: Origins, sent: Call, transport: Transport
    ) -> None:
        """The name of `sent` is the task's id, unless it is a retry."""
        assert config.ledger
        self._config, self._ledger, self._records, self._origins = config, config.ledger, records, origins
        self._sent, self._transport = sent, transport

    async def serve(self) -> Json:
        try:
            if self._sent.method in OLDER_TASK_METHODS or not is_modern(self._sent):
                return await self._serve_older()
            if not declares_tasks(self._sent):
                return UNDECLARED
            task = await self._records.load(self._sent.name)
            if task is None or not await self._is_from_its_owner(task):
                return NOT_FOUND
            origin = await self._authorized(task)
            if self._sent.method == "tasks/update":
                return await self._update(task, origin, self._sent.answers, self._forward_answers)
            if self._sent.method == "tasks/cancel":
                return await self._cancel(task)
            return await self._get(task, origin)
        except Refused as refused:
            return outcomes.refusal(self._sent, refused)

    async def retry(self, flow: bytes, id: str) -> Json | None:
        """The task as it is now, or its result. `None` if the flow's record no longer replays its handle."""
        task = await self._records.load(id)
        if task and task.state.flow != flow.hex():  # The server has used the id again.
            return await self._gone(flow, id, None)
        reply = await self.try_to_ask("tasks/get", id) if is_modern(self._sent) else {}
        if task is None:
            return await self._unrecorded(flow, id, reply)
        if _is_gone(task, reply):
            return await self._gone(flow, id, task)
        if "result" not in reply:
            if declares_tasks(self._sent):
                raise Refused("in_progress", "It started a task, which cannot be looked up now.")
            return UNDECLARED
        if await self._origins.take_back_if_over(task, reply["result"]):
            return None
        task = await self._origins.renew(task, lifetime(reply["result"]), now=True)
        account = await self._shown(task, reply["result"])
        if final := final_reply(account):
            return final
        handle = {name: value for name, value in account.items() if name != "inputRequests"}
        return {"result": handle | {"resultType": "task"}} if declares_tasks(self._sent) else UNDECLARED

    async def try_to_ask(self, method: str, id: str) -> Json:
        """Empty if the server cannot be asked."""
        with contextlib.suppress(Refused, NotRun):
            return await self._ask(method, id)
        return {}

    async def _gone(self, flow: bytes, id: str, task: Task | None) -> Json | None:
        if await self._origins.mark_gone(flow, id, task, has_queue=self._transport.has_guarded_worker):
            raise unknown(flow, "its task is gone", "It started a task, which is gone.")
        return None

    async def _unrecorded(self, flow: bytes, id: str, reply: Json) -> Json | None:
        """A guarded worker runs no task that has no record. Any other server may."""
        if self._transport.has_guarded_worker or _is_not_found(reply):
            return await self._gone(flow, id, None)
        if await self._origins.mark_unrecorded(flow, id):
            raise unknown(flow, "its task has no record", "It started a task, which may still be running.")
        return None

    async def _serve_older(self) -> Json:
        """The tasks of 2025-11-25 are another protocol, which passes. But it is no way to reach these."""
        sent = self._sent
        if sent.method == "tasks/list":
            return await self._without_guarded_tasks(await self._transport.forward(sent))
        if sent.method == "tasks/update" or await self._records.exists(sent.name):
            return NO_SUCH_METHOD if is_modern(sent) else NOT_FOUND
        return await self._transport.forward(sent)

    async def _without_guarded_tasks(self, reply: Json) -> Json:
        if not isinstance(listed := reply.get("result", {}).get("tasks"), list):
            return reply
        others = []
        for each in listed:
            id = each.get("taskId") if isinstance(each, dict) else None
            if not (isinstance(id, str) and await self._records.exists(id)):
                others.append(each)
        return {"result": {**reply["result"], "tasks": others}}

    async def _is_from_its_owner(self, task: Task) -> bool:
        as_sent_now = replace(task.call(self._sent), principal=self._sent.principal, meta=self._sent.meta)
        return await principal_of(self._config, as_sent_now) == task.state.principal

    async def _authorized(self, task: Task) -> Request:
        """The call that made the task, if the caller may still make it."""
        call = task.call(self._sent)
        origin = await request_for(self._config, await self._transport.for_call(call), call)
        origin.needs_tool = not is_gated(origin.policy)
        await authorize(origin)
        return origin

    async def _get(self, task: Task, origin: Request) -> Json:
        task, reply = await self._checked(task, await self._transport.forward(self._sent))
        if "result" not in reply:
            return reply
        if answers.is_whole(task.state, reply["result"]):
            await self._update(task, origin, {}, lambda won: self._ask("tasks/update", task.id, inputResponses=won))
        return {"result": await self._shown(task, reply["result"])}

    async def _cancel(self, task: Task) -> Json:
        task, reply = await self._look_up(task)
        if "error" in reply:
            return reply
        if task.state.won or task.state.held:
            try:
                await self._records.update(task, answers.cancelled)
            except Refused:
                raise Refused("in_progress", "The task has not been asked to stop yet.") from None
        return await self._transport.forward(self._sent)

    async def _update(self, task: Task | None, origin: Request, responses: Any, send: Send) -> Json:
        if not isinstance(responses, Mapping):
            return outcomes.error(outcomes.INVALID_PARAMS, "tasks/update needs inputResponses, an object.")
        answers_digest(responses)  # for its limits
        call, later = await with_tool(origin), origin.transport.has_guarded_worker
        for _ in range(_LOOKS):
            if task is None:
                return NOT_FOUND
            task, reply = await self._look_up(task)
            if "error" in reply:
                return reply
            if answers.is_a_late_no(task.state, responses):
                raise Refused("already_answered")
            questions = answers.open_questions(reply["result"])
            changes = await answers.judged(task.state, questions, responses, call, origin.policy, later=later)
            if not changes:
                return ACKNOWLEDGED
            fresh = {key: answer for key, answer in changes.get("won", {}).items() if key not in task.state.won}
            trail = self._config.audit
            if trail and trail.is_required:  # Once it is recorded, any poll may send it to the server.
                await Audit(trail, self._records.key(task.id), call).answered(questions, fresh)
            if changed := await self._record_answers(task, changes):
                if trail and not (trail.is_required or later):
                    await Audit(trail, self._records.key(task.id), call).answered(questions, fresh)
                if "gave_up" in changes:
                    await self.try_to_ask("tasks/cancel", task.id)
                    await self._list_what_is_left(changed)
                if "won" in changes:
                    await self._deliver(changed, send(fresh))
                return ACKNOWLEDGED
            task = await self._records.load(task.id)
        raise Refused("in_progress")

    async def _record_answers(self, task: Task, changes: Json) -> Task | None:
        if "won" in changes:
            changes["send_at"] = self._after_a_lease()
        try:
            return await self._records.change(task, **changes)
        except Refused:
            raise answer_in_doubt() from None

    async def _look_up(self, task: Task) -> tuple[Task, Json]:
        try:
            reply = await self._ask("tasks/get", task.id)
        except Refused:
            raise _lookup_failed() from None
        return await self._checked(task, reply)

    async def _checked(self, task: Task, reply: Json) -> tuple[Task, Json]:
        """Hold the server's account of a task to the record, which must last as long as the client is told."""
        if _is_gone(task, reply):
            if task.key_record:
                with contextlib.suppress(Refused):
                    await self._gone(task.key_record, task.id, task)
            return task, reply if "error" in reply else NOT_FOUND
        if "result" in reply:
            task = await self._origins.renew(task, lifetime(reply["result"]))
        return task, reply

    async def _shown(self, task: Task, account: Json) -> Json:
        """Act on the server's account of a task, and return the client's."""
        if self._transport.has_guarded_worker:
            account = await self._confirmed(task, account)
        questions = answers.open_questions(account)
        if task.state.gave_up and questions:
            await self.try_to_ask("tasks/cancel", task.id)
        elif self._ledger.now() >= task.state.send_at:
            with contextlib.suppress(Refused):
                task = await self._make_up_for_lost_answers(task, questions)
        if task.state.gave_up:
            await self._list_what_is_left(task)
        shown = answers.shown(task.state, account)
        final = final_reply(shown)
        if final and (task.state.flow or outcomes.is_failure(final)):
            with contextlib.suppress(Refused):  # The next poll or retry tries again.
                if outcomes.is_failure(final) and self._transport.has_guarded_worker:
                    final = await self._origins.explained(task, final)
                    shown = shown | final
                await self._origins.keep_result(task, final)
        return shown

    async def _list_what_is_left(self, task: Task) -> None:
        if self._transport.has_guarded_worker:
            with contextlib.suppress(Refused):  # The next poll or retry tries again.
                await self._origins.give_up(task)

    async def _confirmed(self, task: Task, account: Json) -> Json:
        """FastMCP can call a task a success that is none."""
        account = await self._looked_up_again_if_empty(task, account)
        try:
            return await self._origins.corrected(task, account)
        except Refused:
            raise _lookup_failed() from None

    async def _looked_up_again_if_empty(self, task: Task, account: Json) -> Json:
        """While an answer moves a task to its next run, FastMCP can call it completed, with an empty result."""
        final = final_reply(account) or {}
        if final.get("result", {}).get("content") != []:
            return account
        _, reply = await self._look_up(task)
        if "result" not in reply:
            raise _lookup_failed()
        return dict(reply["result"])

    async def _make_up_for_lost_answers(self, task: Task, questions: Json) -> Task:
        """Send them again. Those from before a cancellation are asked for again instead."""
        if withheld := [key for key in task.state.withheld if key in questions]:
            return await self._records.change(task, **answers.reopened(task.state, withheld)) or task
        unsent = {key: answer for key, answer in task.state.won.items() if key in questions}
        if unsent and (mine := await self._records.change(task, send_at=self._after_a_lease())):
            await self._deliver(mine, self._ask("tasks/update", task.id, inputResponses=unsent))
        return task

    async def _deliver(self, task: Task, sending: Awaitable[Json]) -> None:
        """If it fails, the next poll sends the answers again. If this worker dies, a poll after its lease does."""
        with contextlib.suppress(Refused, NotRun):
            if "result" in await sending:
                return
        log.warning("A task's answers did not reach the server. They will be sent again.")
        with contextlib.suppress(Refused):
            await self._records.change(task, send_at=0)

    def _forward_answers(self, won: Json) -> Awaitable[Json]:
        return self._transport.forward(replace(self._sent, answers=won))

    def _ask(self, method: str, id: str, **params: Any) -> Awaitable[Json]:
        return self._transport.request(method, {"taskId": id, **params, "_meta": meta_for(self._sent)})

    def _after_a_lease(self) -> int:
        return self._ledger.now() + milliseconds(self._ledger.lease)


def _lookup_failed() -> Refused:
    return Refused("in_progress", "The task could not be looked up.")


def _is_gone(task: Task, reply: Json) -> bool:
    if "result" in reply and not task.is_described_by(reply["result"]):
        log.warning("A task counts as gone, as the server gives another createdAt for its id than at first.")
        return True
    return _is_not_found(reply)


def _is_not_found(reply: Json) -> bool:
    return bool(reply.get("error", {}).get("code") == outcomes.INVALID_PARAMS)
