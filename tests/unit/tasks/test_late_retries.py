"""A retry that comes after the queue and the guard have both forgotten the task."""

import asyncio

import pytest

from tests.desk import asks
from tests.unit.core.handlers import returning
from tests.unit.flow.order import DAY


async def retry_after(queue, days):
    await asyncio.sleep(days * DAY)
    queue.accounts.clear()
    return await queue.call()


@pytest.mark.parametrize("days", [2, 29])
async def test_a_crash_that_nobody_has_noticed_keeps_the_key_shut(queue, office, days):
    await queue.call()
    await queue.crash()
    assert ((await retry_after(queue, days)).reason, office.made) == ("outcome_unknown", 1)
    assert [each["record"] for each in await queue.stuck()] == [queue.key.hex()]


@pytest.mark.parametrize("status", ["working", "cancelled"])
@pytest.mark.parametrize("request_", ["poll", "call"])
async def test_a_request_that_does_not_notice_it_takes_no_time_from_the_key(queue, office, request_, status):
    await queue.call()
    await queue.crash()
    await asyncio.sleep(DAY / 2)
    queue.accounts[queue.latest]["status"] = status
    await getattr(queue, request_)()
    assert ((await retry_after(queue, 29)).reason, office.made) == ("outcome_unknown", 1)


@pytest.mark.parametrize("days", [0.5, 2])
async def test_a_run_that_was_settled_meanwhile_repeats_no_step(queue, days):
    await queue.call()
    await queue.crash()
    await asyncio.sleep(days * DAY)
    await queue.settle(queue.run_key())
    await retry_after(queue, 2)
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


async def test_a_task_that_seemed_gone_for_a_moment_keeps_its_key(queue, office):
    await queue.call()
    await queue.run(handler=returning(asks()))
    account = queue.accounts.pop(queue.latest)
    await queue.poll()
    queue.accounts[queue.latest] = account
    await queue.call()
    assert ((await retry_after(queue, 29)).reason, office.made) == ("outcome_unknown", 1)


async def test_a_key_whose_task_is_gone_keeps_its_longer_time(queue, office):
    await queue.call()
    await retry_after(queue, 0.5)
    assert ((await retry_after(queue, 33)).reason, office.made) == ("outcome_unknown", 1)


async def test_a_key_whose_result_was_seen_is_forgotten_after_retain(queue, office):
    queue.stalls = False
    await queue.call()
    queue.end(await queue.run())
    await queue.poll()
    assert ((await retry_after(queue, 1.01)).result["taskId"], office.made) == ("T2", 2)


async def test_a_key_that_nobody_asks_for_is_forgotten_in_the_end(queue, office):
    await queue.call()
    assert ((await retry_after(queue, 34)).result["taskId"], office.made) == ("T2", 2)
