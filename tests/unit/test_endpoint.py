"""What an endpoint says of a server's tools, and the seams that adapters build on."""

import pytest

from examples.rig.wire import Reply, request
from mrtr_state import Call, Guard, Policy, Refused
from mrtr_state.core import leg
from mrtr_state.core.protocol.errors import NotRun
from mrtr_state.core.request import Extension
from mrtr_state.core.transport import FunctionTransport, Transport
from mrtr_state.gate.selection import Selection
from mrtr_state.guard import endpoints_of
from mrtr_state.tasks.wire import UNDECLARED
from tests.desk import CINDER
from tests.unit.gate.calls import NO, YES


def test_names_that_are_not_known_yet_bring_no_complaint(caplog):
    endpoints_of(Guard(policies={"book": Policy()})).for_the_wire().compare_names(None)
    assert caplog.records == []


def test_only_a_policy_that_matches_no_name_is_reported(caplog):
    endpoints_of(Guard(policies={"book": Policy(), "bok": Policy()})).for_the_wire().compare_names(["book"])
    assert [record.args for record in caplog.records] == [("bok",)]


def test_only_a_pattern_that_matches_no_tool_is_reported(caplog):
    guard = Guard(policy=Policy(confirm=Selection(("bo*", "drop*"), destructive=False)))
    endpoints_of(guard).for_the_wire().compare_names(["book"])
    assert [record.args for record in caplog.records] == [("confirm", "drop*", "'book'")]


@pytest.mark.parametrize(("pattern", "effects"), [("BO*", 0), ("drop*", 1)])
async def test_only_a_selected_tool_waits_for_a_yes(desk, pattern, effects):
    desk.configure(policy=Policy(confirm=Selection((pattern,), destructive=False)))
    reply = await desk.leg(rounds=0)
    assert (len(desk.effects), "confirm" in reply.questions) == (effects, not effects)


async def test_a_listing_that_breaks_is_an_internal_error():
    async def broken(call):
        raise Refused("outcome_unknown", "The server hung up.")

    reply = await Guard().handle(Call("tools/list", "", {}), broken)
    assert reply == {"error": {"code": -32603, "message": "The server hung up."}}


def test_a_key_of_the_guards_own_is_warned_of_once_over_http(caplog):
    endpoints = endpoints_of(Guard())
    endpoints.serving_http()
    endpoints.serving_http()
    assert caplog.text.count("made its own key") == 1


def test_a_transport_must_say_how_it_forwards():
    with pytest.raises(NotImplementedError):
        Transport().forward(Call("tools/call", "book", {}))


async def serve(desk, extensions, **fields):
    call = Call("tools/call", "book", {"rounds": 0, "idempotency_key": "k"}, principal="alice", **fields)
    config = endpoints_of(desk.a).for_functions.config
    return Reply(await leg.serve(config, extensions, call, FunctionTransport(desk.handler)))


async def test_an_extension_changes_nothing_by_default(desk):
    assert ((await serve(desk, [Extension()])).text, len(desk.effects)) == ("effect 0", 1)


async def test_an_extension_that_fails_after_the_handler_does_not_free_the_key(desk):
    class Failing(Extension):
        async def around_leg(self, leg, proceed):
            await proceed()
            raise LookupError

    with pytest.raises(LookupError):
        await serve(desk, [Failing()])
    assert ((await serve(desk, []))["error"]["code"], len(desk.effects)) == (-32603, 1)


@pytest.mark.parametrize("answers", [YES, NO])
async def test_an_answer_to_an_extension_that_is_missing_runs_no_handler(desk, answers):
    desk.configure(policy=Policy(confirm=True))
    token = await desk.token(rounds=0, idempotency_key="k")
    with pytest.raises(RuntimeError, match="No extension"):
        await serve(desk, [], token=token, answers=answers)
    assert desk.calls == []


@pytest.mark.parametrize(("needed", "reason", "effects"), [("sampling", "outcome_unknown", 0), ("extensions", None, 1)])
async def test_an_answer_works_again_only_if_its_rejection_was_not_for_a_question(desk, needed, reason, effects):
    async def rejects(call):
        return {"error": {"code": -32021, "message": "Declare it.", "data": {"requiredCapabilities": {needed: {}}}}}

    token = await desk.token()
    await desk.leg(token, CINDER, handler=rejects)
    assert ((await desk.leg(token, CINDER)).reason, len(desk.effects)) == (reason, effects)


async def test_an_answer_whose_claim_cannot_be_given_back_is_in_progress(desk):
    async def unreachable(call):
        desk.b.link.down = True
        raise NotRun

    desk.configure(policy=Policy(rerun_after_crash=True))
    reply = await desk.leg(await desk.token(), CINDER, handler=unreachable)
    assert (reply.reason, "may have recorded the answer" in reply.text) == ("in_progress", True)


async def as_an_older_task(guard, result=None, **fields):
    async def handler(call):
        return {"result": result or {"task": {"taskId": "T"}}}

    fields = {"protocol_version": "2025-11-25", "wants_task": True, "capabilities": {}} | fields
    return Reply(await guard.handle(Call("tools/call", "book", {}, **fields), handler))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"policy": Policy(confirm=True)}, "declined"),
        ({"policy": Policy(confirm=True, relay=True)}, "needs_confirmation"),
        ({"authorize": lambda call: False}, "forbidden"),
    ],
)
async def test_any_refusal_of_a_call_that_asked_for_an_older_task_is_an_error(options, reason):
    refused = await as_an_older_task(Guard(**options))
    assert (refused["error"]["code"], refused.reason) == (-31000, reason)


async def test_the_error_in_place_of_an_older_task_keeps_its_code():
    refused = await as_an_older_task(Guard(policy=Policy(confirm=True, relay=True)))
    assert refused["error"]["data"]["mrtr-state/confirmation-code"] in refused.text


async def test_a_server_that_ignores_the_wish_for_a_task_keeps_its_own_failure():
    failure = {"content": [], "isError": True, "_meta": {}}
    assert (await as_an_older_task(Guard(), failure)).result == failure


@pytest.mark.parametrize("fields", [{"wants_task": False}, {"protocol_version": "2026-07-28"}])
async def test_the_refusal_of_any_other_call_is_a_result(fields):
    assert (await as_an_older_task(Guard(authorize=lambda call: False), **fields)).result["isError"]


@pytest.mark.parametrize(
    ("notifications", "capabilities", "tasks", "is_rejected"),
    [
        ({"taskIds": ["T"]}, {}, True, True),
        ({"taskIds": ["T"]}, {"extensions": {"com.example/other": {}}}, True, True),
        ({"taskIds": ["T"]}, {"extensions": {"io.modelcontextprotocol/tasks": {}}}, True, False),
        ({"taskIds": ["T"]}, {}, False, False),
        ({"taskIds": []}, {}, True, False),
        ({"toolsListChanged": True}, {}, True, False),
    ],
)
def test_a_subscription_to_guarded_tasks_needs_the_extension(notifications, capabilities, tasks, is_rejected):
    body, _ = request("subscriptions/listen", {"notifications": notifications}, None, capabilities)
    rejection = endpoints_of(Guard(tasks=tasks)).for_the_wire().rejection(body["method"], body["params"])
    assert rejection == (UNDECLARED if is_rejected else None)
