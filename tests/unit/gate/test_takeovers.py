"""The repeat window, when a flow goes on on another worker."""

import asyncio

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, Policy, interactive
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.desk import CINDER, says
from tests.unit.gate.calls import NO, YES


async def test_a_leg_that_is_taken_over_from_a_checkpoint_finishes_despite_the_window(desk, play):
    @interactive(resume=True)
    async def book(flow: Flow):
        await flow.confirm("sure", "Sure?")
        await flow.step("hold", play.act, "hold")
        await asyncio.sleep(5)
        return await flow.step("pay", play.act, "pay")

    async def handler(call):
        return says(await book())

    desk.configure(policy=Policy(repeat_window=600))
    token, yes = await desk.token(handler=handler), {"sure": {"action": "accept", "content": {"sure": True}}}
    await desk.crash(token, yes, handler=handler)
    await asyncio.sleep(31)
    assert ((await desk.leg(token, yes, handler=handler)).text, play.effects) == ("did pay", ["hold", "pay"])


async def test_a_leg_that_may_be_rerun_is_no_repeat_of_itself(desk):
    desk.configure(policy=Policy(repeat_window=600, rerun_after_crash=True))
    token = await desk.token(seconds=5)
    await desk.crash(token, CINDER, seconds=5)
    await asyncio.sleep(31)
    assert ((await desk.leg(token, CINDER, seconds=5)).text, desk.effects) == ("effect 0", ["cinder"] * 2)


async def test_a_no_to_a_repeat_stands_on_a_worker_without_a_window(desk):
    desk.configure(policy=Policy(repeat_window=600))
    await desk.leg(rounds=0)
    token = await desk.token(rounds=0)
    reply = await desk.leg(token, NO, on=desk.worker(policy=Policy()), rounds=0)
    assert (reply.reason, len(desk.effects)) == ("repeated", 1)


@pytest.mark.parametrize("store_is_back", [True, False])
async def test_a_no_does_not_say_that_nothing_ran_once_a_successor_has(desk, store_is_back):
    keyed = {"idempotency_key": "k", "rounds": 0}

    async def declines_after_a_takeover(request):
        desk.a.link.down = True
        await asyncio.sleep(40)
        await desk.leg(await desk.token(on=desk.b, **keyed), YES, on=desk.b, **keyed)
        desk.a.link.down = not store_is_back
        return {"action": "decline"}

    desk.configure(policy=Policy(confirm=True, rerun_after_crash=True))
    transport = FunctionTransport(desk.handler)
    transport.send = declines_after_a_takeover
    call = Call("tools/call", "book", keyed, principal="alice", protocol_version="2025-11-25")
    reply = Reply(await endpoints_of(desk.a).for_functions.serve(call, transport))
    assert (reply.reason, len(desk.effects)) == ("in_progress", 1)


async def crash_at_the_window(desk, backend, token):
    """The leg has its claim. An opaque token takes one more trip to get there."""
    worker = desk.worker()
    worker.link.faults[:] = [None] * (2 if backend == "opaque" else 1) + ["hang"]
    await desk.crash(token, CINDER, on=worker)


@pytest.mark.parametrize("earlier_calls", [0, 1])
async def test_a_rerun_gives_way_to_the_same_call_of_another_flow(desk, backend, earlier_calls):
    desk.configure(policy=Policy(repeat_window=60, rerun_after_crash=True))
    for _ in range(earlier_calls):
        await desk.leg(await desk.token(), CINDER)
        await asyncio.sleep(61)
    token, other = await desk.token(), await desk.token()
    await crash_at_the_window(desk, backend, token)
    await desk.leg(other, CINDER)
    await asyncio.sleep(31)
    assert ((await desk.leg(token, CINDER)).reason, len(desk.effects)) == ("repeated", earlier_calls + 1)


async def test_a_rerun_follows_the_call_that_its_yes_knew_of(desk, backend):
    desk.configure(policy=Policy(repeat_window=600, rerun_after_crash=True))
    await desk.leg(await desk.token(), CINDER)
    token = (await desk.leg(await desk.token(), YES)).token
    await crash_at_the_window(desk, backend, token)
    await asyncio.sleep(31)
    assert (await desk.leg(token, CINDER)).text == "effect 1"


async def test_a_no_to_a_takeover_says_that_a_part_may_have_run(desk):
    keyed = {"idempotency_key": "k", "rounds": 0, "seconds": 5}
    await desk.crash(on=desk.worker(policy=Policy(rerun_after_crash=True)), **keyed)
    await asyncio.sleep(31)
    gated = desk.worker(policy=Policy(rerun_after_crash=True, confirm=True))
    refused = await desk.leg(await desk.token(on=gated, **keyed), NO, on=gated, **keyed)
    assert (refused.reason, "may have taken effect" in refused.text) == ("declined", True)
