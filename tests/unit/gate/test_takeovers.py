"""The repeat window, when a flow goes on on another worker."""

import asyncio

from mrtr_state import Flow, Policy, interactive
from tests.desk import CINDER, says
from tests.unit.gate.calls import NO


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
