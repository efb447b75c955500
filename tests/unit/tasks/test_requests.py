"""Cancellations, late answers and the older protocol, also while the store or the server fails."""

import asyncio

import pytest

from examples.rig.wire import accept
from mrtr_state import Call
from mrtr_state.core.protocol.errors import NotRun
from tests.desk import BASALT, CINDER

OLDER = {"protocol_version": "2025-11-25"}
GONE = {"error": {"code": -32602, "message": "Task not found"}}
BROKEN = {"error": {"code": -32603, "message": "It broke."}}


async def listed(office, reply):
    office.faults["tasks/list"] = reply
    return await office.endpoint().serve(Call("tasks/list", "", {}, **OLDER), office)


async def test_the_older_protocols_list_leaves_out_a_guarded_task(office):
    await office.call()
    reply = await listed(office, {"result": {"tasks": [{"taskId": "T"}, {"taskId": "older"}, 7]}})
    assert reply == {"result": {"tasks": [{"taskId": "older"}, 7]}}


async def test_the_older_protocols_list_passes_an_error_on(office):
    assert await listed(office, BROKEN) == BROKEN


async def test_a_no_after_a_yes_is_already_answered(office):
    await office.call()
    await office.ask("update", CINDER)
    reply = await office.ask("update", {"room": {"action": "decline"}})
    assert (reply.reason, office.heard) == ("already_answered", [CINDER])


async def test_an_answer_that_the_store_may_have_recorded_is_in_progress(office, desk):
    await office.call()
    desk.b.link.faults[:] = [None, "lost reply"]
    assert ((await office.ask("update", CINDER)).reason, office.heard) == ("in_progress", [])


async def test_a_task_that_the_server_has_dropped_is_not_cancelled(office):
    await office.call()
    office.faults["tasks/get"] = GONE
    assert (await office.ask("cancel"), office.heard) == (GONE, [])


async def test_a_task_with_no_answers_is_cancelled_without_a_write(office, desk):
    await office.call()
    before = len(desk.writes)
    await office.ask("cancel")
    assert (office.heard, len(desk.writes)) == (["tasks/cancel"], before)


async def test_a_poll_passes_the_servers_error_on(office):
    await office.call()
    office.faults["tasks/get"] = BROKEN
    assert await office.ask("get") == BROKEN


async def leave_an_answer_unsent(office):
    await office.call()
    office.faults["tasks/update"] = NotRun()
    await office.ask("update", CINDER)


async def test_a_cancellation_that_cannot_be_recorded_is_not_sent(office, desk):
    await leave_an_answer_unsent(office)
    desk.b.link.faults[:] = [None, "lost request"]
    assert ((await office.ask("cancel")).reason, office.heard) == ("in_progress", [])


@pytest.mark.parametrize("fate", ["lost", "contended"])
async def test_a_cancellation_whose_record_changes_under_it_is_not_sent(office, desk, monkeypatch, fate):
    async def beaten(id, *args, **kwargs):
        return desk.store._rows.clear() if fate == "lost" else await desk.read(id)

    await leave_an_answer_unsent(office)
    monkeypatch.setattr(desk, "swap", beaten)
    assert ((await office.ask("cancel")).reason, office.heard) == ("in_progress", [])


async def test_a_task_that_ignores_its_cancellation_gets_only_a_new_answer(office):
    await leave_an_answer_unsent(office)
    await office.ask("cancel")
    (key,) = (await office.ask("get")).questions
    await office.ask("update", {key: accept(room="basalt")})
    assert office.heard == ["tasks/cancel", BASALT]


async def test_a_retry_whose_key_is_always_contended_is_in_progress(office, desk, monkeypatch):
    async def beaten(id, *args, **kwargs):
        return await desk.read(id)

    await office.call(idempotency_key="k")
    monkeypatch.setattr(desk, "swap", beaten)
    assert ((await office.call(idempotency_key="k")).reason, office.made) == ("in_progress", 1)


async def test_a_task_with_another_time_of_creation_is_not_found(office, desk):
    async def make(call):
        return {"result": {"resultType": "task", "taskId": "T", "createdAt": "2026-01-01T00:00:00Z"}}

    await office.endpoint().serve(Call("tools/call", "book", {}, principal="alice"), office.running(make))
    office.task["createdAt"] = "2026-01-02T00:00:00Z"
    assert (await office.ask("update", CINDER), office.heard) == (GONE, [])


async def test_a_task_without_a_key_is_kept_by_its_polls(office):
    await office.call()
    for _ in range(4):
        await asyncio.sleep(50_000)
        assert (await office.ask("get")).questions


async def test_a_retry_of_an_unrecorded_task_that_the_server_has_dropped_is_unknown(office, desk):
    await office.call(idempotency_key="k")
    del desk.store._rows[office.endpoint().tasks.records.key("T").hex()]
    office.faults["tasks/get"] = GONE
    reply = await office.call(idempotency_key="k")
    assert (reply.reason, "is gone" in reply.text, office.made) == ("outcome_unknown", True, 1)


async def test_a_failed_task_without_a_key_shows_its_failure(office):
    await office.call()
    office.task = {"taskId": "T", "ttlMs": 1000, "status": "failed", **BROKEN}
    assert (await office.ask("get")).result == office.task
