"""Two deliveries of a run share a place for their result in FastMCP's queue, which may then show either, or a mix."""

import asyncio

import pytest

from examples.rig.wire import Reply
from mrtr_state import Flow, NoEffect, Policy
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Closure
from mrtr_state.core.protocol import limits, outcomes
from mrtr_state.stores import MemoryStore
from tests.desk import CINDER, asks, says
from tests.unit.flow.order import DAY
from tests.unit.tasks.task_queue import Queue

MIXED_UP = says('"Internal server error"')
"""The text of one delivery's exception, under the other's status."""


async def raises(call):
    raise ValueError


async def declines(call):
    raise NoEffect("Sold out.")


async def books(call):
    return says("Booked.")


async def asks_and_raises(call):
    return await raises(call) if call.answers else asks()


async def polled(queue):
    return Reply({"result": (await queue.poll()).result["result"]})


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("handler", [raises, declines])
async def test_a_run_that_failed_is_not_shown_as_a_success(queue, key, handler):
    await queue.call(key)
    await queue.run(handler=handler)
    queue.end(MIXED_UP)
    assert [(await polled(queue)).reason for _ in range(2)] == ["outcome_unknown"] * 2


@pytest.mark.parametrize("handler", [raises, declines, asks_and_raises])
async def test_its_key_keeps_the_doubt_and_is_listed(queue, handler):
    await queue.call()
    await queue.run(handler=handler)
    queue.end(MIXED_UP)
    assert (await queue.call()).reason == "outcome_unknown"
    await asyncio.sleep(29 * DAY)
    assert (await queue.call()).reason == "outcome_unknown"
    assert [each["record"] for each in await queue.stuck()] == [queue.key.hex()]


async def test_the_latest_run_counts(queue):
    await queue.call()
    question = await queue.run(handler=asks_and_raises)
    await queue.run(2, question.token, CINDER, handler=asks_and_raises)
    queue.end(MIXED_UP)
    assert (await polled(queue)).reason == "outcome_unknown"


@pytest.mark.parametrize("noticed", [True, False])
async def test_a_success_is_in_doubt_if_the_store_has_rolled_back_to_its_question(desk, queue, noticed):
    await queue.call()
    question = await queue.run(handler=asks_and_raises)
    before = desk.snapshot()
    queue.end(await queue.run(2, question.token, CINDER, handler=books))
    desk.restore(before, noticed=noticed)
    assert (await polled(queue)).reason == "outcome_unknown"


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize("shown", [MIXED_UP, {"result": {"content": []}}], ids=["mixed up", "expired"])
async def test_a_run_that_only_asked_is_not_shown_as_a_success(queue, key, shown):
    await queue.call(key)
    await queue.run(handler=asks_and_raises)
    queue.end(shown)
    reply = await polled(queue)
    assert (reply.reason, "may have expired" in reply.text) == ("outcome_unknown", True)


async def test_a_run_that_is_alive_goes_on(queue):
    await queue.call()
    run = asyncio.create_task(queue.run())
    await asyncio.sleep(1)
    queue.end(MIXED_UP)
    assert (await queue.poll()).result == {"taskId": "T1", "status": "working", "ttlMs": 1000}
    queue.end(await run)
    assert (await queue.call()).text == "Booked."


async def test_a_run_that_the_time_limit_has_ended_can_be_settled(queue):
    await queue.call()
    await queue.crash()
    queue.end(MIXED_UP)
    reply = await polled(queue)
    assert (reply.reason, queue.key.hex() in reply.text) == ("outcome_unknown", True)
    await queue.settle()
    await queue.call()
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


async def test_a_run_that_was_resolved_does_not_become_a_success(queue):
    await queue.call(None)
    await queue.crash()
    await operator.resolve(queue.records, queue.run_key(), Closure("olga", "Paid."), queue.tasks.ledger.now())
    queue.end(MIXED_UP)
    assert (await polled(queue)).reason == "outcome_unknown"


@pytest.mark.parametrize("size", [300_000, limits.REPLY_BYTES], ids=["for the store", "for any record"])
async def test_a_success_that_is_too_large_is_shown(desk, office, size):
    async def exports(call):
        return says("x" * size)

    desk.store = MemoryStore(max_bytes=200_000, clock=desk.clock)
    await (queue := Queue(office)).call()
    queue.end(reply := await queue.run(handler=exports))
    assert await polled(queue) == reply


async def test_a_success_that_was_not_recorded_is_not_run_again(desk, office, order):
    async def pay() -> None:
        desk.b.link.down = True

    async def checkout(flow: Flow):
        await flow.step("pay", pay)
        return "Paid."

    desk.configure(policy=Policy(rerun_after_crash=True))
    order.use(checkout, resume=False)
    await (queue := Queue(office)).call()
    queue.end(await queue.run(handler=order.raising, on=desk.b))
    await asyncio.sleep(31)
    desk.b.link.down = False
    assert [(await polled(queue)).reason, (await queue.call()).reason, office.made] == ["outcome_unknown"] * 2 + [1]


@pytest.mark.parametrize("key", ["k", None])
async def test_the_doubt_names_the_record_that_is_listed(order, queue, key):
    order.goes_wrong(pay=TimeoutError())
    await queue.call(key)
    await queue.run(handler=order.raising)
    queue.end(MIXED_UP)
    texts = [(await polled(queue)).text for _ in range(2)]
    (listed,) = await queue.stuck()
    assert [listed["record"] in text for text in texts] == [True, True]


async def test_a_success_that_cannot_be_checked_is_not_shown(desk, queue):
    await queue.call()
    await queue.run(handler=raises)
    queue.end(MIXED_UP)
    desk.a.link.faults[:] = [None, "lost request"]  # The task's record is read, and its run's is not.
    assert (await queue.poll()).reason == "in_progress"


async def test_a_failure_of_the_queue_says_that_the_tool_had_finished(queue):
    await queue.call()
    await queue.run(handler=books)
    queue.accounts[queue.latest] |= {"status": "failed", **outcomes.error(-32603, "No connection.")}
    replies = [await queue.call(), await queue.call()]
    assert [each.text.count("may have taken effect") for each in replies] == [1, 1]


class TestAPausedWorkerThatWritesLast:
    @pytest.fixture
    def race(self, desk, office):
        desk.configure(policy=Policy(rerun_after_crash=True))
        queue = Queue(office)

        async def race(of_the_paused, of_its_successor):
            async def wakes_late(call):
                desk.b.link.down = True
                await asyncio.sleep(60)
                desk.b.link.down = False
                return await of_the_paused(call)

            await queue.call()
            paused = asyncio.create_task(queue.run(handler=wakes_late, on=desk.b))
            await asyncio.sleep(35)
            await queue.run(handler=of_its_successor)
            queue.end(await paused)
            return await polled(queue)

        return race

    async def test_it_does_not_say_that_nothing_ran(self, race):
        assert (await race(declines, books)).text == "Booked."

    async def test_its_success_is_not_replaced_by_a_word_that_nothing_ran(self, race):
        assert (await race(books, declines)).reason == "outcome_unknown"
