"""A request that meets a leg which is still running."""

import asyncio

from tests.desk import BASALT, CINDER, unmarked

SLOW = {"seconds": 100}


async def many_duplicates(desk):
    token = await desk.token(seconds=10)
    legs = [desk.leg(token, CINDER, on=(desk.a, desk.b)[n % 2], seconds=10) for n in range(32)]
    return await asyncio.gather(*legs)


async def test_duplicates_wait_for_the_reply_of_the_one_that_runs(desk):
    replies = await many_duplicates(desk)
    assert [unmarked(reply) for reply in replies] == [unmarked(replies[0])] * 32
    assert sum(reply.replayed for reply in replies) == 31
    assert desk.effects == ["cinder"]


async def test_duplicates_on_one_worker_share_one_poll(desk):
    await many_duplicates(desk)
    assert desk.trips < 2 * 110 + 70


async def duplicates_of_a_slow_leg(desk, *moments):
    """The leg's own reply, then what a duplicate at each moment hears, with the seconds that it waited."""
    token = await desk.token(**SLOW)
    running = asyncio.create_task(desk.leg(token, CINDER, **SLOW))

    async def duplicate_at(moment):
        await asyncio.sleep(moment)
        reply = await desk.leg(token, CINDER, on=desk.a, **SLOW)
        return reply.reason, round(desk.clock() - moment)

    heard = await asyncio.gather(*map(duplicate_at, moments))
    return await running, heard


async def test_a_duplicate_gives_up_after_wait(desk):
    _, heard = await duplicates_of_a_slow_leg(desk, 1, 11)
    assert heard == [("in_progress", 20)] * 2
    assert desk.effects == ["cinder"]


async def test_the_lease_is_renewed_while_a_leg_runs(desk):
    reply, heard = await duplicates_of_a_slow_leg(desk, 65, 90)
    assert heard == [("in_progress", 20), (None, 10)]
    assert (reply.text, desk.effects) == ("effect 0", ["cinder"])


async def test_other_answers_do_not_wait_for_a_running_leg(desk, clock):
    token = await desk.token(**SLOW)
    running = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    assert ((await desk.leg(token, BASALT, **SLOW)).reason, round(clock())) == ("already_answered", 1)
    desk.a.link.faults = [None, "lost request"]
    assert (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason == "in_progress"
    await running


async def test_a_renewal_that_fails_is_tried_again(desk):
    token = await desk.token(**SLOW)
    leg = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    desk.b.link.faults = ["lost request"]
    await asyncio.sleep(60)
    assert (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason == "in_progress"
    await leg


async def test_duplicates_of_different_flows_each_get_their_own_reply_promptly(desk, clock):
    async def twice(seconds):
        token = await desk.token(seconds=seconds)
        first, again = await asyncio.gather(*(desk.leg(token, CINDER, seconds=seconds) for _ in range(2)))
        return first.text == again.text, clock() - seconds < min(seconds, 0.12)

    assert await asyncio.gather(twice(0.05), twice(19.5)) == [(True, True)] * 2


async def test_a_duplicate_waits_no_longer_than_wait_though_its_poll_hangs(desk, clock):
    desk.configure(wait=2)
    token = await desk.token(**SLOW)
    leg = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    desk.a.link.faults = [None, "hang"]
    assert ((await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason, round(clock())) == ("in_progress", 3)
    await leg


async def test_a_late_duplicate_goes_on_waiting_when_an_earlier_ones_poll_ends(desk):
    token = await desk.token(seconds=25)
    legs = []
    for _ in range(3):
        legs.append(asyncio.create_task(desk.leg(token, CINDER, seconds=25)))
        await asyncio.sleep(4)
    assert [reply.reason for reply in await asyncio.gather(*legs)] == [None, "in_progress", None]


async def test_with_no_wait_a_duplicate_does_not_poll(desk):
    desk.configure(wait=0)
    token = await desk.token(seconds=5)
    leg = asyncio.create_task(desk.leg(token, CINDER, seconds=5))
    await asyncio.sleep(1)
    trips = desk.trips
    assert (await desk.leg(token, CINDER, seconds=5)).reason == "in_progress"
    await asyncio.sleep(1)
    assert desk.trips - trips == 1
    await leg
