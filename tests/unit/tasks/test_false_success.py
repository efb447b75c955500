"""If one delivery of a run returns and another raises, FastMCP can show the exception's text as a success."""

import pytest

from mrtr_state import NoEffect
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Closure
from mrtr_state.core.protocol import limits
from tests.desk import CINDER, asks, says
from tests.unit.tasks.test_doubt import Queue

MIXED_UP = says('"Internal server error"')


@pytest.fixture
def queue(office):
    return Queue(office)


async def raises(call):
    raise ValueError


async def declines(call):
    raise NoEffect("Sold out.")


async def final(queue):
    account = (await queue.poll()).result
    return account["status"], account.get("result", {}).get("isError"), "error" in account


@pytest.mark.parametrize("key", ["k", None])
@pytest.mark.parametrize(
    ("handler", "shown"), [(raises, ("failed", None, True)), (declines, ("completed", True, False))]
)
async def test_a_poll_shows_the_failure_of_the_run(queue, key, handler, shown):
    await queue.call(key)
    await queue.run(handler=handler)
    queue.end(MIXED_UP)
    assert [await final(queue), await final(queue)] == [shown] * 2


async def test_a_key_keeps_the_failure_of_the_run(queue):
    await queue.call()
    await queue.run(handler=declines)
    queue.end(MIXED_UP)
    replies = [await queue.call(), await queue.call()]
    assert [(each.text, each.result["isError"]) for each in replies] == [("Sold out.", True)] * 2


async def test_the_latest_run_counts(queue):
    async def asks_once(call):
        return await raises(call) if call.answers else asks()

    await queue.call()
    question = await queue.run(handler=asks_once)
    await queue.run(2, question.token, CINDER, handler=asks_once)
    queue.end(MIXED_UP)
    assert await final(queue) == ("failed", None, True)


async def test_a_run_that_was_stopped_stays_in_doubt(queue):
    await queue.die_in_a_step()
    queue.end(MIXED_UP)
    assert "outcome_unknown" in str((await queue.poll()).result["result"])


async def test_a_run_that_was_resolved_does_not_become_a_success(queue):
    await queue.call(None)
    await queue.crash()
    await operator.resolve(queue.records, queue.run_key(), Closure("olga", "Paid."), queue.tasks.ledger.now())
    queue.end(MIXED_UP)
    assert await final(queue) == ("completed", True, False)


async def test_a_success_that_is_too_large_to_record_is_shown(queue):
    async def exports(call):
        return says("x" * limits.REPLY_BYTES)

    await queue.call()
    queue.end(reply := await queue.run(handler=exports))
    assert (await queue.poll()).result["result"] == reply.result


async def test_a_success_that_cannot_be_checked_is_not_shown(desk, queue):
    await queue.call()
    await queue.run(handler=raises)
    queue.end(MIXED_UP)
    desk.a.link.faults[:] = [None, "lost request"]  # The task's record is read, and its run's is not.
    assert (await queue.poll()).reason == "in_progress"
