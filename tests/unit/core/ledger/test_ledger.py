"""What a spent token replays, and how long legs and records last."""

import asyncio

from examples.rig.wire import accept
from mrtr_state import Policy
from tests.desk import BASALT, CINDER, INVALID, unmarked

SLOW = {"seconds": 100}


async def test_a_resend_gets_the_same_reply(desk):
    token = await desk.token()
    first = await desk.leg(token, CINDER)
    second = await desk.leg(token, CINDER, on=desk.a)
    assert (first.replayed, second.replayed) == (False, True)
    assert unmarked(first) == unmarked(second)
    assert desk.effects == ["cinder"]


async def test_a_spent_token_refuses_other_answers(desk):
    token = await desk.token()
    await desk.leg(token, CINDER)
    assert (await desk.leg(token, BASALT)).reason == "already_answered"
    assert desk.effects == ["cinder"]


async def test_a_resend_may_be_spelled_otherwise(desk):
    token = await desk.token(n=6)
    await desk.leg(token, {"room": accept(room="cinder", n=6)}, n=6)
    assert (
        await desk.leg(token, {"room": {"content": {"n": 6.0, "room": "cinder"}, "action": "accept"}}, n=6.0)
    ).replayed


async def test_only_the_latest_leg_replays(desk):
    first = await desk.token(rounds=2)
    second = (await desk.leg(first, CINDER, rounds=2)).token
    assert (await desk.leg(first, CINDER, rounds=2)).token == second
    assert (await desk.leg(first, BASALT, rounds=2)).reason == "already_answered"
    await desk.leg(second, CINDER, rounds=2)
    assert (await desk.leg(first, CINDER, rounds=2)).reason == "already_answered"
    assert (len(desk.calls), desk.effects) == (3, ["cinder"])


async def test_a_record_remembers_a_bounded_number_of_tickets(desk, backend):
    tokens = [await desk.token(rounds=99)]
    for _ in range(33):
        tokens.append((await desk.leg(tokens[-1], CINDER, rounds=99)).token)
    reasons = [(await desk.leg(token, CINDER, rounds=99)).reason for token in tokens[:2]]
    assert reasons == ["invalid_request_state" if backend == "opaque" else "already_answered", "already_answered"]


async def test_an_expired_token_never_claims(desk):
    token = await desk.token(idempotency_key="k")
    await asyncio.sleep(601)
    assert await desk.leg(token, CINDER, idempotency_key="k") == INVALID
    assert desk.effects == []


async def spent_just_before_it_expired(desk):
    token = await desk.token()
    await asyncio.sleep(599)
    await desk.leg(token, CINDER)
    await asyncio.sleep(2)
    return token


async def test_an_expired_token_replays_only_its_own_answers(desk):
    token = await spent_just_before_it_expired(desk)
    assert (await desk.leg(token, CINDER)).replayed
    assert await desk.leg(token, BASALT) == INVALID
    assert desk.effects == ["cinder"]


async def test_an_expired_token_stops_replaying_a_ttl_after_its_leg(desk):
    token = await spent_just_before_it_expired(desk)
    await asyncio.sleep(599)
    assert await desk.leg(token, CINDER) == INVALID
    assert desk.effects == ["cinder"]


OVERRUNNING = {"idempotency_key": "k", "rounds": 0, **SLOW}


async def test_a_leg_is_cancelled_at_ttl(desk, clock):
    desk.configure(ttl=5)
    assert (await desk.leg(**OVERRUNNING)).reason == "outcome_unknown"
    assert round(clock()) == 5


async def test_a_short_ttl_does_not_lose_the_record_of_a_cancelled_leg(desk, clock):
    desk.configure(ttl=5, policy=Policy(retain=1))
    replies = await asyncio.gather(desk.leg(**OVERRUNNING), desk.leg(on=desk.b, **OVERRUNNING))
    assert [reply.reason for reply in replies] == ["outcome_unknown"] * 2
    assert (round(clock()), len(desk.effects)) == (5, 1)


async def test_a_short_retain_does_not_expire_under_a_question_or_a_lease(desk):
    desk.configure(policy=Policy(retain=1))
    keyed = {"idempotency_key": "k", "seconds": 15}
    token = await desk.token(**keyed)
    await asyncio.sleep(599)
    running = asyncio.create_task(desk.leg(token, CINDER, **keyed))
    await asyncio.sleep(9)
    assert (await desk.leg(**keyed)).text == (await running).text
    await asyncio.sleep(1)
    assert (await desk.leg(**keyed)).questions


async def test_closing_gives_running_legs_time_to_finish(desk, clock):
    legs = [asyncio.create_task(desk.leg(idempotency_key=str(s), rounds=0, seconds=s)) for s in (20, 100)]
    await asyncio.sleep(0.1)
    await desk.a.aclose()
    finished, cut_short = await asyncio.gather(*legs, return_exceptions=True)
    assert (finished.text, type(cut_short), round(clock())) == ("effect 0", asyncio.CancelledError, 25)
