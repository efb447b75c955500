"""What the guard asks of a framework before a handler runs: the tool's definition, and its own authorization."""

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Policy, Refused
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.unit.approvals.team import WAITING, Team

READ_ONLY = {"name": "book", "annotations": {"readOnlyHint": True}, "inputSchema": {}}


class Framework(FunctionTransport):
    """Without a definition, its look-up fails."""

    def __init__(self, desk, definition=READ_ONLY, allowed=("alice",)):
        super().__init__(desk.handler)
        self._desk, self._definition, self._allowed = desk, definition, allowed

    async def tool(self, call):
        if self._definition is None:
            raise ConnectionError
        return self._definition

    async def authorize(self, call):
        if call.principal not in self._allowed:
            raise Refused("forbidden")

    async def call(self, **arguments):
        call = Call("tools/call", "book", {"rounds": 0} | arguments, principal="alice")
        return Reply(await endpoints_of(self._desk.a).for_functions.serve(call, self))


@pytest.mark.parametrize("setting", ["authorize", "audit", "policy", "label", "idempotency_key"])
@pytest.mark.parametrize(("definition", "is_destructive"), [(READ_ONLY, False), (None, True)])
async def test_a_users_function_reads_destructive_rightly(desk, setting, definition, is_destructive):
    seen = []

    def noting(result):
        return lambda call: seen.append(call.destructive) or result

    options = {
        "authorize": {"authorize": noting(True)},
        "audit": {"audit": lambda event: noting(None)(event.call)},
        "policy": {"policy": noting(Policy())},
        "label": {"policy": Policy(label=noting("Order 7"))},
        "idempotency_key": {"policy": Policy(idempotency_key=noting(None))},
    }
    desk.configure(**options[setting])
    await Framework(desk, definition).call(rounds=1)
    assert set(seen) == {is_destructive}


async def test_the_handler_gets_the_definition_that_the_gate_went_by(desk):
    desk.configure(policy=Policy(repeat_window=60))
    await Framework(desk).call()
    assert desk.calls[0].tool == READ_ONLY


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "k"}])
async def test_a_caller_whom_the_framework_forbids_gets_no_question(desk, key):
    desk.configure(policy=Policy(confirm=True))
    assert (await Framework(desk, {"name": "book"}, allowed=()).call(**key)).reason == "forbidden"


async def test_a_caller_whom_the_framework_forbids_gets_no_earlier_reply(desk):
    desk.configure(policy=Policy(repeat_window=60))
    await Framework(desk, {"name": "book"}).call()
    assert (await Framework(desk, {"name": "book"}, allowed=()).call()).reason == "forbidden"


@pytest.mark.parametrize(("allowed", "reason", "requests"), [((), "forbidden", 0), (("alice",), WAITING, 1)])
async def test_only_a_caller_whom_the_framework_allows_can_trouble_an_approver(desk, allowed, reason, requests):
    team = Team(desk)
    reply = await Framework(desk, allowed=allowed).call()
    assert (reply.reason, len(await team.pending())) == (reason, requests)


async def test_a_tool_that_cannot_be_looked_up_needs_the_approval_of_a_destructive_one(desk):
    Team(desk).configure(policy=Policy(approve=lambda call: call.destructive))
    assert ((await Framework(desk, None).call()).reason, desk.calls) == (WAITING, [])


async def test_approvals_for_other_tools_do_not_hide_a_failed_lookup(desk):
    Team(desk).configure(policy=Policy())
    with pytest.raises(ConnectionError):
        await Framework(desk, None).call(idempotency_key="k")


async def test_an_approver_gets_the_tools_annotations_without_its_schema(desk):
    team = Team(desk)
    await Framework(desk).call()
    (request,) = await team.pending()
    assert request.call.tool == {"name": "book", "annotations": {"readOnlyHint": True}}
