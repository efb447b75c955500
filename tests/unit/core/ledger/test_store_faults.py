"""A store that fails, hangs or forgets."""

import asyncio
import contextlib

import pytest

from mrtr_state import Refused
from mrtr_state.core.protocol.errors import NotRun
from mrtr_state.stores import MemoryStore, StoreError
from tests.desk import BASALT, CINDER, INVALID, asks, says


async def test_an_emptied_store_revives_nothing(desk):
    spent, unspent = await desk.token(), await desk.token()
    await desk.leg(spent, CINDER)
    desk.restore({})
    assert await desk.leg(spent, CINDER) == await desk.leg(unspent, CINDER) == INVALID
    assert desk.effects == ["cinder"]


async def test_a_rolled_back_record_cannot_be_claimed(desk):
    token = await desk.token(idempotency_key="k")
    snapshot = desk.snapshot()
    await desk.leg(token, CINDER, idempotency_key="k")
    desk.restore(snapshot)
    assert (await desk.leg(token, CINDER, idempotency_key="k")).reason == "outcome_unknown"
    assert (await desk.leg(idempotency_key="k")).reason == "outcome_unknown"
    assert desk.effects == ["cinder"]


async def test_an_ended_record_replays_after_a_rollback(desk):
    token = await desk.token()
    await desk.leg(token, BASALT)
    desk.restore(desk.snapshot())
    assert (await desk.leg(token, BASALT)).replayed
    assert desk.effects == ["basalt"]


async def test_a_claim_that_fails_leaves_its_token_unspent(desk, backend):
    for number, fault in enumerate(("lost request", "lost reply", "hang")):
        token = await desk.token()
        desk.b.link.faults = [None] * (backend == "opaque") + [fault, "lost request"]
        assert (await desk.leg(token, BASALT)).reason == "store_unavailable"
        await asyncio.sleep(0.5)
        for write in desk.b.link.late:  # It lands after the guard has looked and found nothing.
            assert await write() is True
        await asyncio.sleep(5)
        await desk.leg(token, CINDER)
        assert desk.effects == ["cinder"] * (number + 1)


async def test_a_hanging_store_is_given_up_within_five_seconds(desk, clock):
    desk.a.link.faults = ["hang"]
    assert ((await desk.leg()).reason, clock()) == ("store_unavailable", 4.5)


async def test_a_failed_claim_frees_its_key(desk):
    desk.a.link.faults = ["lost reply"]
    assert (await desk.leg(idempotency_key="k")).reason == "store_unavailable"
    asked = await desk.leg(idempotency_key="k", on=desk.b)
    await desk.leg(asked.token, CINDER, idempotency_key="k")
    assert (len(desk.calls), desk.effects) == (2, ["cinder"])


async def test_a_failed_claim_keeps_its_open_question(desk, backend):
    asked = await desk.leg(idempotency_key="k", on=desk.b)
    desk.b.link.faults = [None] * (backend == "opaque") + ["lost reply"]
    assert (await desk.leg(asked.token, BASALT, idempotency_key="k")).reason == "store_unavailable"
    again = await desk.leg(idempotency_key="k")
    assert again.questions == asked.questions
    await desk.leg(again.token, CINDER, idempotency_key="k")
    assert (len(desk.calls), desk.effects) == (2, ["cinder"])


async def flood_in_an_outage(desk):
    desk.configure(ttl=5, lease=1)
    desk.a.link.down = True
    await asyncio.gather(*(desk.leg(idempotency_key=str(n)) for n in range(1100)))


async def test_a_long_outage_leaves_a_bounded_number_of_tasks(desk):
    await flood_in_an_outage(desk)
    assert len(asyncio.all_tasks()) == 1 + 1000


async def test_the_tasks_of_a_long_outage_end_without_running_anything(desk):
    await flood_in_an_outage(desk)
    await asyncio.sleep(8)
    assert len(asyncio.all_tasks()) == 1
    assert desk.calls == []


def losing_its_last_write(desk):
    async def handler(call):
        desk.b.link.faults = ["lost request"] * 5
        return await desk.handler(call)

    return handler


async def test_a_question_does_not_go_out_until_it_is_recorded(desk):
    token = await desk.token(rounds=2)
    assert (await desk.leg(token, CINDER, handler=losing_its_last_write(desk), rounds=2)).reason == "in_progress"
    token = (await desk.leg(token, CINDER, on=desk.a, rounds=2)).token
    assert (await desk.leg(token, CINDER, rounds=2)).text == "effect 0"
    assert len(desk.calls) == 3


async def test_a_final_reply_goes_out_before_it_is_recorded(desk):
    token = await desk.token()
    assert (await desk.leg(token, CINDER, handler=losing_its_last_write(desk))).text == "effect 0"
    assert (await desk.leg(token, CINDER, on=desk.a)).text == "effect 0"
    assert len(desk.calls) == 2


async def test_the_last_write_is_given_up_in_the_end(desk):
    async def handler(call):
        desk.b.link.down = True
        return says("done")

    assert (await desk.leg(await desk.token(), CINDER, handler=handler)).text == "done"
    await asyncio.sleep(640)
    assert len(asyncio.all_tasks()) == 1


async def test_a_store_that_never_writes_runs_nothing(desk):
    async def nothing(*args, **kwargs):
        return None

    desk.swap = nothing
    assert (await desk.leg(idempotency_key="k", rounds=0)).reason == "in_progress"
    assert ((await desk.leg()).reason, desk.effects) == ("store_unavailable", [])


@pytest.mark.parametrize("failure", [Refused("outcome_unknown"), NotRun()], ids=repr)
async def test_a_last_write_that_fails_does_not_change_what_the_caller_hears(desk, failure):
    async def handler(call):
        desk.b.link.faults = ["lost request"]
        raise failure

    token = await desk.token()
    with contextlib.suppress(NotRun):
        assert (await desk.leg(token, CINDER, handler=handler)).reason == "outcome_unknown"
    await asyncio.sleep(0.1)
    assert (await desk.leg(token, CINDER)).reason == (None if isinstance(failure, NotRun) else "outcome_unknown")


async def test_a_question_is_not_issued_again_from_a_record_that_turns_doubtful_meanwhile(desk):
    await desk.leg(idempotency_key="k")
    asyncio.get_running_loop().call_later(0.0015, desk.restore, desk.snapshot())
    refused = await desk.leg(idempotency_key="k")
    assert (refused.reason, desk.writes[0].id in refused.text) == ("outcome_unknown", True)


async def test_the_watch_for_a_lost_claim_gives_up_its_place_when_the_store_is_quiet(desk):
    for _ in range(2):
        desk.a.link.faults = ["lost request"] * 1001
        await asyncio.gather(*(desk.leg(idempotency_key=str(n)) for n in range(1001)))
        assert len(asyncio.all_tasks()) == 1 + 1000
        trips = desk.trips
        await asyncio.sleep(1.3)
        assert (len(asyncio.all_tasks()), desk.trips - trips, desk.snapshot()) == (1, 6000, {})


@pytest.mark.parametrize(("error", "logged"), [(StoreError("It is full."), "It is full."), (OSError("x"), "OSError")])
async def test_only_a_store_errors_text_is_logged(desk, caplog, error, logged):
    async def failing(*args, **kwargs):
        raise error

    desk.a.link.swap = failing
    await desk.leg()
    assert caplog.messages == [f"The store failed: {logged}"]


async def test_a_question_without_room_is_not_sent(desk):
    async def wordy(call):
        return asks(state="x" * 9999)

    desk.store = MemoryStore(max_bytes=4000, clock=desk.clock)
    assert (await desk.leg(handler=wordy, idempotency_key="k")).reason == "in_progress"
