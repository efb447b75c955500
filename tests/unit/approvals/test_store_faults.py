"""A store that is down, loses an acknowledgement, is rolled back or is unreadable."""

import asyncio
import contextlib

import pytest

from mrtr_state import Policy, Refused
from mrtr_state.approvals.entries import id_of
from mrtr_state.core.protocol import NotRun
from mrtr_state.stores import Entry, StoreError
from tests.desk import CINDER, OTHER_KEY, says
from tests.unit.approvals.team import KEYED, ONCE, URL, WAITING, at_write, started

keyed_or_not = pytest.mark.parametrize("call", [ONCE, KEYED], ids=["plain", "keyed"])


async def unacknowledged(go):
    await go()
    raise StoreError("lost")


@keyed_or_not
async def test_a_store_that_is_down_approves_nothing(desk, team, call):
    await team.approved(**call)
    desk.a.link.down = True
    assert ((await desk.leg(**call)).reason, desk.calls) == ("store_unavailable", [])
    desk.a.link.down = False


@keyed_or_not
@pytest.mark.parametrize(
    "faults", [["lost request"], ["lost reply"], ["lost reply"] * 2, ["lost request"] * 2], ids=str
)
async def test_whichever_trip_fails_one_yes_has_one_effect(desk, team, call, faults):
    for trip in range(8):
        await team.approved(**call, call={"name": (name := f"tool {trip}")})
        desk.a.link.faults[:] = [None] * trip + faults
        reply = await desk.leg(**call, call={"name": name})
        desk.a.link.faults.clear()
        assert (reply.reason, len(desk.effects) - trip) in [(None, 1), ("store_unavailable", 0)]
        await asyncio.sleep(10)
        await desk.leg(**call, call={"name": name})
        assert len(desk.effects) == trip + 1
        for request in await team.pending():
            await team.decide(False, request.id)


@pytest.mark.parametrize("fault", ["lost request", "lost reply"])
async def test_whichever_trip_fails_the_next_call_leaves_one_request_on_the_page(desk, team, fault):
    for trip in range(12):
        desk.a.link.faults[:] = [None] * trip + [fault] * 2
        await desk.leg(n=trip)
        desk.a.link.faults.clear()
        await asyncio.sleep(31)
        await desk.leg(n=trip)
        assert (await team.decide(False), desk.calls) == (team.notices[-1].id, [])


async def test_a_decision_whose_acknowledgement_is_lost_is_reported_as_made(desk, team):
    await desk.leg()
    at_write(team.worker, id := team.notices[0].id, unacknowledged)
    assert await team.state(await team.decide(id=id)) == "approved"


async def test_a_decision_stands_though_the_index_cannot_be_written(desk, team):
    await desk.leg(**ONCE)
    team.worker.link.faults[:] = [None, None, "lost request"]
    await team.decide(id=team.notices[0].id)
    assert (await team.pending(), (await desk.leg(**ONCE)).text) == ([], "effect 0")


async def test_a_failed_spend_does_not_revive_the_yes_that_another_call_ran_on(desk, team):
    id = await team.approved(**ONCE)

    async def while_another_runs(go):
        await desk.leg(on=desk.b, **ONCE)
        desk.a.link.faults[:] = ["lost request"]
        raise StoreError("lost")

    at_write(desk.a, id, while_another_runs)
    assert [(await desk.leg(**ONCE)).reason for _ in range(2)] == ["store_unavailable", WAITING]
    assert len(desk.effects) == 1


async def test_a_yes_stays_spent_while_a_takeover_could_run_on_its_mark(desk, team):
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    id = await team.approved(**KEYED)

    async def out_of_reach(call):
        await asyncio.sleep(15)  # A renewal writes the mark.
        desk.a.link.faults[:] = ["lost request"]
        raise NotRun

    with pytest.raises(NotRun):
        await desk.leg(**KEYED, handler=out_of_reach)
    assert await team.state(id) == "running"


async def test_a_yes_stays_spent_while_its_mark_could_still_land(desk, team):
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    await team.approved(**KEYED)

    async def out_of_reach(call):
        desk.a.link.faults[:] = ["hang", "lost request"]  # a renewal with the mark, and the end of the claim
        await asyncio.sleep(15)
        raise NotRun

    with pytest.raises(NotRun):
        await desk.leg(**KEYED, handler=out_of_reach)
    await desk.clock.kill(desk.a)
    await desk.a.link.late.pop()()
    await asyncio.sleep(31)
    for call in (ONCE, KEYED):
        await desk.leg(on=desk.b, **call)
    assert len(desk.effects) == 1


async def test_a_yes_stays_spent_once_a_takeover_has_run_on_its_mark(desk, team):
    team.configure(policy=Policy(approve=True, rerun_after_crash=True), ttl=600)
    id = await team.approved(**KEYED)

    async def out_of_reach(call):
        await asyncio.sleep(15)
        desk.a.link.down = True
        await asyncio.sleep(40)
        await desk.leg(on=desk.b, **KEYED)
        desk.store._rows.pop(flow)  # as `free --force` would
        desk.a.link.down = False
        raise NotRun

    flow = desk.writes[0].id
    with contextlib.suppress(NotRun):
        await desk.leg(**KEYED, handler=out_of_reach)
    assert (len(desk.effects), await team.state(id)) == (1, "ran")


@keyed_or_not
async def test_a_rollback_revives_no_yes(desk, team, call):
    await team.approved(**call)
    snapshot = desk.snapshot()
    await desk.leg(**call)
    desk.restore(snapshot)
    reply = await desk.leg(**call)
    assert (reply.reason, "The same call may have run" in reply.text, len(desk.effects)) == (WAITING, True, 1)


async def test_a_rollback_just_before_the_spend_approves_nothing(desk, team):
    id = await team.approved(**ONCE)

    async def after_a_rollback(go):
        desk.restore(desk.snapshot())
        return await go()

    at_write(desk.a, id, after_a_rollback)
    assert ((await desk.leg(**ONCE)).reason, desk.calls) == (WAITING, [])


async def test_a_request_that_may_be_rolled_back_cannot_be_approved(desk, team):
    await desk.leg()
    desk.restore(desk.snapshot())
    with pytest.raises(ValueError, match="no such request"):
        await team.decide(id=team.notices[0].id)


async def test_a_waiting_call_asks_anew_after_a_rollback(desk, team):
    team.configure({"wait": 25})
    waiting = await started(desk.leg(**ONCE))
    desk.restore(desk.snapshot())
    await asyncio.sleep(1)
    await team.decide()
    assert (await waiting).text == "effect 0"


async def test_requests_that_a_rollback_voided_take_no_room(desk, team):
    for n in range(20):
        await desk.leg(n=n)
    desk.restore(desk.snapshot())
    assert {(await desk.leg(n=n)).reason for n in range(20)} == {WAITING}


async def test_an_unreadable_yes_approves_nothing(desk, team):
    await team.approved(**ONCE)
    assert ((await desk.leg(**ONCE, on=desk.worker(keys=OTHER_KEY))).reason, desk.calls) == (WAITING, [])


async def test_a_yes_that_is_copied_over_another_request_approves_nothing(desk, team):
    yes = await team.approved(**ONCE, cents=1)
    await desk.leg(**ONCE, cents=999)
    desk.store._rows[team.notices[-1].id] = desk.store._rows[yes]
    assert ((await desk.leg(**ONCE, cents=999)).reason, desk.calls) == (WAITING, [])


async def test_the_store_shows_nothing_of_a_request(desk, team):
    await desk.leg(to="s3cret")
    await team.decide(False, by="s3cret", reason="s3cret")
    assert [write for write in desk.writes if b"s3cret" in write.data or b"alice" in write.data] == []


def never_takes_a_write(worker, is_spoiled):
    """As if another worker were always first."""
    real = worker.link.swap

    async def swap(id, *args, **kwargs):
        return Entry(bytes(16), b"", 0) if is_spoiled(id) else await real(id, *args, **kwargs)

    worker.link.swap = swap


@pytest.mark.parametrize("entry", ["slot", "index", "yes"])
async def test_a_call_gives_up_on_an_entry_that_it_can_never_write(desk, team, entry):
    yes = await team.approved(**ONCE)
    (slot,) = {write.id for write in desk.writes} - {yes, index := id_of("index", URL).hex()}
    await asyncio.sleep(0 if entry == "yes" else 3600)
    never_takes_a_write(desk.a, lambda id: id == {"slot": slot, "index": index, "yes": yes}[entry])
    assert ((await desk.leg(**ONCE)).reason, desk.calls) == ("store_unavailable", [])


async def test_a_decision_gives_up_on_a_request_that_it_can_never_write(desk, team):
    await desk.leg()
    never_takes_a_write(team.worker, lambda id: True)
    with pytest.raises(Refused):
        await team.decide()


async def test_a_notice_is_recorded_though_a_decision_comes_between(desk, team):
    async def after_a_yes(go):
        await team.decide()
        return await go()

    team.configure({"notify": lambda request: at_write(desk.a, request.id, after_a_yes)})
    await desk.leg()
    (found,) = [found async for found in team.decisions.recent("meg")]
    assert (found.approval.state, found.approval.notify_at) == ("approved", None)


async def test_a_later_leg_that_was_not_reached_gives_its_yes_back(desk, team):
    async def out_of_reach(call):
        raise NotRun

    token = await desk.token(on=desk.worker(policy=Policy()))
    await team.approved(token, CINDER)
    with pytest.raises(NotRun):
        await desk.leg(token, CINDER, handler=out_of_reach)
    assert (await desk.leg(token, CINDER)).text == "effect 0"


async def test_a_request_that_a_rollback_voided_takes_no_other_off_the_page(desk, team):
    await desk.leg(n=1)
    desk.restore(desk.snapshot())
    await desk.leg(n=2)
    await desk.leg(n=1)
    assert [request.call.arguments for request in await team.pending()] == [{"n": 2}, {"n": 1}]


async def test_a_reply_does_not_wait_for_the_page_to_hear_how_its_call_ended(desk, team):
    async def handler(call):
        desk.a.link.faults[:] = ["hang"]
        return says("Done.")

    await team.approved(**ONCE)
    assert (await asyncio.wait_for(desk.leg(**ONCE, handler=handler), 3)).text == "Done."


@pytest.mark.parametrize("renewal", ["lost request", "lost reply"])
async def test_a_yes_stays_spent_while_its_claim_cannot_be_ended(desk, team, renewal):
    """The worker cannot tell whether the renewal with its mark will land, or sees that it has."""
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    id, flow = await team.approved(**KEYED), desk.writes[0].id

    async def out_of_reach(call):
        desk.a.link.faults[:] = [renewal]
        await asyncio.sleep(15)
        swap = desk.a.link.swap

        async def but_for_the_flow(id, *args, **kwargs):
            if id == flow:
                raise StoreError("lost")
            return await swap(id, *args, **kwargs)

        desk.a.link.swap = but_for_the_flow
        raise NotRun

    with pytest.raises(NotRun):
        await desk.leg(**KEYED, handler=out_of_reach)
    assert await team.state(id) == "running"
    await desk.clock.kill(desk.a)
