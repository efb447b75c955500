"""The count of a principal's new flows."""

import asyncio


async def reasons(desk, *keys, principal="alice"):
    return [(await desk.leg(rounds=0, idempotency_key=key, call={"principal": principal})).reason for key in keys]


async def test_a_retry_takes_nothing_off_the_count(desk):
    desk.configure(new_flows_per_minute=3)
    assert await reasons(desk, *"abbbcd") == [None] * 5 + ["rate_limited"]


async def test_a_retry_adds_nothing_to_the_count(desk):
    await reasons(desk, "a")
    desk.configure(new_flows_per_minute=1)
    assert await reasons(desk, *"abc") == [None, None, "rate_limited"]


async def test_the_end_of_one_principals_minute_does_not_end_anothers(desk):
    desk.configure(new_flows_per_minute=1)
    await reasons(desk, "a")
    await asyncio.sleep(40)
    await reasons(desk, "a", principal="bob")
    await asyncio.sleep(30)
    assert await reasons(desk, "b", principal="bob") == ["rate_limited"]
