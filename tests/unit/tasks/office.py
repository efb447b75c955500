"""A careless task server in memory, behind the desk's two workers."""

import copy

from examples.rig.wire import Reply
from mrtr_state import Call
from mrtr_state.core.transport import Transport
from mrtr_state.guard import endpoints_of
from mrtr_state.tasks.wire import EXTENSION
from tests.desk import form, says

DECLARED = {"elicitation": {}, "extensions": {EXTENSION: {}}}


class Office(Transport):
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

    def endpoint(self, on=None):
        return endpoints_of(on or self.desk.a).for_the_wire()

    def running(self, handler):
        """As the transport of a call."""
        transport = copy.copy(self)
        transport.forward = handler
        return transport

    def forward(self, call):
        return self.request(call.method, {"inputResponses": call.answers} if call.answers else {})

    async def call(self, on=None, fields={}, **arguments):  # noqa: B006
        async def handler(call):
            self.made += 1
            return {
                "result": {"resultType": "task", "taskId": "T", "status": "working", "ttlMs": self.task.get("ttlMs")}
            }

        call = Call("tools/call", "book", arguments, **{"principal": "alice", "capabilities": DECLARED} | fields)
        return Reply(await self.endpoint(on).serve(call, self.running(handler)))

    async def ask(self, method, answers=None, on=None, **fields):
        call = Call(
            f"tasks/{method}", "T", {}, **{"principal": "alice", "capabilities": DECLARED, "answers": answers} | fields
        )
        return Reply(await self.endpoint(on or self.desk.b).serve(call, self))
