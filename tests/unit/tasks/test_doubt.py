"""A task that dies or goes missing, and what a retry or an operator can make of it."""

import asyncio

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, Policy, Refused, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.core.protocol.errors import NotRun
from tests.desk import CINDER, asks
from tests.unit.tasks.office import DECLARED


async def test_a_task_that_dies_in_a_step_names_its_keys_record(queue):
    reply = await queue.die_in_a_step()
    assert (reply.reason, queue.key.hex() in reply.text, queue.effects) == ("outcome_unknown", True, ["hold", "pay"])


async def test_a_dead_tasks_steps_are_listed_once_under_its_key(queue):
    await queue.die_in_a_step()
    listed = [(each["record"], each["steps"]) for each in await queue.stuck()]
    assert listed == [(queue.key.hex(), {"hold": "finished", "pay": "in doubt"})]


async def test_a_dead_task_is_not_made_again_before_it_is_settled(queue, office):
    await queue.die_in_a_step()
    assert ((await queue.call()).reason, office.made) == ("outcome_unknown", 1)


@pytest.mark.parametrize("named", ["key", "run"])
async def test_a_settled_task_goes_on_in_a_new_one(queue, office, named):
    await queue.die_in_a_step()
    await queue.settle(queue.run_key() if named == "run" else queue.key)
    await queue.call()
    assert ((await queue.run()).text, queue.effects, office.made) == ("Booked.", ["hold", "pay", "mail"], 2)


async def test_a_checkpoint_that_cannot_be_inherited_lets_no_step_run_again(queue, desk):
    await queue.die_in_a_step()
    await queue.settle()
    await desk.store.swap(queue.tasks.records.run_key("T2", 1).hex(), None, bytes(16), b"taken", 600)
    replies = [await queue.call(), await queue.run(), await queue.call()]
    assert ([reply.reason for reply in replies], queue.effects) == (["outcome_unknown"] * 3, ["hold", "pay"])


async def test_a_dead_task_without_steps_cannot_be_settled(queue, desk):
    await queue.call(rounds=0, seconds=5)
    await queue.crash(handler=desk.handler)
    await queue.run(handler=desk.handler)
    with pytest.raises(ValueError, match="no checkpoint"):
        await queue.settle()
    assert ((await queue.call(rounds=0, seconds=5)).reason, len(desk.effects)) == ("outcome_unknown", 1)


@pytest.mark.parametrize("noticed_by", ["poll", "call"])
async def test_a_task_that_its_time_limit_ends_can_be_settled(queue, noticed_by):
    await queue.call()
    await queue.crash()
    queue.accounts["T1"] |= {"status": "failed", "error": {"code": -32603, "message": "Too slow."}}
    await getattr(queue, noticed_by)()
    await queue.settle()
    await queue.call()
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


async def test_a_cancelled_task_is_not_taken_over_unsettled(queue, office):
    await queue.call()
    await queue.crash()
    queue.accounts["T1"]["status"] = "cancelled"
    assert ((await queue.call()).result["status"], office.made) == ("cancelled", 1)


async def test_a_dropped_task_goes_on_only_once_it_is_settled(queue):
    await queue.call()
    await queue.crash()
    queue.accounts.clear()
    assert (await queue.call()).reason == "outcome_unknown"
    await queue.settle()
    await queue.call()
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


async def test_a_dropped_task_that_still_runs_is_in_progress(queue):
    await queue.call()
    running = asyncio.create_task(queue.run())
    await asyncio.sleep(1)
    queue.accounts.clear()
    assert ((await queue.call()).reason, (await running).text) == ("in_progress", "Booked.")


async def test_a_dropped_task_does_not_begin_after_its_key_is_freed(queue):
    await queue.call()
    queue.accounts.clear()
    await queue.call()
    await operator.free(queue.records, queue.key, now=0)
    assert ((await queue.run()).reason, queue.effects) == ("outcome_unknown", [])


async def test_a_dropped_task_does_not_act_on_a_late_answer(queue, desk):
    await queue.call()
    asked = await queue.run(handler=desk.handler)
    queue.accounts.clear()
    await queue.call()
    assert ((await queue.run(2, asked.token, CINDER, handler=desk.handler)).reason, desk.effects) == (
        "outcome_unknown",
        [],
    )


async def test_a_dropped_task_that_begins_just_before_it_is_barred_is_in_progress(queue, desk, monkeypatch):
    await queue.call()
    queue.accounts.clear()
    delay(monkeypatch, desk.a.link, queue.run_key(), "after")
    retry = asyncio.create_task(queue.call())
    await asyncio.sleep(1)
    assert ((await queue.run(on=desk.b)).text, (await retry).reason) == ("Booked.", "in_progress")


async def test_a_task_without_its_record_is_followed_to_its_last_run(queue, desk):
    await queue.call(seconds=5)
    asked = await queue.run(handler=desk.handler)
    running = asyncio.create_task(queue.run(2, asked.token, CINDER, handler=desk.handler))
    await asyncio.sleep(1)
    queue.lose_the_tasks_record()
    assert ((await queue.call(seconds=5)).reason, (await running).text) == ("in_progress", "effect 0")


async def test_the_key_of_a_dropped_task_that_succeeded_is_freed_only_by_force(queue):
    await queue.call()
    await queue.run()
    queue.accounts.clear()
    await queue.call()
    with pytest.raises(ValueError, match="--force"):
        await operator.free(queue.records, queue.key, now=0)


async def test_the_key_of_an_unrecorded_task_that_may_run_is_freed_only_by_force(queue, office):
    office.has_guarded_worker = False
    await queue.call()
    queue.lose_the_tasks_record()
    await queue.call()
    with pytest.raises(ValueError, match="It made a task"):
        await operator.free(queue.records, queue.key, now=0)


async def test_a_task_without_a_key_is_listed_when_a_rollback_stops_it(queue, desk):
    await queue.call(key="")
    desk.restore(desk.snapshot())
    reply = await queue.run()
    listed = [(each["record"], each["name"]) for each in await queue.stuck()]
    assert (reply.reason, listed, queue.effects) == ("outcome_unknown", [(queue.run_key().hex(), "book")], [])


async def test_a_run_whose_record_is_unreadable_runs_nothing(queue, desk):
    await queue.call()
    await desk.store.swap(queue.run_key().hex(), None, bytes(16), b"garbled", 600)
    assert ((await queue.run()).reason, queue.effects) == ("outcome_unknown", [])


async def test_a_run_that_did_not_reach_its_handler_can_be_delivered_again(queue):
    async def unreachable(call):
        raise NotRun

    await queue.call()
    assert isinstance(await queue.run(handler=unreachable), NotRun)
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


def delay(monkeypatch, link, key, when):
    """Each read of that record takes two seconds, before or after it reaches the store."""
    read = link.read

    async def slow(id):
        await asyncio.sleep(2 * (id == key.hex() and when == "before"))
        found = await read(id)
        await asyncio.sleep(2 * (id == key.hex() and when == "after"))
        return found

    monkeypatch.setattr(link, "read", slow)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_delivery_that_gives_up_yields_to_the_queues_retry(queue, desk, monkeypatch, when):
    await queue.call(rounds=0, seconds=5)
    await queue.crash(handler=desk.handler)
    delay(monkeypatch, desk.b.link, queue.run_key(), when)
    again = asyncio.create_task(queue.run(on=desk.b, handler=desk.handler))
    await asyncio.sleep(1)
    retried = await queue.run(attempt=2, handler=desk.handler)
    assert (retried.text, (await again).text, len(desk.effects)) == ("effect 0", "effect 0", 2)


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_delivery_that_gives_up_yields_to_a_worker_that_wakes(queue, desk, monkeypatch, when):
    await queue.call(rounds=0, seconds=41)
    desk.a.link.faults = [None, None, *["lost request"] * 4]  # Its lease runs out, and it does not know.
    paused = asyncio.create_task(queue.run(on=desk.a, handler=desk.handler))
    await asyncio.sleep(40)
    delay(monkeypatch, desk.b.link, queue.run_key(), when)
    again = await queue.run(on=desk.b, handler=desk.handler)
    assert (again.text, (await paused).text, len(desk.effects)) == ("effect 0", "effect 0", 1)


async def test_a_run_whose_record_vanishes_names_the_record_of_its_key(queue, desk):
    async def loses_its_record(call):
        del desk.store._rows[queue.run_key().hex()]
        raise Refused("outcome_unknown")

    await queue.call()
    assert queue.key.hex() in (await queue.run(handler=loses_its_record)).text


async def test_a_delivery_does_not_run_again_once_its_record_has_vanished(queue, desk):
    @interactive(resume=True)
    async def book(flow: Flow):
        await flow.step("hold", queue.act, "hold")
        del desk.store._rows[queue.run_key().hex()]
        await flow.step("pay", queue.act, "pay")

    await queue.call()
    queue.stalls = False
    reply = await queue.run(handler=lambda call: book())
    assert (reply.reason, queue.effects) == ("outcome_unknown", ["hold"])


async def test_a_retry_whose_key_passes_from_task_to_task_is_in_progress(queue, office, desk):
    async def while_another_task_takes_the_key(method, params):
        del desk.store._rows[queue.key.hex()]
        await queue.call()
        queue.lose_the_tasks_record()
        return {"result": queue.accounts[params["taskId"]]}

    office.has_guarded_worker = False
    await queue.call()
    queue.lose_the_tasks_record()
    office.request = while_another_task_takes_the_key
    assert ((await queue.call()).reason, office.made) == ("in_progress", 3)


async def test_a_flow_that_has_asked_outside_a_task_goes_on_outside_one(queue, office, desk):
    async def leg(capabilities, **fields):
        call = Call("tools/call", "book", {}, principal="alice", capabilities=capabilities, **fields)
        return Reply(await office.endpoint().serve(call, office.running(desk.handler)))

    asked = await leg({"elicitation": {}})
    await leg(DECLARED, token=asked.token, answers=CINDER)
    assert (desk.calls[-1].capabilities, desk.effects) == ({"elicitation": {}, "extensions": {}}, ["cinder"])


async def test_a_later_leg_that_declares_no_tasks_keeps_its_capabilities(queue, office, desk):
    async def leg(**fields):
        call = Call("tools/call", "book", {}, principal="alice", capabilities={"elicitation": {}}, **fields)
        return Reply(await office.endpoint().serve(call, office.running(desk.handler)))

    await leg(token=(await leg()).token, answers=CINDER)
    assert (desk.calls[-1].capabilities, desk.effects) == ({"elicitation": {}}, ["cinder"])


async def test_a_run_in_doubt_stays_listed_if_its_keys_record_is_lost(queue, desk):
    await queue.call()
    await queue.crash()
    del desk.store._rows[queue.key.hex()]
    await queue.run()
    run = await operator.show(queue.records, queue.tasks.records.run_key("T1", 1), queue.tasks.ledger.now())
    assert (run["stuck"], run["steps"]) == (True, {"hold": "finished", "pay": "in doubt"})


async def test_a_ruling_gives_a_plain_task_one_more_run_however_often_it_is_delivered(queue):
    async def acts_and_fails(call):
        queue.effects.append("mail")
        await asyncio.sleep(5 * (len(queue.effects) == 2))
        raise RuntimeError

    second_attempt = {"handler": acts_and_fails, "attempt": 2, "will_retry": True}
    await queue.call()
    await queue.run(handler=acts_and_fails, will_retry=True)
    await queue.crash(**second_attempt)
    await operator.settle(queue.records, queue.run_key(), "mail", None, queue.tasks.ledger.now(), rerun_handler=True)
    for _ in range(3):
        await queue.run(**second_attempt)
    assert queue.effects == ["mail"] * 3


async def test_a_worker_that_dies_once_it_has_recorded_its_task_leaves_that_task_to_the_retry(office, desk):
    desk.configure(policy=Policy(rerun_after_crash=True))
    worker = desk.worker()
    worker.link.faults[:] = [None, None, None, "hang"]  # The claim, the handle and the task are written.
    await desk.crash_in(worker, office.call(on=worker, idempotency_key="k"))
    await asyncio.sleep(31)
    assert ((await office.call(idempotency_key="k")).result.get("taskId"), office.made) == ("T", 1)


async def test_a_run_is_remembered_for_as_long_as_its_task_is_polled(queue):
    queue.stalls = False
    await queue.call()
    await queue.run()
    for _ in range(30):
        await asyncio.sleep(8 * 3600)
        await queue.poll()
    assert ((await queue.run()).text, queue.effects) == ("Booked.", ["hold", "pay", "mail"])


async def test_a_run_whose_end_is_not_recorded_sends_no_question(queue, desk):
    async def overtaken(call):
        desk.a.link.down = True
        await asyncio.sleep(40)
        await queue.run(on=desk.b)
        desk.a.link.down = False
        return asks()

    await queue.call()
    assert (await queue.run(handler=overtaken)).reason == "outcome_unknown"
