"""A step's checkpoint and the last write of its leg, when the store fails or the claim is lost."""

import asyncio

import pytest

from mrtr_state import Flow, NoEffect
from tests.desk import asks, says
from tests.unit.flow.order import DIES_AFTER, answers
from tests.unit.flow.refund import Refund


async def test_a_checkpoint_whose_first_write_is_lost_is_written_before_its_step(order):
    worker = order.desk.worker()
    worker.link.faults[:] = [None, "lost request"]

    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")

    order.use(checkout)
    order.goes_wrong(pay=DIES_AFTER)
    await order.desk.crash(on=worker, **order.leg)
    await asyncio.sleep(31)
    assert ("Step in doubt: 'pay'" in (await order.send()).text, order.effects) == (True, ["pay"])


@pytest.fixture
def overtaken(order):
    """To await in a handler. The first time, its worker is cut off while another one takes the flow over."""
    is_due = [True]

    async def overtaken():
        if not is_due:
            return False
        is_due.clear()
        await asyncio.sleep(1)
        order.desk.a.link.down = True
        await asyncio.sleep(40)
        await order.send(on=order.desk.b)
        order.desk.a.link.down = False
        return True

    return overtaken


async def test_a_worker_that_fails_after_its_successor_succeeded_reports_no_failure(order, overtaken):
    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")
        if await overtaken():
            raise LookupError("The room is taken")
        return "Ordered."

    order.use(checkout)
    assert ((await order.send()).reason, order.effects) == ("in_progress", ["pay"])


async def test_a_worker_that_succeeds_after_its_successor_reports_that(order, overtaken):
    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")
        await overtaken()
        return "Ordered."

    order.use(checkout)
    assert ((await order.send()).text, order.effects) == ("Ordered.", ["pay"])


async def test_a_worker_that_asks_after_its_successor_sends_the_caller_there(order, overtaken):
    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")
        await overtaken()
        await flow.confirm("sure", "Sure?")

    order.use(checkout)
    assert (await order.send()).reason == "in_progress"


async def test_a_ruling_lets_the_code_outside_the_steps_run_once(desk):
    refund = await Refund(desk, "ensure", resume=False).crash()
    await refund.settle(rerun_handler=True)
    await desk.crash(**refund.leg | {"handler": lambda call: asyncio.sleep(9)})
    await asyncio.sleep(31)
    assert ((await refund.retry()).reason, refund.effects) == ("outcome_unknown", ["hold", "pay"])


@pytest.mark.parametrize("says_it_by", ["an exception", "a mark"])
async def test_a_wrappers_word_that_nothing_ran_frees_no_key_after_a_step(order, says_it_by):
    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")
        await flow.confirm("sure", "Sure?")

    async def wrapper(call):
        if says_it_by == "an exception":
            raise NoEffect
        return says("Not now.", isError=True, _meta={"mrtr-state/no-effect": True})

    order.use(checkout)
    question = await order.send()
    await order.send(question.token, answers(question, True), handler=wrapper)
    await order.send()
    assert order.effects == ["pay"]


async def test_a_rejection_after_a_step_gives_no_claim_back(order):
    async def checkout(flow: Flow):
        await flow.step("pay", order.act, "pay")

    async def wrapper(call):
        await order.raising(call)
        return {"error": {"code": -32022, "message": "Unsupported protocol version"}}

    order.use(checkout)
    for _ in range(2):
        await order.send(handler=wrapper)
    assert order.effects == ["pay"]


async def test_a_wrappers_word_that_nothing_ran_frees_no_key_in_the_leg_of_a_step(order):
    async def wrapper(call):
        await order.raising(call)
        raise NoEffect

    await order.send(handler=wrapper)
    await order.send()
    assert order.effects == ["hold", "book", "pay", "mail"]


async def test_a_wrapper_may_ask_after_a_flow_that_ran_no_step(order):
    async def checkout(flow: Flow):
        return "Nothing to do."

    async def wrapper(call):
        await order.raising(call)
        return asks()

    order.use(checkout)
    assert list((await order.send(handler=wrapper)).questions) == ["room"]
