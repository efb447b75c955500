"""A task whose handler raises, under a queue that may try again."""

import asyncio

import pytest

from mrtr_state import Flow, NoEffect, Policy
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Closure
from tests.desk import CINDER, says
from tests.unit.flow.order import DAY, DIES_BEFORE
from tests.unit.tasks.task_queue import Queue

UNDONE = ["hold", "book", "void", "release"]
FAILED = says("Failed.", isError=True)


@pytest.fixture
async def queue(queue):
    await queue.call()
    return queue


@pytest.fixture
def run(queue, order):
    def run(attempt=1, *, will_retry=False):
        return queue.run(handler=order.raising, attempt=attempt, will_retry=will_retry, has_steps=True)

    return run


@pytest.fixture
def checks(order):
    async def checks(flow: Flow):
        await flow.step("hold", order.act, "hold")
        flow.on_failure(flow.ensure, "release", order.act, "release")
        if order.mishaps["check"]:
            raise order.mishaps["check"].pop()
        return await flow.step("pay", order.act, "pay")

    order.use(checks)


async def test_the_queues_retry_goes_on_from_a_step_in_doubt(order, run):
    order.goes_wrong(pay=TimeoutError())
    assert isinstance(await run(will_retry=True), TimeoutError)
    assert ((await run(2)).text, order.effects) == ("Ordered.", ["hold", "book", "pay", "pay", "mail"])


async def test_the_log_calls_no_run_stuck_that_the_queue_will_retry(order, run, caplog):
    order.goes_wrong(pay=TimeoutError())
    await run(will_retry=True)
    assert "stuck" not in caplog.text


async def test_the_queues_retry_does_not_erase_a_doubt(order, queue, run):
    order.mishaps["book"] = [TimeoutError(), NoEffect()]
    await run(will_retry=True)
    assert (await run(2)).reason == "outcome_unknown"
    assert ([each["steps"]["book"] for each in await queue.stuck()], order.effects) == (["in doubt"], UNDONE[:2])


async def test_undos_wait_for_the_last_attempt(order, run, checks):
    order.mishaps["check"] = [ValueError(), ValueError()]
    await run(will_retry=True)
    assert order.effects == ["hold"]
    await run(2)
    assert order.effects == ["hold", "release"]


async def test_a_refusal_is_the_last_attempt(order, queue, run):
    order.goes_wrong(pay=NoEffect("Declined."))
    assert (await run(will_retry=True)).text.startswith("Declined.")
    assert (order.effects, await queue.stuck()) == (UNDONE, [])


async def test_the_queues_retry_does_not_take_a_failing_flow_forward(order, run, checks):
    order.goes_wrong(check=NoEffect("Closed."), release=DIES_BEFORE)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(will_retry=True), 1)
    await asyncio.sleep(31)
    assert ((await run(2)).text.startswith("Closed."), order.effects) == (True, ["hold", "release"])


async def test_an_undo_that_fails_goes_on_in_a_new_task(order, queue, run):
    order.goes_wrong(pay=NoEffect(), release=TimeoutError())
    queue.end(reply := await run())
    assert (reply.reason, [each["record"] for each in await queue.stuck()]) == (None, [queue.key.hex()])
    await queue.call()
    await run()
    assert (order.effects, await queue.stuck()) == ([*UNDONE, "release"], [])


async def test_a_poll_says_that_an_undo_is_left(order, queue, run, checks):
    order.goes_wrong(check=ValueError(), release=TimeoutError())
    await run()
    queue.end(FAILED)
    assert "Step in doubt: 'release'." in str(await queue.poll())


class TestADoubtOnTheLastAttempt:
    @pytest.fixture(autouse=True)
    async def timed_out(self, order, queue, run):
        order.goes_wrong(pay=TimeoutError())
        assert isinstance(await run(), TimeoutError)
        queue.end(FAILED)

    async def test_it_is_listed_once_under_its_key(self, queue):
        await queue.poll()
        assert [(each["record"], each["steps"]["pay"]) for each in await queue.stuck()] == [
            (queue.key.hex(), "in doubt")
        ]

    async def test_the_caller_hears_which_step_may_have_acted(self, queue):
        replies = [await queue.call(), await queue.call()]
        assert [(each.reason, each.text.count("Step 'pay' may have acted.")) for each in replies] == [(None, 1)] * 2

    async def test_a_second_delivery_does_not_say_it_twice(self, queue, run):
        queue.accounts[queue.latest] = {"taskId": queue.latest, "status": "failed", **await run()}
        assert (await queue.call()).text.count("may have acted") == 1

    async def test_its_key_makes_no_second_task_for_thirty_days(self, office, order, queue):
        await queue.poll()
        await asyncio.sleep(29 * DAY)
        await queue.call()
        assert (office.made, len(await queue.stuck()), order.effects) == (1, 1, ["hold", "book", "pay"])

    async def test_resolve_follows_the_run_to_its_key(self, queue):
        await operator.resolve(queue.records, queue.run_key(), Closure("olga", "Paid."), queue.tasks.ledger.now())
        assert ((await queue.call()).reason, await queue.stuck()) == ("already_done", [])


async def test_a_run_stays_listed_if_its_keys_record_is_lost(desk, order, queue, run):
    del desk.store._rows[queue.key.hex()]
    order.goes_wrong(pay=TimeoutError())
    await run()
    assert [each["record"] for each in await queue.stuck()] == [queue.run_key().hex()]


async def test_a_resolved_run_is_not_tried_again(order, queue, run):
    order.goes_wrong(pay=TimeoutError())
    await run(will_retry=True)
    await operator.resolve(queue.records, queue.run_key(), Closure("olga", "Paid."), queue.tasks.ledger.now())
    assert ((await run(2)).reason, order.effects) == ("already_done", ["hold", "book", "pay"])


async def test_a_stuck_task_shows_its_label(desk, office, order):
    desk.configure(policy=Policy(label=lambda call: call.arguments["number"]))
    await (queue := Queue(office)).call(number="A7")
    order.goes_wrong(pay=TimeoutError())
    await queue.run(handler=order.raising)
    assert [each["label"] for each in await queue.stuck()] == ["A7"]


async def test_an_answer_that_the_required_audit_did_not_take_can_be_sent_again(desk, office):
    failures = [OSError()]

    def hook(event):
        if event.kind == "answer" and failures:
            raise failures.pop()

    desk.configure(audit=hook, audit_required=True)
    await office.call()
    assert ((await office.ask("update", CINDER)).reason, office.heard) == ("store_unavailable", [])
    await office.ask("update", CINDER)
    assert office.heard == [CINDER]
