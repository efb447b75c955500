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
from ..protocol import CAPABILITIES, MODERN, VERSION, Call, Handler, Json, NotRun, Refused, is_modern, outcomes, replace
from ..telemetry import log
from . import answers
from .state import Task, TaskRecords

EXTENSION = "io.modelcontextprotocol/tasks"
Forward = Callable[[Json], Awaitable[Json]]
"""Sends the request on to the server, with these of its params replaced, and returns the reply."""

_NOT_FOUND = outcomes.error(outcomes.INVALID_PARAMS, "Task not found")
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

    def serve(self, call: Call, handler: Handler, host: Host) -> Awaitable[Json]:
        """As `Entrance.serve`."""
        if call.method != "tools/call":
            return self._entrance.serve(call, handler, host)
        return self._entrance.serve(call, partial(self._run, handler, host), host, self._now if self.guarded else None)

    async def request(self, sent: Call, forward: Forward, host: Host) -> Json:
        """`tasks/get`, `tasks/update` or `tasks/cancel`. The call's name is the task's id."""
        try:
            if not is_modern(sent):  # The tasks of 2025-11-25 are another protocol, but no way to reach these.
                ours = sent.method == "tasks/update" or await self.records.load(sent.name)
                return _NOT_FOUND if ours else await forward({})
            if not _declares(sent):
                return _UNDECLARED
            if (task := await self.records.load(sent.name)) is None:
                return _NOT_FOUND
            call, _ = await identify(self.site, replace(task.call(sent), principal=sent.principal, meta=sent.meta))
            if call.principal != task.state.principal:
                return _NOT_FOUND
            call = task.call(sent)
            await authorize(self.site, call, own := await host.of(call))
            await self.records.renew(task)
            if sent.method == "tasks/update":
                return await self._update(task, call, sent, forward, own)
            if sent.method == "tasks/cancel":
                while (
                    task
                    and (task.state.won or task.state.held)
                    and not await self.records.change(task, won={}, held={})
                ):
                    task = await self.records.load(sent.name)
                return await forward({})
            reply = await forward({})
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

    async def _run(self, handler: Handler, host: Host, call: Call) -> Json:
        reply = await handler(call)
        if not outcomes.is_task(reply):
            return reply
        if not self.guarded:
            if not self._warned:
                self._warned = True
                log.warning("Tasks pass unguarded, because %s.", self._unguarded)
            return reply
        handover, id = current.get(), reply["result"]["taskId"]
        claim = handover.turn.claim if handover else None
        retain = claim.record.retain if claim else 0
        lifetime = self.records.lifetime(reply["result"], retain)
        try:
            await self.records.create(id, call, lifetime, claim.flow if claim else b"", retain)
        except Refused:
            await self._try(host, call, "tasks/cancel", id)
            detail = "Its task had begun and could not be recorded, so it was asked to stop."
            return outcomes.refusal(call, Refused("outcome_unknown", detail))
        if claim and retain:
            claim.keep_for(lifetime)
        return reply

    async def _now(self, call: Call, id: str, host: Host) -> Json:
        """For a retry: the task as it is now, or its result."""
        task = await self.records.load(id)
        if task and (task.state.principal, task.state.name) != (call.principal, call.name):
            task = None  # The server has used the id again.
        reply = await self._try(host, call, "tasks/get", id) if task and is_modern(call) else {}
        if task is None or reply.get("error", {}).get("code") == outcomes.INVALID_PARAMS:
            raise Refused("outcome_unknown", "It started a task, which is gone.")
        if "result" not in reply and _declares(call):
            raise Refused("in_progress", "It started a task, which cannot be looked up now.")
        now = (await self._seen(task, reply, call, host)).get("result", {})
        if final := _final(now):
            return final
        handle = {name: value for name, value in now.items() if name != "inputRequests"}
        return {"result": handle | {"resultType": "task"}} if _declares(call) else _UNDECLARED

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
            await self.records.keep_result(task, final)
        return {"result": now}

    async def _update(self, task: Task | None, call: Call, sent: Call, forward: Forward, host: Host) -> Json:
        if not isinstance(sent.answers, Mapping):
            return outcomes.error(outcomes.INVALID_PARAMS, "tasks/update needs inputResponses, an object.")
        answers_digest(sent.answers)
        policy, later = self.site.config.policy_for(call), host.judges_in_worker
        call = await with_tool(self.site, call, host, policy)
        for _ in range(_LOOKS):
            if task is None:
                return _NOT_FOUND
            try:
                reply = await self._ask(host, sent, "tasks/get", task.id)
            except Refused:
                raise Refused("in_progress", "Its questions could not be looked up.") from None
            if "error" in reply:
                return reply
            requests = answers.open_questions(reply["result"])
            if not (changes := await answers.judged(task.state, requests, sent.answers, call, policy, later=later)):
                return _ACKNOWLEDGED
            if mine := await self.records.change(
                task, **changes | ({"send_at": self._later()} if "won" in changes else {})
            ):
                break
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


def _final(task: Json) -> Json | None:
    """As the reply that the call would have had without a task."""
    match task:
        case {"status": "completed", "result": dict(result)}:
            return {"result": result}
        case {"status": "failed", "error": {"code": int(), "message": str()} as error}:
            return {"error": error}
    return None
