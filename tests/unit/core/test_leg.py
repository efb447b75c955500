"""What passes between a guard and its handler, and who may call."""

import asyncio
import contextvars

import pytest

from mrtr_state import Call, Guard, InvalidState, Policy, Refused
from tests.desk import CINDER, asks, nested, says
from tests.unit.core.handlers import returning


@pytest.mark.parametrize("state", [None, "", "plain", "\ud800 é"])
async def test_the_handler_gets_its_state_back_in_place_of_the_token(desk, state):
    handler = returning(asks(state=state), says("ok"))
    token = await desk.token(handler=handler)
    await desk.leg(token, CINDER, handler=handler)
    assert [(call.state, call.answers, call.token) for call in handler.calls] == [
        (None, None, None),
        (state, CINDER, None),
    ]


async def test_a_first_leg_drops_what_only_a_later_leg_may_carry(desk):
    assert (await desk.leg(None, CINDER, call={"state": "1"})).questions
    assert (desk.calls[0].answers, desk.calls[0].state, desk.effects) == (None, None, [])


async def test_a_question_without_requests_continues_with_its_state_alone(desk):
    handler = returning(asks({}, "later"), says("ok"))
    assert (await desk.leg(await desk.token(handler=handler), CINDER, handler=handler)).text == "ok"
    assert (handler.calls[1].state, handler.calls[1].answers) == ("later", None)


async def test_a_plain_call_passes_untouched_whatever_its_size(desk):
    reply = {"result": {"contents": ["x" * 2**21], "cacheScope": "public"}}
    assert await desk.leg(handler=returning(reply), deep=nested(500)) == reply
    assert await desk.leg("garbage", handler=returning(reply), call={"method": "tools/list"}) == reply
    assert desk.trips == 0


async def test_a_flow_takes_a_fixed_number_of_trips_to_the_store(desk, backend):
    await desk.leg(await desk.token(), CINDER)
    assert desk.trips == {"sealed": 3, "opaque": 4}[backend]


ALICE = {"call": {"principal": None, "headers": {"X-User": "alice"}}, "idempotency_key": "k"}


@pytest.fixture
def allowed(desk):
    """Whom the desk authorizes."""
    allowed = {"alice"}

    async def authorize(call):
        assert call.answers is None and call.token is None
        return call.principal in allowed

    desk.configure(authorize=authorize, principal=lambda call: call.headers["x-user"])
    return allowed


async def test_authorize_runs_on_every_leg(desk, allowed):
    token = await desk.token(**ALICE)
    allowed.clear()
    assert (await desk.leg(token, CINDER, **ALICE)).reason == "forbidden"
    assert (await desk.leg(**ALICE)).reason == "forbidden"
    assert desk.effects == []


async def test_authorize_runs_on_every_replay(desk, allowed):
    token = await desk.token(**ALICE)
    await desk.leg(token, CINDER, **ALICE)
    allowed.clear()
    assert (await desk.leg(token, CINDER, **ALICE)).reason == "forbidden"
    assert (await desk.leg(**ALICE)).reason == "forbidden"
    assert desk.effects == ["cinder"]


async def test_a_no_from_authorize_spends_nothing(desk, allowed):
    token = await desk.token(**ALICE)
    for _ in ("the leg", "its replay"):
        allowed.clear()
        await desk.leg(token, CINDER, **ALICE)
        await desk.leg(**ALICE)
        allowed.add("alice")
        assert (await desk.leg(token, CINDER, **ALICE)).text == "effect 0"


async def test_a_principal_must_be_text(desk):
    with pytest.raises(TypeError, match="string or None"):
        await desk.leg(on=desk.worker(principal=lambda call: 7))
    assert desk.calls == []


async def test_a_policy_is_picked_by_name_then_by_function(desk):
    desk.configure(policy=lambda call: Policy(require_key=call.name != "open"), policies={"book": Policy()})
    reasons = [(await desk.leg(call={"name": name})).reason for name in ("book", "open", "pay")]
    assert reasons == [None, None, "key_required"]
    assert (await desk.leg(call={"method": "resources/read"})).reason == "key_required"


@pytest.mark.parametrize("reply", [None, {"content": []}, {"result": {}, "error": {}}, {"result": []}])
async def test_a_handler_must_return_a_result_or_an_error(desk, reply):
    with pytest.raises(TypeError, match="must return"):
        await desk.leg(handler=returning(reply))


@pytest.mark.parametrize("error", [KeyError("bug"), TimeoutError(), InvalidState("its own")])
async def test_a_handlers_exception_is_replayed_as_an_error(desk, error):
    token, handler = await desk.token(), returning(error)
    with pytest.raises(type(error)):
        await desk.leg(token, CINDER, handler=handler)
    assert await desk.leg(token, CINDER, handler=handler) == {
        "error": {"code": -32603, "message": "Internal server error"}
    }
    assert len(handler.calls) == 1


async def test_a_handler_can_refuse(desk):
    token = await desk.token()
    assert (await desk.leg(token, CINDER, handler=returning(Refused("forbidden")))).reason == "forbidden"
    assert (await desk.leg(token, CINDER)).reason == "forbidden"


async def test_a_refusal_is_a_result_for_a_tool(desk):
    desk.configure(authorize=lambda call: False)
    tool = await desk.leg()
    assert (tool.result["isError"], tool.result["resultType"], tool.reason) == (True, "complete", "forbidden")


async def test_a_refusal_is_an_error_for_other_methods(desk):
    desk.configure(authorize=lambda call: False)
    tool = await desk.leg()
    prompt = await desk.leg(call={"method": "prompts/get"})
    assert prompt["error"] == {"code": -31000, "message": tool.text, "data": {"reason": "forbidden"}}


async def test_the_result_of_a_flow_is_not_to_be_cached(desk):
    options = {
        "call": {"method": "resources/read"},
        "handler": returning(asks(), says("", cacheScope="public", ttlMs=9)),
    }
    result = (await desk.leg(await desk.token(**options), CINDER, **options)).result
    assert (result["cacheScope"], result["ttlMs"]) == ("private", 0)


async def test_context_variables_reach_a_claimed_leg(desk):
    variable = contextvars.ContextVar("variable")
    variable.set("here")

    async def handler(call):
        return says(variable.get())

    assert (await desk.leg(await desk.token(), CINDER, handler=handler)).text == "here"


async def test_a_claimed_leg_outlives_its_caller(desk):
    token = await desk.token(seconds=5)
    for moment in (0.0005, 0.0015, 1):  # during the claim, and in the handler
        leg = asyncio.create_task(desk.leg(token, CINDER, seconds=5))
        await asyncio.sleep(moment)
        leg.cancel()
    assert (await desk.leg(token, CINDER, seconds=5)).text == "effect 0"
    assert desk.effects == ["cinder"]


async def test_the_guards_own_ending_of_a_first_leg_is_shaped_like_any_other(desk):
    assert (await desk.leg(handler=returning(Refused("forbidden")))).result["resultType"] == "complete"


async def test_other_methods_pass_untouched():
    async def handler(call):
        return {"result": {"token": call.token}}

    assert await Guard().handle(Call("ping", "", {}, token="x"), handler) == {"result": {"token": "x"}}
