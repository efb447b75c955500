"""A careless server behind the guard. It knows no users, takes any answer, and numbers its tasks from 1."""

import asyncio
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from .facts import Json, Request
from .handlers import Handler, listing, says
from .loop import Process

if TYPE_CHECKING:
    from .world import World

VERSION = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
TASKS = "io.modelcontextprotocol/tasks"
_HOUR = 3_600_000


def _error(code: int, message: str, **data: Json) -> Json:
    return {"error": {"code": code, "message": message, "data": data}}


def _missing(capabilities: Json) -> tuple[int, Json]:
    return 400, _error(-32021, "Missing required client capability", requiredCapabilities=capabilities)


REJECTIONS = {
    "version": (400, _error(-32022, "Unsupported protocol version")),
    "capability": _missing({"extensions": {"example/audit": {}}}),
    "session": (404, _error(-32001, "Session not found")),
}


@dataclass(eq=False)
class Task:
    id: str
    request: Request
    created: float
    dropped: float = float("inf")
    state: Json = field(default_factory=lambda: {"status": "working"})
    answer: asyncio.Future[Json] | None = None
    work: asyncio.Task[None] | None = None


class Upstream:
    def __init__(self, world: "World") -> None:
        self._world = world
        self.process = Process("the server")
        self.destructive = False
        self.rejects: str | None = None
        """Why it will turn the next call away."""
        self._tasks: dict[str, Task] = {}

    def restart(self) -> None:
        """It forgets its tasks, and will use their ids again."""
        for task in self._tasks.values():
            task.dropped = self._world.now()
            task.work.cancel()
        self._tasks.clear()

    async def request(self, message: Json) -> tuple[int, Json]:
        """The HTTP status and the reply, by way of a connection that has faults."""

        async def send() -> asyncio.Task[tuple[int, Json]]:
            return self.process.start(self._serve(message["method"], message.get("params", {})))

        return await asyncio.shield(await self._world.faults.trip("server", message["method"], send))

    async def _serve(self, method: str, params: Json) -> tuple[int, Json]:
        has_session = VERSION not in params.get("_meta", {}) and self._world.settings.way == "asgi"
        if method == "tools/call" and self.rejects and (has_session or self.rejects != "session"):
            rejection, self.rejects = REJECTIONS[self.rejects], None
            return rejection
        if method == "initialize":
            return 200, {"result": {"protocolVersion": params["protocolVersion"]}}
        if method == "tools/list":
            return 200, {"result": {"tools": [listing(destructive=self.destructive)]}}
        if method == "tools/call":
            result = await self._call(params)
            declared = params.get("_meta", {}).get(CAPABILITIES, {"elicitation": {}})
            if "inputRequests" in result and "elicitation" not in declared:
                return _missing({"elicitation": {}})
            return 200, {"result": result}
        if method == "tasks/list":
            return 200, {"result": {"tasks": [self._account(task) for task in self._tasks.values()]}}
        if task := self._tasks.get(params["taskId"]):
            return 200, {"result": self._about_a_task(method, task, params)}
        return 200, _error(-32602, "Task not found")

    async def _call(self, params: Json) -> Json:
        sent_by = params["arguments"]["sent_by"]
        declared = params.get("_meta", {}).get(CAPABILITIES, {}).get("extensions", {})
        state, answers = params.get("requestState"), params.get("inputResponses")
        if not (self._world.settings.task and TASKS in declared):
            return await self._run(sent_by, state, answers, in_task=False)
        task = Task(str(len(self._tasks) + 1), self._world.facts.requests[sent_by], self._world.now())
        task.work = self.process.start(self._work(task, state, answers))
        self._tasks[task.id] = task
        self._world.facts.tasks.append(task)
        self._world.tell(f"the server makes task {task.id} for #{sent_by}")
        return {"resultType": "task", **self._account(task, first=True)}

    async def _run(self, sent_by: int, state: str | None, answers: Json | None, *, in_task: bool) -> Json:
        try:
            return await Handler(self._world, sent_by, in_task=in_task).by_hand(state, answers)
        except ConnectionError as error:
            return says(str(error), failed=True)

    async def _work(self, task: Task, state: str | None, answers: Json | None) -> None:
        while "inputRequests" in (result := await self._run(task.request.number, state, answers, in_task=True)):
            state = result["requestState"]
            task.state = {"status": "input_required", "inputRequests": {f"q{state}": result["inputRequests"]["sure"]}}
            task.answer = asyncio.get_running_loop().create_future()
            answers = {"sure": await task.answer}
        task.state = {"status": "completed", "result": result}

    def _about_a_task(self, method: str, task: Task, params: Json) -> Json:
        if method == "tasks/get":
            return self._account(task)
        if method == "tasks/result":
            return task.state.get("result") or self._account(task)
        if method == "tasks/update":
            for key in task.state.get("inputRequests", {}).keys() & params["inputResponses"].keys():
                task.state = {"status": "working"}
                task.answer.set_result(params["inputResponses"][key])
        elif not self._world.settings.ignores_cancel and task.work.cancel():
            task.state = {"status": "cancelled"}
        return {"resultType": "complete"}

    def _account(self, task: Task, *, first: bool = False) -> Json:
        lives = {"for an hour": _HOUR, "for ever": None, "for longer and longer": _HOUR if first else 7 * 24 * _HOUR}
        return {
            "taskId": task.id,
            "createdAt": datetime.fromtimestamp(task.created, UTC).isoformat(),
            "ttlMs": lives[self._world.settings.task],
            "statusMessage": f"It is for {task.request.order}.",
            **task.state,
        }
