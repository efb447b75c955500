"""A careless task server in memory, behind the desk's two workers."""

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call
from mrtr_state.guard.guard import doors_of
from mrtr_state.guard.host import Host
from mrtr_state.tasks.wire import EXTENSION, Tasks
from tests.desk import form, says

DECLARED = {"elicitation": {}, "extensions": {EXTENSION: {}}}


class Office(Host):
    """It takes every answer that reaches it, and ignores a cancellation. Each of `faults` fails one request."""

    def __init__(self, desk):
        self.desk, self.made, self.heard, self.faults = desk, 0, [], {}
        self.task = {"taskId": "T", "ttlMs": 1000, "status": "input_required", "inputRequests": {"room": form()}}

    async def request(self, method, params):
        if fault := self.faults.pop(method, None):
            if isinstance(fault, dict):
                return fault
            raise fault
        if method == "tasks/get":
            return {"result": self.task}
        self.heard.append(params.get("inputResponses", method))
        return {"result": {}}

    def finish(self):
        self.task = {"taskId": "T", "status": "completed", **says("Booked.")}

    def tasks(self, on=None):
        return Tasks(doors_of(on or self.desk.a).own())

    async def call(self, on=None, fields={}, **arguments):  # noqa: B006
        async def handler(call):
            self.made += 1
            return {
                "result": {"resultType": "task", "taskId": "T", "status": "working", "ttlMs": self.task.get("ttlMs")}
            }

        call = Call("tools/call", "book", arguments, **{"principal": "alice", "capabilities": DECLARED} | fields)
        return Reply(await self.tasks(on).serve(call, handler, self))

    async def ask(self, method, answers=None, on=None, **fields):
        call = Call(
            f"tasks/{method}", "T", {}, **{"principal": "alice", "capabilities": DECLARED, "answers": answers} | fields
        )
        return Reply(
            await self.tasks(on or self.desk.b).request(call, lambda params: self.request(call.method, params), self)
        )


@pytest.fixture
def office(desk):
    return Office(desk)
