"""A queue that delivers a task's legs, some of them twice."""

import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Flow, InvalidAnswer, Policy, interactive
from mrtr_state.tasks.worker import Delivery, deliver
from tests.desk import BASALT, CINDER, says


@pytest.fixture
def run(office, desk):
    async def run(number=1, state=None, answers=None, on=None, handler=None, **more):
        delivery = Delivery("T", number, state, answers, **more)
        work = deliver(office.endpoint(on).tasks, delivery, office.running(handler or desk.handler))
        ending = await desk.on(on or desk.a, work)
        return ending.error or Reply(ending.reply)

    return run


async def test_each_leg_of_a_slow_task_runs_once_however_it_comes_again(office, desk, run):
    first, _ = await asyncio.gather(run(), office.call(seconds=700))  # The worker is ahead of the record.
    assert (await run(1, first.token)).token == first.token
    await asyncio.sleep(700)
    replies = await asyncio.gather(run(2, first.token, CINDER), run(2, first.token, BASALT, on=desk.b))
    assert ({reply.text for reply in replies}, len(desk.effects), len(desk.calls)) == ({"effect 0"}, 1, 2)


def never(call, answers):
    raise InvalidAnswer


async def reasons_under_a_check_that_never_passes(office, run, *tries):
    office.desk.configure(policy=Policy(check=never))
    await office.call()
    replies = [await run()]
    for number, answers in enumerate(tries, 2):
        replies.append(await run(number, replies[-1].token, answers))
    return [reply.reason for reply in replies]


async def test_check_runs_in_the_worker(office, desk, run):
    reasons = await reasons_under_a_check_that_never_passes(office, run, CINDER, CINDER, CINDER)
    assert reasons == [None] * 3 + ["invalid_answer"]
    assert desk.effects == []


async def test_a_leg_without_answers_is_no_bad_try(office, desk, run):
    reasons = await reasons_under_a_check_that_never_passes(office, run, CINDER, None, CINDER, CINDER)
    assert reasons == [None] * 4 + ["invalid_answer"]
    assert desk.effects == []


@pytest.mark.parametrize("lost", ["task", "store", "state", "run"])
async def test_what_is_lost_stops_the_task(office, desk, run, lost):
    await office.call()
    token = (await run()).token
    if lost in ("task", "run"):
        del desk.store._rows[desk.writes[0 if lost == "task" else 1].id]
    desk.a.link.down = lost == "store"
    reply = await run(1 if lost == "run" else 2, None if lost == "state" else token, CINDER)
    assert (reply.reason, len(desk.calls)) == ("outcome_unknown", 1)


@pytest.mark.parametrize(
    ("resume", "reason", "effects"), [(False, "outcome_unknown", ["hold"]), (True, None, ["hold", "book"])]
)
async def test_after_a_crash_the_rules_of_recovery_hold(office, desk, run, play, resume, reason, effects):
    @interactive(resume=resume)
    async def book(flow: Flow):
        await flow.step("hold", play.act, "hold")
        await asyncio.sleep(5)
        return await flow.step("book", play.act, "book")

    async def handler(call):
        return says(await book())

    await office.call()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(handler=handler), 1)
    assert ((await run(handler=handler, on=desk.b)).reason, play.effects) == (reason, effects)


@pytest.mark.parametrize("first", ["raises", "times out", "returns", "returns from steps"])
async def test_each_attempt_that_the_queue_counts_runs_once(office, desk, run, first):
    async def handler(call):
        await asyncio.sleep(9 * (first == "times out"))
        return 1 / 0 if first == "raises" else says("first")

    await office.call(rounds=0)
    await asyncio.gather(asyncio.wait_for(run(handler=handler, will_retry=True), 1), return_exceptions=True)
    assert not desk.effects
    replies = [await run(attempt=2, has_steps="steps" in first) for _ in range(2)]
    assert [reply.text for reply in replies] == ["first" if "steps" in first else "effect 0"] * 2


async def test_once_a_task_is_reported_as_in_doubt_the_queues_retry_runs_nothing(office, desk, run):
    async def raises(call):
        raise ConnectionError

    await office.call(rounds=0)
    await run(handler=raises, will_retry=True)
    assert ([(await run(attempt=attempt)).reason for attempt in (1, 2)], desk.effects) == (["outcome_unknown"] * 2, [])


async def test_the_worker_sees_the_headers_of_the_call(office, desk, run):
    await office.call(rounds=0)
    await run(headers={"x-plan": "free"})
    assert desk.calls[0].headers == {"x-plan": "free"}


async def test_the_wire_leaves_check_to_the_worker(office, desk):
    desk.configure(policy=Policy(check=lambda call, answers: 1 / 0), audit=(events := []).append)
    office.has_guarded_worker = True
    await office.call()
    await office.ask("update", {"room": accept(room="cinder")})
    assert (office.heard, events) == ([CINDER], [])


async def test_a_run_whose_record_a_rollback_may_have_erased_does_not_run_again(office, desk, run):
    await office.call(rounds=0)
    snapshot = desk.snapshot()
    await run()
    desk.restore(snapshot)
    assert ((await run()).reason, len(desk.effects)) == ("outcome_unknown", 1)
