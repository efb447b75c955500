"""The guard's entrance for adapters, with tasks: a handle is recorded before it goes out, and guards what follows."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from ..guard.admission import authorize, identify, with_tool
from ..guard.audit import Audit
from ..guard.entrance import Entrance
from ..guard.host import Host
from ..guard.questions import answers_digest
from ..guard.turn import current
from ..ledger.claims import Claim
from ..ledger.ledger import answer_in_doubt, unknown
from ..ledger.records import Record
from ..protocol import (
    CAPABILITIES,
    MODERN,
    OLDER_TASK_METHODS,
    TASK_METHODS,
    VERSION,
    Call,
    Handler,
    Json,
    NotRun,
    Refused,
    is_modern,
    jsontext,
    outcomes,
    replace,
)
from ..telemetry import log
from . import answers
from .origin import Origins, with_margin
from .state import Task, TaskRecords, lifetime

EXTENSION = "io.modelcontextprotocol/tasks"
Forward = Callable[[Json], Awaitable[Json]]
"""Sends the request on to the server, with these of its params replaced, and returns the reply."""

_NOT_FOUND = outcomes.error(outcomes.INVALID_PARAMS, "Task not found")
_NO_SUCH_METHOD = outcomes.error(outcomes.METHOD_NOT_FOUND, "Method not found")
_UNDECLARED = outcomes.error(
    outcomes.MISSING_CAPABILITY,
    "This is about a task, and the request does not declare the tasks extension.",
    {"requiredCapabilities": {"extensions": {EXTENSION: {}}}},
)
_ACKNOWLEDGED = {"result": {"resultType": "complete"}}
_LOOKS = 20


class Tasks:
    def __init__(self, entrance: Entrance, *, stable_principal: bool = True) -> None:
        self._entrance, self.site, config = entrance, entrance.site, entrance.site.config
        self.guarded = config.tasks and config.ledger is not None and stable_principal
        self._unguarded = "there is no store" if stable_principal else "the principal is a raw authorization header"
        self._warned = not config.tasks
        if config.ledger:
            self.ledger, self.records = config.ledger, TaskRecords(self.site, config.ledger)
            self.origins = Origins(self.records, self.ledger)

    def serve(self, call: Call, handler: Handler, host: Host) -> Awaitable[Json]:
        """As `Entrance.serve`."""
        if call.method != "tools/call":
            return self._entrance.serve(call, handler, host)
        return self._entrance.serve(call, partial(self._run, handler, host), host, self._now if self.guarded else None)

    def handles(self, method: object) -> bool:
        """Whether `request` must get requests of this method."""
        return self.guarded and method in (*TASK_METHODS, *OLDER_TASK_METHODS)

    async def request(self, sent: Call, forward: Forward, host: Host) -> Json:
        """A request about a task. The call's name is the task's id."""
        try:
            if sent.method in OLDER_TASK_METHODS or not is_modern(sent):
                return await self._older_request(sent, forward)
            if not _declares(sent):
                return _UNDECLARED
            if (task := await self.records.load(sent.name)) is None:
                return _NOT_FOUND
            call, _ = await identify(self.site, replace(task.call(sent), principal=sent.principal, meta=sent.meta))
            if call.principal != task.state.principal:
                return _NOT_FOUND
            call = task.call(sent)
            await authorize(self.site, call, own := await host.of(call))
            if sent.method == "tasks/update":
                return await self._update(task, call, sent, forward, own)
            if sent.method == "tasks/cancel":
                return await self._cancel(task, sent, forward, own)
            task, reply = await self._checked(task, await forward({}))
            if answers.is_whole(task.state, reply.get("result", {})):
                await self._update(
                    task,
                    call,
                    replace(sent, answers={}),
                    lambda params: self._ask(own, sent, "tasks/update", sent.name, **params),
                    own,
                )
            return await self._seen(task, reply, sent, host)
        except Refused as refused:
            return outcomes.refusal(sent, refused)

    async def _older_request(self, sent: Call, forward: Forward) -> Json:
        """The tasks of 2025-11-25 are another protocol, which passes. But it is no way to reach these."""
        if sent.method == "tasks/list":
            return await self._without_guarded_tasks(await forward({}))
        if sent.method == "tasks/update" or await self.records.exists(sent.name):
            return _NO_SUCH_METHOD if is_modern(sent) else _NOT_FOUND
        return await forward({})

    async def _without_guarded_tasks(self, reply: Json) -> Json:
        if not isinstance(listed := reply.get("result", {}).get("tasks"), list):
            return reply
        others = []
        for each in listed:
            id = each.get("taskId") if isinstance(each, dict) else None
            if not (isinstance(id, str) and await self.records.exists(id)):
                others.append(each)
        return {"result": {**reply["result"], "tasks": others}}

    async def _run(self, handler: Handler, host: Host, call: Call) -> Json:
        handover = current.get()
        assert handover
        claim, dead = handover.turn.claim, handover.turn.start.dead
        inherited = dead if host.judges_in_worker and dead and dead.checkpoint else None
        is_under_way = call.state is not None or bool(call.answers)
        if self.guarded and host.judges_in_worker and is_under_way and not inherited:
            call = _without_the_extension(call)  # The queue would start the handler from the top.
        reply = await handler(call)
        if not outcomes.is_task(reply):
            return reply
        if not self.guarded:
            if not self._warned:
                self._warned = True
                log.warning("Tasks pass unguarded, because %s.", self._unguarded)
            return reply
        try:
            await self._record(reply, call, claim, inherited)
        except Refused:
            await self._try(host, call, "tasks/cancel", reply["result"]["taskId"])
            detail = "Its task had begun and could not be recorded, so it was asked to stop."
            raise Refused("outcome_unknown", detail) from None
        return reply

    async def _record(self, handle: Json, call: Call, claim: Claim | None, inherited: Record | None) -> None:
        """The task's own record comes last, since a guarded worker runs nothing before that is there."""
        id, retain = handle["result"]["taskId"], claim.record.retain if claim else 0
        record = self.records.new(handle["result"], call, claim.flow if claim else b"", retain)
        if claim:
            await claim.record_task(jsontext.dumps(handle), with_margin(record.retain) if retain else 0)
        if inherited:
            await self.origins.pass_on(inherited, id, record)
        await self.records.create(id, record)

    async def _now(self, call: Call, flow: bytes, id: str, host: Host) -> Json | None:
        """For a retry: the task as it is now, or its result. `None` if the flow's record has moved on."""
        task = await self.records.load(id)
        if task and task.state.flow != flow.hex():
            task = None  # The server has used the id again.
        reply = await self._try(host, call, "tasks/get", id) if task and is_modern(call) else {}
        if task is None or _is_gone(task, reply):
            if not await self.origins.mark_gone(flow, id, task):
                return None
            raise unknown(flow, "its task is gone", "It started a task, which is gone.")
        if "result" not in reply:
            if _declares(call):
                raise Refused("in_progress", "It started a task, which cannot be looked up now.")
            return _UNDECLARED
        if reply["result"].get("status") == "cancelled" and await self.origins.take_back_if_settled(task):
            return None
        task = await self.origins.renew(task, lifetime(reply["result"]), now=True)
        now = (await self._seen(task, reply, call, host))["result"]
        if final := _final(now):
            return final
        handle = {name: value for name, value in now.items() if name != "inputRequests"}
        return {"result": handle | {"resultType": "task"}} if _declares(call) else _UNDECLARED

    async def _look_up(self, task: Task, sent: Call, host: Host) -> tuple[Task, Json]:
        try:
            reply = await self._ask(host, sent, "tasks/get", task.id)
        except Refused:
            raise Refused("in_progress", "The task could not be looked up.") from None
        return await self._checked(task, reply)

    async def _checked(self, task: Task, reply: Json) -> tuple[Task, Json]:
        """Hold the server's account of a task to the record, which must last as long as the client is told."""
        if _is_gone(task, reply):
            if task.state.flow and task.state.retain:
                with contextlib.suppress(Refused):
                    await self.origins.mark_gone(bytes.fromhex(task.state.flow), task.id, task)
            return task, reply if "error" in reply else _NOT_FOUND
        if "result" in reply:
            task = await self.origins.renew(task, lifetime(reply["result"]))
        return task, reply

    async def _seen(self, task: Task, reply: Json, sent: Call, host: Host) -> Json:
        """Act on the server's account of a task, and return the client's."""
        if "result" not in reply:
            return reply
        requests = answers.open_questions(reply["result"])
        if task.state.gave_up and requests:
            await self._try(host, sent, "tasks/cancel", task.id)
        unsent = {key: answer for key, answer in task.state.won.items() if key in requests}
        if unsent and self.ledger.now() >= task.state.send_at and not task.state.gave_up:
            with contextlib.suppress(Refused):
                if mine := await self.records.change(task, send_at=self._later()):
                    await self._send(mine, self._ask(host, sent, "tasks/update", task.id, inputResponses=unsent))
        now = answers.shown(task.state, reply["result"])
        if task.state.flow and (final := _final(now)):
            with contextlib.suppress(Refused):  # The next poll or retry tries again.
                await self.origins.keep_result(task, final)
        return {"result": now}

    async def _cancel(self, task: Task, sent: Call, forward: Forward, host: Host) -> Json:
        task, reply = await self._look_up(task, sent, host)
        if "error" in reply:
            return reply
        if task.state.won or task.state.held:
            try:
                await self.records.update(task, answers.withdrawn)
            except Refused:
                raise Refused("in_progress", "The task has not been asked to stop yet.") from None
        return await forward({})

    async def _update(self, task: Task | None, call: Call, sent: Call, forward: Forward, host: Host) -> Json:
        if not isinstance(sent.answers, Mapping):
            return outcomes.error(outcomes.INVALID_PARAMS, "tasks/update needs inputResponses, an object.")
        answers_digest(sent.answers)
        policy, later = self.site.config.policy_for(call), host.judges_in_worker
        call = await with_tool(self.site, call, host, policy)
        for _ in range(_LOOKS):
            if task is None:
                return _NOT_FOUND
            task, reply = await self._look_up(task, sent, host)
            if "error" in reply:
                return reply
            if answers.is_a_late_no(task.state, sent.answers):
                raise Refused("already_answered")
            requests = answers.open_questions(reply["result"])
            if not (changes := await answers.judged(task.state, requests, sent.answers, call, policy, later=later)):
                return _ACKNOWLEDGED
            if "won" in changes:
                changes["send_at"] = self._later()
            try:
                if mine := await self.records.change(task, **changes):
                    break
            except Refused:
                raise answer_in_doubt() from None
            task = await self.records.load(task.id)
        else:
            raise Refused("in_progress")
        if "gave_up" in changes:
            await self._try(host, sent, "tasks/cancel", mine.id)
        if "won" in changes:
            fresh = {key: answer for key, answer in mine.state.won.items() if key not in task.state.won}
            if (hook := self.site.config.audit) and not later:
                await Audit(hook, self.records.key(mine.id), call).answered(requests, fresh)
            await self._send(mine, forward({"inputResponses": fresh}))
        return _ACKNOWLEDGED

    async def _send(self, task: Task, sending: Awaitable[Json]) -> None:
        """If it fails, the next poll sends the answers again. If this worker dies, a poll after its lease does."""
        with contextlib.suppress(Refused, NotRun):
            if "result" in await sending:
                return
        log.warning("A task's answers did not reach the server. They will be sent again.")
        with contextlib.suppress(Refused):
            await self.records.change(task, send_at=0)

    def _later(self) -> int:
        return self.ledger.now() + int(1000 * self.ledger.lease)

    async def _try(self, host: Host, caller: Call, method: str, id: str) -> Json:
        with contextlib.suppress(Refused, NotRun):
            return await self._ask(host, caller, method, id)
        return {}

    def _ask(self, host: Host, caller: Call, method: str, id: str, **params: Any) -> Awaitable[Json]:
        capabilities = {**(caller.capabilities or {}), "extensions": {EXTENSION: {}}}
        return host.request(
            method,
            {
                "taskId": id,
                **params,
                "_meta": {VERSION: max(caller.protocol_version, MODERN), CAPABILITIES: capabilities},
            },
        )


def without_task_ids(params: Any, depth: int = 2) -> Any:
    """The params of `subscriptions/listen`. A task's notifications would go around the guard."""
    if not (depth and isinstance(params, dict)):
        return params
    kept = (name for name in params if "".join(filter(str.isalpha, name.upper())).casefold() != "taskids")
    return {name: without_task_ids(params[name], depth - 1) for name in kept}


def _declares(call: Call) -> bool:
    extensions = (call.capabilities or {}).get("extensions")
    return is_modern(call) and isinstance(extensions, Mapping) and EXTENSION in extensions


def _without_the_extension(call: Call) -> Call:
    if not _declares(call):
        return call
    declared = dict(call.capabilities or {})
    declared["extensions"] = {name: value for name, value in declared["extensions"].items() if name != EXTENSION}
    return replace(call, capabilities=declared, meta={**call.meta, CAPABILITIES: declared})


def _is_gone(task: Task, reply: Json) -> bool:
    if "result" in reply and not task.is_described_by(reply["result"]):
        log.warning("A task counts as gone, as the server gives another createdAt for its id than at first.")
        return True
    return bool(reply.get("error", {}).get("code") == outcomes.INVALID_PARAMS)


def _final(task: Json) -> Json | None:
    """As the reply that the call would have had without a task."""
    match task:
        case {"status": "completed", "result": dict(result)}:
            return {"result": result}
        case {"status": "failed", "error": {"code": int(), "message": str()} as error}:
            return {"error": error}
    return None
