"""The same call again, with no key."""

import asyncio

import pytest

from mrtr_state import Call, NoEffect, Policy
from mrtr_state.core.transport import Transport
from tests.desk import CINDER, nested, says
from tests.unit.gate.calls import MUTE, NO, YES, code_of, message


@pytest.fixture(autouse=True)
def window(desk):
    desk.configure(policy=Policy(repeat_window=60))


async def repeat_after(seconds, desk):
    await desk.leg(rounds=0)
    await asyncio.sleep(seconds)
    return await desk.leg(rounds=0, on=desk.b)


async def test_a_repeat_is_asked(desk):
    asked = await repeat_after(12, desk)
    assert message(asked).startswith("The same call already ran 12 seconds ago.")


async def test_a_no_to_a_repeat_brings_the_earlier_reply(desk):
    asked = await repeat_after(12, desk)
    refused = await desk.leg(asked.token, NO, rounds=0)
    assert (refused.reason, refused.result["isError"]) == ("repeated", True)
    assert refused.result["content"][-1]["text"] == "effect 0"
    assert len(desk.effects) == 1


async def test_a_yes_runs_it_once_more(desk):
    asked = await repeat_after(50, desk)
    assert [(await desk.leg(asked.token, YES, rounds=0)).text for _ in range(2)] == ["effect 1"] * 2


async def test_a_yes_opens_a_new_window(desk):
    asked = await repeat_after(50, desk)
    await desk.leg(asked.token, YES, rounds=0)
    await asyncio.sleep(50)
    assert await desk.token(rounds=0)
    await asyncio.sleep(11)
    assert (await desk.leg(rounds=0)).text == "effect 2"


@pytest.mark.parametrize(
    "other",
    [{"more": 1}, {"idempotency_key": "k"}, {"call": {"principal": "bob"}}]
    + [{"call": {"tool": {"annotations": {hint: True}}}} for hint in ("readOnlyHint", "idempotentHint")],
)
async def test_what_is_no_repeat_runs(desk, other):
    assert [(await desk.leg(rounds=0, **each)).text for each in ({}, other)] == ["effect 0", "effect 1"]


async def test_of_many_at_once_only_one_runs_unasked(desk):
    replies = await asyncio.gather(*(desk.leg(rounds=0, seconds=15, on=on) for on in [desk.a, desk.b] * 10))
    assert (len(desk.effects), sum("already ran" in message(reply) for reply in replies if reply.token)) == (1, 19)


async def test_a_call_that_only_the_window_guards_has_no_limit_of_time(desk):
    first = asyncio.create_task(desk.leg(rounds=0, seconds=2000))
    await asyncio.sleep(1500)
    assert ((await desk.leg(rounds=0, seconds=2000)).reason, (await first).text) == ("in_progress", "effect 0")


@pytest.mark.parametrize("confirm", [False, True])
@pytest.mark.parametrize("pause", [0, 100])
async def test_of_two_open_dialogs_the_second_yes_is_asked_as_a_repeat(desk, confirm, pause):
    await desk.leg(rounds=0)
    desk.configure(policy=Policy(repeat_window=60, confirm=confirm and (lambda call: "Pay?")))
    one, two = await desk.leg(rounds=0), await desk.leg(rounds=0)
    assert (await desk.leg(one.token, YES, rounds=0)).text == "effect 1"
    await asyncio.sleep(pause)
    again = await desk.leg(two.token, YES, rounds=0)
    assert ("already ran" in message(again), message(again).endswith("Pay?"), len(desk.effects)) == (True, confirm, 2)
    assert (await desk.leg(again.token, YES, rounds=0)).text == "effect 2"


async def test_two_first_confirmations_of_one_call_run_it_once(desk):
    desk.configure(policy=Policy(repeat_window=60, confirm=True))
    tokens = [await desk.token(rounds=0) for _ in range(2)]
    await asyncio.gather(*(desk.leg(token, YES, rounds=0) for token in tokens))
    assert (len(desk.effects), (await desk.leg(rounds=0, call=MUTE)).reason) == (1, "declined")


@pytest.mark.parametrize("fate", ["error", "exception", "cancelled", "died"])
async def test_after_a_call_that_did_not_end_well_it_may_have_run(desk, fate):
    async def fails(call):
        if fate == "exception":
            raise KeyError
        return says("It broke.", isError=True)

    if fate == "died":
        await desk.crash(rounds=0, seconds=9)
        await asyncio.sleep(80)  # Its lease is 30.
    else:
        leg = desk.leg(rounds=0, seconds=9, handler=None if fate == "cancelled" else fails)
        await asyncio.gather(asyncio.wait_for(leg, 1), return_exceptions=True)
    assert "may have run" in message(await desk.leg(rounds=0, seconds=9))
    await asyncio.sleep(60)
    assert (await desk.leg(rounds=0, seconds=9)).text.startswith("effect")


async def test_a_call_without_effect_leaves_the_window_as_it_was(desk):
    async def nothing(call):
        raise NoEffect

    await desk.leg(rounds=0, handler=nothing)
    assert (await desk.leg(rounds=0)).text == "effect 0"
    await asyncio.sleep(30)
    await desk.leg(await desk.token(rounds=0), YES, rounds=0, handler=nothing)
    assert "ran 30 seconds ago" in message(await desk.leg(rounds=0))


async def test_a_flow_that_asks_counts_from_the_leg_that_ends_it(desk):
    first, second = await desk.leg(), await desk.leg()
    await desk.leg(second.token, CINDER)
    assert [list(reply.questions) for reply in (first, second, await desk.leg())] == [["room"], ["room"], ["confirm"]]


async def test_a_repeat_is_relayed_with_the_earlier_reply(desk):
    await desk.leg(rounds=0, call=MUTE)
    one, two = await desk.leg(rounds=0, call=MUTE), await desk.leg(rounds=0, call=MUTE)
    assert (one.reason, one.result["content"][-1]["text"]) == ("needs_confirmation", "effect 0")
    assert (await desk.leg(rounds=0, call=MUTE, confirmation_code=code_of(one))).text == "effect 1"
    again = await desk.leg(rounds=0, call=MUTE, confirmation_code=code_of(two))
    assert (again.reason, code_of(again) != code_of(two), len(desk.effects)) == ("needs_confirmation", True, 2)


async def repeat_of(text, desk, call):
    async def handler(call):
        return says(text)

    await desk.leg(call=call, handler=handler)
    return await desk.leg(call=call, handler=handler)


async def test_an_anonymous_http_caller_never_gets_the_earlier_reply(desk):
    again = await repeat_of("SECRET", desk, MUTE | {"principal": None, "headers": {"host": "desk"}})
    assert "already ran" in again.text
    assert "SECRET" not in str(again)


async def test_a_huge_earlier_reply_is_not_kept(desk):
    again = await repeat_of("SECRET" * 200_000, desk, MUTE)
    assert "already ran" in again.text
    assert "SECRET" not in str(again)


async def test_the_window_is_skipped_for_credentials_without_a_principal(desk, caplog):
    for _ in range(2):
        await desk.leg(rounds=0, call={"principal": None, "headers": {"cookie": "a"}})
    assert (len(desk.effects), "window is skipped" in caplog.text) == (2, True)


async def test_in_doubt_the_window_refuses(desk):
    assert (await desk.leg(deep=nested(200))).reason == "too_large"
    desk.a.link.faults[:] = ["lost reply"]
    assert ((await desk.leg(rounds=0)).reason, desk.calls) == ("store_unavailable", [])
    assert (await desk.leg(rounds=0)).text == "effect 0"
    assert "may have run" in message(await desk.leg(rounds=0, on=desk.worker(keys="33" * 32)))


async def test_a_window_that_never_stops_changing_hands_is_in_progress(desk, monkeypatch):
    async def always_loses(*args, **kwargs):
        return None

    monkeypatch.setattr(desk, "swap", always_loses)
    assert ((await desk.leg(rounds=0)).reason, desk.calls) == ("in_progress", [])


async def test_of_two_flows_that_were_open_together_the_second_gives_way(desk):
    tokens = [await desk.token() for _ in range(2)]
    assert ([(await desk.leg(token, CINDER)).reason for token in tokens], desk.effects) == (
        [None, "repeated"],
        ["cinder"],
    )
    assert (await desk.leg((await desk.leg(await desk.token(), YES)).token, CINDER)).text == "effect 1"


async def test_a_flow_that_ends_in_bad_answers_may_have_run(desk):
    reply = await desk.leg()
    while reply.token:
        reply = await desk.leg(reply.token, {})
    assert "may have run" in message(await desk.leg())


async def test_a_spent_code_says_what_became_of_its_call(desk):
    async def fails(call):
        return {"error": {"code": 1, "message": "It broke."}}

    await desk.leg(call=MUTE, handler=fails)
    code = code_of(await desk.leg(call=MUTE))
    spent = [await desk.leg(call=MUTE, handler=fails, confirmation_code=code) for _ in range(2)][1]
    assert ("may have run" in spent.text, "It broke." in str(spent), "no-effect" in str(spent)) == (True, True, False)


@pytest.fixture
def failing_lookup(monkeypatch):
    monkeypatch.setattr(Transport, "tool", lambda self, call: 1 / 0)


async def test_a_tool_that_cannot_be_looked_up_is_gated(desk, failing_lookup):
    await desk.leg(rounds=0, confirmation_code="ABC")
    assert (await desk.leg(rounds=0, confirmation_code="ABC")).token
    assert len(desk.calls) == 1


async def test_a_tool_that_cannot_be_looked_up_keeps_an_argument_that_may_be_its_own(desk, failing_lookup):
    await desk.leg(rounds=0, confirmation_code="ABC")
    assert [call.arguments["confirmation_code"] for call in desk.calls] == ["ABC"]


async def test_without_a_gate_a_failed_lookup_fails_a_keyed_call(desk, failing_lookup):
    with pytest.raises(ZeroDivisionError):
        await desk.leg(idempotency_key="k", on=desk.worker(policy=Policy()))


async def test_a_key_that_has_been_forgotten_is_no_repeat(desk):
    desk.configure(policy=Policy(repeat_window=600, retain=60))
    await desk.leg(rounds=0, idempotency_key="k")
    await asyncio.sleep(61)
    assert (await desk.leg(rounds=0, idempotency_key="k")).text == "effect 1"


@pytest.mark.parametrize("call", [{"headers": {"host": "desk"}}, {"principal": None}])
async def test_a_caller_who_cannot_be_just_anyone_gets_the_earlier_reply(desk, call):
    assert (await repeat_of("Yours.", desk, MUTE | call)).result["content"][-1]["text"] == "Yours."


async def test_an_anonymous_http_caller_gets_no_reply_that_was_kept_for_a_local_one(desk):
    await desk.leg(rounds=0, call={"principal": None})
    again = await desk.leg(rounds=0, call=MUTE | {"principal": None, "headers": {"host": "desk"}})
    assert (again.reason, "effect 0" in str(again)) == ("needs_confirmation", False)


async def test_a_confirmation_waits_for_the_same_call_to_end(desk):
    desk.configure(policy=Policy(repeat_window=60, confirm=True))
    running = asyncio.create_task(desk.leg(await desk.token(rounds=0, seconds=5), YES, rounds=0, seconds=5))
    await asyncio.sleep(1)
    assert "already ran" in message(await desk.leg(rounds=0, seconds=5))
    await running


async def test_a_yes_is_asked_again_however_long_ago_the_same_call_ran_meanwhile(desk):
    desk.configure(policy=Policy(repeat_window=60, confirm=True))
    first, second = await desk.token(rounds=0), await desk.token(rounds=0)
    await desk.leg(first, YES, rounds=0)
    await asyncio.sleep(100)
    assert ("already ran" in message(await desk.leg(second, YES, rounds=0)), len(desk.effects)) == (True, 1)


async def test_a_window_never_lets_a_model_relay_a_confirmation(desk):
    desk.configure(policy=Policy(repeat_window=60, confirm=True))
    assert ((await desk.leg(rounds=0, call=MUTE)).reason, desk.calls) == ("declined", [])


async def test_a_no_to_a_repeat_says_when_the_call_ran(desk):
    asked = await repeat_after(12, desk)
    assert "already ran 12 seconds ago" in (await desk.leg(asked.token, NO, rounds=0)).text


async def test_a_no_to_a_repeat_does_not_wait_for_the_same_call(desk):
    await desk.leg(rounds=0, seconds=100)
    first, second = await desk.token(rounds=0, seconds=100), await desk.token(rounds=0, seconds=100)
    running = asyncio.create_task(desk.leg(first, YES, rounds=0, seconds=100))
    await asyncio.sleep(1)
    assert (await asyncio.wait_for(desk.leg(second, NO, rounds=0, seconds=100), 1)).reason == "repeated"
    await running


async def test_a_window_that_may_be_rolled_back_lets_a_yes_pass(desk):
    await desk.leg(rounds=0)
    desk.restore(desk.snapshot())
    assert (await desk.leg(await desk.token(rounds=0), YES, rounds=0)).text == "effect 1"


async def test_a_hand_written_leg_that_takes_an_answer_and_asks_again_counts(desk):
    await desk.leg(await desk.token(rounds=2), CINDER, rounds=2)
    assert list((await desk.leg(rounds=2)).questions) == ["confirm"]


async def test_a_spent_code_says_that_its_call_ran(desk):
    await desk.leg(rounds=0, call=MUTE)
    code = code_of(await desk.leg(rounds=0, call=MUTE))
    await desk.leg(rounds=0, call=MUTE, confirmation_code=code)
    assert "this code ran." in (await desk.leg(rounds=0, call=MUTE, confirmation_code=code)).text


@pytest.mark.parametrize("own", [{}, {"confirmation_code": {"type": "integer"}}])
async def test_the_listing_keeps_a_tools_own_arguments(desk, own):
    schema = {"type": "object", "properties": {"room": {"type": "string"}} | own, "required": ["room"]}

    async def handler(call):
        return {"result": {"tools": [{"name": "book", "inputSchema": schema}]}}

    (tool,) = (await desk.a.handle(Call("tools/list", "", {}), handler))["result"]["tools"]
    listed = tool["inputSchema"]
    assert (listed["properties"] | schema["properties"], listed["required"]) == (listed["properties"], ["room"])
