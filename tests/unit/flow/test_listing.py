"""What a record tells the operator, and for how long."""

import asyncio
from datetime import datetime

import pytest

from mrtr_state import Flow, Policy
from mrtr_state.core.protocol import NotRun
from tests.desk import CINDER, OTHER_KEY, says
from tests.unit.flow.order import DAY, DIES_AFTER, answers


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "k"}])
async def test_a_flow_is_listed_with_the_time_of_its_first_leg(desk, clock, key):
    began, token = clock.wall(), await desk.token(rounds=2, **key)
    for _ in range(2):
        assert [datetime.fromisoformat(each["began"]).timestamp() for each in await desk.listing()] == [began]
        await asyncio.sleep(100)
        token = (await desk.leg(token, CINDER, rounds=2, **key)).token
    assert [datetime.fromisoformat(each["began"]).timestamp() for each in await desk.listing()] == [began]


async def test_a_flow_without_a_key_has_its_label_on_each_leg(desk):
    desk.configure(policy=Policy(label=lambda call: "Order 7"))
    token = await desk.token()
    labels = [each["label"] for each in await desk.listing()]
    await desk.leg(token, CINDER)
    assert labels + [each["label"] for each in await desk.listing()] == ["Order 7"] * 2


async def test_a_resources_uri_is_not_listed(desk):
    await desk.leg(call={"method": "resources/read", "name": "patients://secret"})
    assert [each["name"] for each in await desk.listing()] == ["resources/read"]


async def test_two_credentials_are_listed_as_two_principals(desk):
    for credential in ("secret 1", "secret 2"):
        await desk.leg(call={"principal": credential, "headers": {"x-api-key": credential}})
    principals = {each["principal"] for each in await desk.listing()}
    assert (len(principals), "secret" in str(principals)) == (2, False)


async def test_a_repeat_window_is_not_listed(desk):
    desk.configure(policy=Policy(repeat_window=60))
    await desk.crash(rounds=0, seconds=9)
    assert await desk.listing() == []


async def test_an_unreadable_record_is_listed_as_stuck(desk):
    await desk.leg()
    (record,) = await desk.listing(on=desk.worker(keys=OTHER_KEY))
    assert (record["phase"], record["stuck"]) == ("unreadable", True)


async def test_a_dead_once_stays_listed_past_retain(desk):
    await desk.crash_in(desk.b, desk.b.once("k", lambda: asyncio.sleep(9)))
    await asyncio.sleep(2 * DAY)
    assert [(each["name"], each["stuck"]) for each in await desk.listing()] == [("once", True)]


async def test_a_handler_that_passes_an_unknown_outcome_on_stays_listed_past_retain(desk):
    async def handler(call):
        return says("It timed out.", isError=True, _meta={"mrtr-state/reason": "outcome_unknown"})

    await desk.leg(handler=handler, idempotency_key="k")
    await asyncio.sleep(2 * DAY)
    assert [(each["phase"], each["stuck"]) for each in await desk.listing()] == [("unknown", True)]


async def test_a_flow_that_waits_for_an_answer_shows_its_steps(order):
    async def checkout(flow: Flow):
        await flow.step("hold", order.act, "hold")
        await flow.confirm("sure", "Sure?")

    order.use(checkout)
    await order.send()
    assert (await order.show())["steps"] == {"hold": "finished"}


async def not_reached(call):
    raise NotRun


async def test_a_doubt_stays_listed_when_the_answer_beside_it_is_turned_away(order):
    async def checkout(flow: Flow):
        await flow.confirm("sure", f"Pay? You have paid {len(order.effects)} times.")
        await flow.ensure("pay", order.act, "pay")

    order.use(checkout)
    order.goes_wrong(pay=TimeoutError())
    await order.answer(await order.send())
    asked_again = await order.send()
    with pytest.raises(NotRun):
        await order.send(asked_again.token, answers(asked_again, True), handler=not_reached)
    record = await order.show()
    assert (record["phase"], record["stuck"]) == ("open", True)


async def test_an_answer_that_is_turned_away_lists_no_flow_without_a_doubt(desk):
    with pytest.raises(NotRun):
        await desk.leg(await desk.token(), CINDER, handler=not_reached)
    assert [(each["phase"], each["stuck"]) for each in await desk.listing()] == [("open", False)]


async def test_a_takeover_that_dies_at_once_keeps_the_count_of_undos(order):
    order.goes_wrong(pay=DIES_AFTER)
    await order.crash()
    await order.desk.crash(**order.leg | {"handler": lambda call: asyncio.sleep(9)})
    assert (await order.show())["undos"] == 2


async def test_a_record_that_is_resolved_keeps_its_steps(order):
    order.goes_wrong(book=DIES_AFTER)
    await order.crash()
    await order.resolve()
    assert (await order.show())["steps"] == {"hold": "finished", "book": "in doubt"}


async def test_a_record_that_is_resolved_keeps_no_answers_or_results(order):
    order.goes_wrong(book=DIES_AFTER)
    await order.crash()
    await order.resolve()
    records, flow = order.record
    record = (await records.read(flow)).record
    assert (record.checkpoint.state, record.answers, record.continuation) == (None, None, None)


async def test_free_refuses_a_flow_whose_earlier_leg_ran_a_step(order):
    async def checkout(flow: Flow):
        await flow.step("hold", order.act, "hold")
        await flow.confirm("sure", "Sure?")

    order.use(checkout, resume=False)
    question = await order.send()
    order.leg["handler"] = lambda call: asyncio.sleep(9)
    await order.crash(question.token, answers(question, True))
    with pytest.raises(ValueError, match="A step of an earlier leg has finished"):
        await order.free()


async def test_a_record_that_may_be_rolled_back_names_no_steps_to_the_caller(order):
    """More may have finished than it knows of."""
    order.goes_wrong(book=DIES_AFTER)
    await order.crash()
    order.desk.restore(order.desk.snapshot())
    reply = await order.send()
    assert (reply.reason, "Steps that finished" in reply.text) == ("outcome_unknown", False)
