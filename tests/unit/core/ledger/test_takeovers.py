"""A request that meets the claim of a dead worker."""

import asyncio

import pytest

from mrtr_state import InvalidAnswer, NoEffect, Policy, Refused
from tests.desk import BASALT, CINDER, unmarked

SLOW = {"seconds": 100}
RERUN = Policy(rerun_after_crash=True)


async def test_after_a_crash_the_outcome_is_unknown(desk, clock):
    token = await desk.token(**SLOW)
    await desk.crash(token, CINDER, **SLOW)
    assert (await desk.leg(token, CINDER, **SLOW)).reason == "in_progress"
    assert ((await desk.leg(token, CINDER, **SLOW)).reason, round(clock())) == ("outcome_unknown", 30)
    # This claim did not keep what a rerun needs.
    assert (await desk.leg(token, CINDER, on=desk.worker(policy=RERUN), **SLOW)).reason == "outcome_unknown"
    assert desk.effects == ["cinder"]


async def test_a_takeover_runs_the_dead_legs_answers_whichever_request_finds_it(desk):
    desk.configure(policy=RERUN)
    keyed = {"idempotency_key": "k", "seconds": 5}
    token = await desk.token(**keyed)
    await desk.crash(token, CINDER, **keyed)
    await asyncio.sleep(30)
    assert (await desk.leg(token, BASALT, **keyed)).reason == "already_answered"
    assert (await desk.leg(on=desk.worker(policy=Policy()), **keyed)).reason == "outcome_unknown"
    replies = await asyncio.gather(desk.leg(None, BASALT, **keyed), desk.leg(**keyed, on=desk.b))
    replies.append(await desk.leg(token, CINDER, **keyed))
    assert ({reply.text for reply in replies}, desk.effects) == ({"effect 0"}, ["cinder", "cinder"])


async def crashed_under_rerun(desk):
    """The token of a leg whose lease has just run out."""
    desk.configure(policy=RERUN)
    token = await desk.token(**SLOW)
    await desk.crash(token, CINDER, **SLOW)
    await asyncio.sleep(30)
    return token


async def test_a_doubtful_record_is_not_taken_over(desk):
    token = await crashed_under_rerun(desk)
    desk.restore(desk.snapshot())
    assert (await desk.leg(token, CINDER, **SLOW)).reason == "outcome_unknown"
    assert desk.effects == ["cinder"]


async def test_an_expired_token_takes_nothing_over(desk):
    token = await crashed_under_rerun(desk)
    await asyncio.sleep(580)
    assert (await desk.leg(token, CINDER, **SLOW)).reason == "outcome_unknown"
    assert desk.effects == ["cinder"]


async def test_a_worker_that_lost_its_claim_cannot_overwrite_its_successor(desk):
    desk.configure(policy=RERUN)

    async def late(call):
        desk.a.link.down = True
        await asyncio.sleep(50)
        desk.a.link.down = False
        await asyncio.sleep(15)
        return await desk.handler(call)

    for rounds, its_own in ((1, None), (2, "outcome_unknown")):  # A final reply goes out unrecorded, a question not.
        token = await desk.token(rounds=rounds)
        overtaken = asyncio.create_task(desk.leg(token, CINDER, on=desk.a, handler=late, rounds=rounds))
        await asyncio.sleep(31)
        successor = await desk.leg(token, CINDER, rounds=rounds)
        assert ((await overtaken).reason, (await overtaken).token) == (its_own, None)
        assert unmarked(await desk.leg(token, CINDER, rounds=rounds)) == unmarked(successor)


async def test_a_handler_that_does_not_know_its_outcome_counts_as_crashed_at_once(desk, clock):
    async def handler(call):
        raise Refused("outcome_unknown")

    token = await desk.token()
    assert (await desk.leg(token, CINDER, handler=handler)).reason == "outcome_unknown"
    assert ((await desk.leg(token, CINDER)).reason, round(clock()), desk.effects) == ("outcome_unknown", 0, [])


@pytest.mark.parametrize("bad_tries", [0, 2])
async def test_a_takeover_whose_answer_fails_the_check_asks_for_no_other(desk, bad_tries):
    def is_free(call, answers):
        if desk.effects:
            raise InvalidAnswer

    desk.configure(policy=Policy(rerun_after_crash=True, check=is_free))
    token = await desk.token(seconds=5)
    for _ in range(bad_tries):
        token = (await desk.leg(token, {}, seconds=5)).token
    await desk.crash(token, CINDER, seconds=5)
    await asyncio.sleep(30)
    assert ((await desk.leg(token, CINDER, seconds=5)).reason, desk.effects) == ("outcome_unknown", ["cinder"])


async def test_a_takeover_that_does_nothing_does_not_free_the_dead_legs_key(desk):
    async def sold_out(call):
        raise NoEffect

    desk.configure(policy=Policy(rerun_after_crash=True))
    leg = {"rounds": 0, "seconds": 5, "idempotency_key": "k"}
    await desk.crash(**leg)
    await asyncio.sleep(30)
    await desk.leg(handler=sold_out, **leg)
    assert ((await desk.leg(**leg)).replayed, len(desk.effects)) == (True, 1)


async def test_a_takeover_has_a_lease_of_its_own(desk):
    async def unsure(call):
        raise Refused("outcome_unknown")

    desk.configure(policy=RERUN)
    token = await desk.token(**SLOW)
    await desk.leg(token, CINDER, handler=unsure, **SLOW)
    takeover = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    assert (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason == "in_progress"
    assert ((await takeover).text, desk.effects) == ("effect 0", ["cinder"])


async def test_a_takeover_that_is_given_back_leaves_the_lease_dead(desk, backend, clock):
    desk.configure(policy=RERUN, wait=0)
    token = await desk.token(seconds=5)
    await desk.crash(token, CINDER, seconds=5)
    await asyncio.sleep(30)
    desk.b.link.faults = [None, "lost reply"]
    assert (await desk.leg(token, CINDER, seconds=5)).reason == "store_unavailable"
    await asyncio.sleep(0.1)
    assert (await desk.leg(token, CINDER, on=desk.a, seconds=5)).text == "effect 0"
