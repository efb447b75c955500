"""A memory store that the kept replies of repeat windows have filled."""

import asyncio

import pytest

from mrtr_state import NoEffect, Policy
from mrtr_state.stores import MemoryStore, StoreError
from tests.desk import CINDER, says
from tests.unit.gate.calls import NO, YES, message

LONG = "x" * 20_000


async def wordy(call):
    return says(LONG)


@pytest.fixture
async def desk(desk):
    desk.store = MemoryStore(max_bytes=1 << 20, clock=desk.clock)
    desk.configure(policy=Policy(repeat_window=60))
    for number in range(60):
        await desk.leg(handler=wordy, long=number)
    return desk


async def small_calls(desk, count=200):
    return {(await desk.leg(rounds=0, small=number)).reason for number in range(count)}


async def no_to_a_repeat(desk, **arguments):
    refused = await desk.leg(await desk.token(**arguments), NO, **arguments)
    return refused.reason, refused.result["content"][-1]["text"] == LONG


async def test_kept_replies_give_way_to_new_calls(desk):
    assert (await small_calls(desk), len(desk.effects)) == ({None}, 200)


async def test_kept_replies_give_way_to_a_flow(desk):
    await small_calls(desk)
    assert (await desk.leg(await desk.token(), CINDER)).reason is None


async def test_a_window_holds_without_its_reply(desk):
    await small_calls(desk)
    asked = [message(await desk.leg(long=number)) for number in range(60)]
    assert all(text.startswith("The same call already ran") for text in asked)


async def test_the_oldest_reply_gives_way_first(desk):
    assert [await no_to_a_repeat(desk, long=number) for number in (0, 59)] == [("repeated", False), ("repeated", True)]


async def test_a_reply_that_was_put_back_gives_way_too(desk):
    async def does_nothing(call):
        raise NoEffect("Not now.")

    for number in range(60):
        await desk.leg(await desk.token(long=number), YES, handler=does_nothing, long=number)
    assert await small_calls(desk, 600) == {None}


async def test_a_store_with_nothing_left_to_give_way_refuses(desk):
    assert await small_calls(desk, 1500) == {None, "store_unavailable"}


async def test_expired_replies_are_not_asked_to_give_way(desk):
    await asyncio.sleep(700)
    for number in range(60):
        await desk.leg(handler=wordy, later=number)
    assert await small_calls(desk) == {None}


async def test_a_failed_calls_window_holds_when_it_is_shrunk(desk, monkeypatch):
    async def fails(call):
        return {"error": {"code": -32603, "message": "No."}}

    monkeypatch.setattr("mrtr_state.stores.memory._OVERHEAD", 0)  # So that a record without a reply is shrunk too.
    await desk.leg(handler=fails, failing=True)
    with pytest.raises(StoreError):
        await desk.store.swap("too large", None, bytes(16), bytes(2 << 20), 60)
    assert "may have run" in message(await desk.leg(failing=True))
