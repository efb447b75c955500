import asyncio
import contextlib

import pytest

from examples.rig.wire import accept
from mrtr_state import InvalidAnswer, NoEffect, Policy, Refused
from mrtr_state.protocol.errors import NotRun
from mrtr_state.stores import StoreError
from tests.desk import BASALT, CINDER, INVALID, says, unmarked

SLOW = {"seconds": 100}
RERUN = Policy(rerun_after_crash=True)


async def test_a_resend_gets_the_same_reply_and_other_answers_do_not(desk):
    token = await desk.token()
    first, second = await desk.leg(token, CINDER), await desk.leg(token, CINDER, on=desk.a)
    assert (first.replayed, second.replayed, unmarked(first)) == (False, True, unmarked(second))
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


async def test_duplicates_wait_and_share_one_poll(desk):
    token = await desk.token(seconds=10)
    legs = [desk.leg(token, CINDER, on=(desk.a, desk.b)[n % 2], seconds=10) for n in range(32)]
    replies = await asyncio.gather(*legs)
    assert [unmarked(reply) for reply in replies] == [unmarked(replies[0])] * 32
    assert (desk.effects, sum(reply.replayed for reply in replies)) == (["cinder"], 31)
    assert desk.trips < 2 * 110 + 70


async def test_a_duplicate_gives_up_after_wait_and_the_lease_is_renewed(desk, clock):
    token = await desk.token(**SLOW)
    running = asyncio.create_task(desk.leg(token, CINDER, **SLOW))

    async def duplicate_at(moment):
        await asyncio.sleep(moment)
        return (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason, round(clock() - moment)

    assert await asyncio.gather(*map(duplicate_at, (1, 11, 65, 90))) == [("in_progress", 20)] * 3 + [(None, 10)]
    assert ((await running).text, desk.effects) == ("effect 0", ["cinder"])


async def test_other_answers_do_not_wait_for_a_running_leg(desk, clock):
    token = await desk.token(**SLOW)
    running = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    assert ((await desk.leg(token, BASALT, **SLOW)).reason, round(clock())) == ("already_answered", 1)
    desk.a.link.faults = [None, "lost request"]
    assert (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason == "in_progress"
    await running


async def test_an_expired_token_replays_but_never_claims(desk):
    unused, used = await desk.token(idempotency_key="k"), await desk.token()
    await asyncio.sleep(599)
    await desk.leg(used, CINDER)
    await asyncio.sleep(2)
    assert await desk.leg(unused, CINDER, idempotency_key="k") == INVALID
    assert (await desk.leg(used, CINDER)).replayed
    assert await desk.leg(used, BASALT) == INVALID
    await asyncio.sleep(599)
    assert await desk.leg(used, CINDER) == INVALID
    assert desk.effects == ["cinder"]


async def test_an_emptied_store_revives_nothing(desk):
    spent, unspent = await desk.token(), await desk.token()
    await desk.leg(spent, CINDER)
    desk.restore({})
    assert await desk.leg(spent, CINDER) == await desk.leg(unspent, CINDER) == INVALID
    assert desk.effects == ["cinder"]


async def test_a_rolled_back_record_cannot_be_claimed_but_an_ended_one_replays(desk):
    ended, spent = await desk.token(), await desk.token(idempotency_key="k")
    await desk.leg(ended, BASALT)
    snapshot = desk.snapshot()
    await desk.leg(spent, CINDER, idempotency_key="k")
    desk.restore(snapshot)
    assert (await desk.leg(spent, CINDER, idempotency_key="k")).reason == "outcome_unknown"
    assert (await desk.leg(idempotency_key="k")).reason == "outcome_unknown"
    assert (await desk.leg(ended, BASALT)).replayed
    assert desk.effects == ["basalt", "cinder"]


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


async def test_neither_an_expired_token_nor_a_doubtful_record_is_taken_over(desk):
    desk.configure(policy=RERUN)
    token = await desk.token(**SLOW)
    await desk.crash(token, CINDER, **SLOW)
    await asyncio.sleep(30)
    desk.restore(desk.snapshot())
    assert (await desk.leg(token, CINDER, **SLOW)).reason == "outcome_unknown"
    desk.doubtful.clear()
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


async def test_a_leg_is_cancelled_at_ttl_and_a_short_ttl_does_not_lose_its_record(desk, clock):
    desk.configure(ttl=5, policy=Policy(retain=1))
    keyed = {"idempotency_key": "k", "rounds": 0, **SLOW}
    replies = await asyncio.gather(desk.leg(**keyed), desk.leg(on=desk.b, **keyed))
    assert ([reply.reason for reply in replies], round(clock()), len(desk.effects)) == (["outcome_unknown"] * 2, 5, 1)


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


async def test_a_claim_that_fails_runs_nothing_and_the_token_works_afterwards(desk, backend):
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


async def test_a_failed_claim_frees_its_key_and_keeps_its_open_question(desk, backend):
    desk.a.link.faults = ["lost reply"]
    assert (await desk.leg(idempotency_key="k")).reason == "store_unavailable"
    asked = await desk.leg(idempotency_key="k", on=desk.b)
    desk.b.link.faults = [None] * (backend == "opaque") + ["lost reply"]
    assert (await desk.leg(asked.token, BASALT, idempotency_key="k")).reason == "store_unavailable"
    again = await desk.leg(idempotency_key="k")
    assert again.questions == asked.questions
    await desk.leg(again.token, CINDER, idempotency_key="k")
    assert (len(desk.calls), desk.effects) == (2, ["cinder"])


async def test_a_long_outage_leaves_a_bounded_number_of_tasks_and_they_end(desk):
    desk.configure(ttl=5, lease=1)
    desk.a.link.down = True
    await asyncio.gather(*(desk.leg(idempotency_key=str(n)) for n in range(1100)))
    assert len(asyncio.all_tasks()) == 1 + 1000
    await asyncio.sleep(8)
    assert (len(asyncio.all_tasks()), desk.calls) == (1, [])


async def test_a_final_reply_goes_out_unrecorded_but_a_question_does_not(desk):
    async def handler(call):
        desk.b.link.faults = ["lost request"] * 5
        return await desk.handler(call)

    token = await desk.token(rounds=2)
    assert (await desk.leg(token, CINDER, handler=handler, rounds=2)).reason == "in_progress"
    token = (await desk.leg(token, CINDER, on=desk.a, rounds=2)).token
    assert (await desk.leg(token, CINDER, handler=handler, rounds=2)).text == "effect 0"
    assert (await desk.leg(token, CINDER, on=desk.a, rounds=2)).text == "effect 0"
    assert len(desk.calls) == 3


async def test_the_last_write_is_given_up_in_the_end(desk):
    async def handler(call):
        desk.b.link.down = True
        return says("done")

    assert (await desk.leg(await desk.token(), CINDER, handler=handler)).text == "done"
    await asyncio.sleep(640)
    assert len(asyncio.all_tasks()) == 1


async def test_a_handler_that_does_not_know_its_outcome_counts_as_crashed_at_once(desk, clock):
    async def handler(call):
        raise Refused("outcome_unknown")

    token = await desk.token()
    assert (await desk.leg(token, CINDER, handler=handler)).reason == "outcome_unknown"
    assert ((await desk.leg(token, CINDER)).reason, round(clock()), desk.effects) == ("outcome_unknown", 0, [])


async def test_a_store_that_never_writes_runs_nothing(desk):
    async def nothing(*args, **kwargs):
        return None

    desk.swap = nothing
    assert (await desk.leg(idempotency_key="k", rounds=0)).reason == "in_progress"
    assert ((await desk.leg()).reason, desk.effects) == ("store_unavailable", [])


async def test_closing_gives_running_legs_time_to_finish(desk, clock):
    legs = [asyncio.create_task(desk.leg(idempotency_key=str(s), rounds=0, seconds=s)) for s in (20, 100)]
    await asyncio.sleep(0.1)
    await desk.a.aclose()
    finished, cut_short = await asyncio.gather(*legs, return_exceptions=True)
    assert (finished.text, type(cut_short), round(clock())) == ("effect 0", asyncio.CancelledError, 25)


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


async def test_a_renewal_that_fails_is_tried_again(desk):
    token = await desk.token(**SLOW)
    leg = asyncio.create_task(desk.leg(token, CINDER, **SLOW))
    await asyncio.sleep(1)
    desk.b.link.faults = ["lost request"]
    await asyncio.sleep(60)
    assert (await desk.leg(token, CINDER, on=desk.a, **SLOW)).reason == "in_progress"
    await leg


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


async def test_the_watch_for_a_lost_claim_ends_when_the_store_is_quiet_and_makes_room_for_the_next(desk):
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
