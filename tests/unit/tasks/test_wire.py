import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Guard, InvalidAnswer, Policy, Refused
from mrtr_state.core.protocol.errors import NotRun
from mrtr_state.core.transport import Transport
from mrtr_state.tasks.wire import without_task_ids
from tests.desk import BASALT, CINDER, form, says

BAD, OLDER = {"room": accept(room="atlantis")}, {"protocol_version": "2025-11-25"}
GONE = {"error": {"code": -32602, "message": "Task not found"}}


async def test_a_correct_client_sees_the_servers_own_account(office):
    await office.call()
    assert (await office.ask("get")).result == office.task


async def test_a_poll_is_one_trip(office, desk):
    await office.call()
    before = desk.trips
    await office.ask("get")
    assert desk.trips - before == 1


async def test_a_correct_clients_requests_reach_the_server(office):
    await office.call()
    await office.ask("get")
    await office.ask("update", CINDER | {"unknown": accept()})
    await office.ask("cancel")
    assert office.heard == [CINDER, "tasks/cancel"]


async def answer_twice_at_once(office):
    await office.call()
    await asyncio.gather(office.ask("update", CINDER, on=office.desk.a), office.ask("update", BASALT))


async def test_the_first_valid_answer_wins(office):
    await answer_twice_at_once(office)
    assert len(office.heard) == 1


async def test_an_answered_question_is_hidden(office):
    await answer_twice_at_once(office)
    assert (await office.ask("get")).result == {"taskId": "T", "ttlMs": 1000, "status": "working"}


async def test_answers_are_held_until_check_has_judged_them_together(office, desk):
    def differ(call, answers):
        if answers["room"] == answers["spare"]:
            raise InvalidAnswer("Take another.", key="spare")

    desk.configure(policy=Policy(check=differ), audit=(events := []).append)
    office.task["inputRequests"]["spare"] = form()
    await office.call()
    await office.ask("update", CINDER)
    assert (list((await office.ask("get")).questions), office.heard) == (["spare"], [])
    await office.ask("update", {"spare": CINDER["room"]})
    ((key, request),) = (await office.ask("get")).questions.items()
    await office.ask("update", {"spare": BASALT["room"]})  # That key is superseded.
    assert ("Take another." in request["params"]["message"], office.heard) == (True, [])
    await office.ask("update", {key: BASALT["room"]})
    assert (office.heard, [event.key for event in events]) == ([CINDER | {"spare": BASALT["room"]}], ["room", "spare"])


async def test_after_three_bad_tries_no_answer_is_taken_though_the_server_goes_on(office):
    await office.call(idempotency_key="k")
    for _ in range(3):
        await office.ask("update", dict.fromkeys((await office.ask("get")).questions, BAD["room"]))
    await office.ask("update", CINDER)
    shown = (await office.ask("get")).result
    assert (shown["status"], Reply(shown).reason, set(office.heard)) == (
        "completed",
        "invalid_answer",
        {"tasks/cancel"},
    )
    assert ((await office.call(idempotency_key="k")).reason, office.made) == ("invalid_answer", 1)


@pytest.mark.parametrize("fault", [NotRun(), Refused("outcome_unknown"), GONE, asyncio.CancelledError()])
async def test_an_answer_that_did_not_get_through_is_sent_again_once(office, desk, fault):
    await office.call()
    office.faults["tasks/update"] = fault
    await asyncio.gather(office.ask("update", CINDER), return_exceptions=True)
    await asyncio.sleep(30 * isinstance(fault, asyncio.CancelledError))
    await asyncio.gather(office.ask("get"), office.ask("get", on=desk.a))
    assert office.heard == [CINDER]


@pytest.mark.parametrize(
    ("fields", "answers", "code"),
    [
        ({"principal": "bob"}, CINDER, -32602),
        ({"capabilities": {}}, CINDER, -32021),
        (OLDER, CINDER, -32602),
        ({}, [], -32602),
    ],
)
async def test_what_is_refused_reaches_no_server(office, fields, answers, code):
    await office.call()
    assert ((await office.ask("update", answers, **fields))["error"]["code"], office.heard) == (code, [])


async def test_the_older_protocols_tasks_pass(office):
    assert "result" in await office.ask("get", **OLDER)


async def test_the_older_protocol_does_not_reach_a_guarded_task(office):
    await office.call()
    assert await office.ask("get", **OLDER) == GONE


LOST_RECORD = [None, None, "lost request"]


async def test_a_task_that_cannot_be_recorded_is_cancelled(office, desk):
    desk.a.link.faults[:] = LOST_RECORD
    assert (await office.call(idempotency_key="k")).reason == "outcome_unknown"
    assert office.heard == ["tasks/cancel"]


async def test_a_task_that_cannot_be_recorded_is_not_made_again(office, desk):
    desk.a.link.faults[:] = LOST_RECORD
    await office.call(idempotency_key="k")
    assert (await office.call(idempotency_key="k")).reason == "outcome_unknown"
    assert (office.heard, office.made) == (["tasks/cancel"], 1)


async def test_a_store_that_is_down_lets_no_answer_through(office, desk):
    await office.call(idempotency_key="k")
    desk.b.link.down = True
    assert (await office.ask("update", CINDER)).reason == "store_unavailable"
    assert office.heard == []


async def test_a_lost_record_lets_nothing_through(office, desk):
    await office.call(idempotency_key="k")
    del desk.store._rows[desk.writes[2].id]
    assert await office.ask("update", CINDER) == GONE
    assert (await office.call(idempotency_key="k")).reason == "outcome_unknown"
    assert (office.heard, office.made) == ([], 1)


async def test_a_server_that_cannot_be_asked_gives_a_clear_outcome(office):
    await office.call(idempotency_key="k")
    outcomes = []
    for fault, send in [
        (Refused("outcome_unknown"), lambda: office.ask("update", CINDER)),
        (NotRun(), lambda: office.call(idempotency_key="k")),
        (GONE, lambda: office.ask("update", CINDER)),
        (GONE, lambda: office.ask("get")),
    ]:
        office.faults["tasks/get"] = fault
        outcomes.append((reply := await send()).reason or reply.text)
    assert (outcomes, office.heard) == (["in_progress"] * 2 + ["Task not found"] * 2, [])
    with pytest.raises(NotRun):
        await Transport().request("tasks/get", {})


@pytest.mark.parametrize("lost", [False, True])
async def test_a_record_that_changes_under_an_answer_takes_none(office, desk, monkeypatch, lost):
    async def beaten(id, *args, **kwargs):
        return desk.store._rows.clear() if lost else await desk.read(id)

    await office.call()
    monkeypatch.setattr(desk, "swap", beaten)
    assert ((await office.ask("update", CINDER)).reason, office.heard) == (None if lost else "in_progress", [])
    assert (await office.call()).reason == "outcome_unknown"


async def poll_far_past_retain(office):
    office.desk.configure(policy=Policy(retain=60))
    await office.call(idempotency_key="k")
    for _ in range(10):
        await asyncio.sleep(50_000)
        assert (await office.ask("get")).questions


async def test_a_task_keeps_its_key_however_long_it_lives(office):
    await poll_far_past_retain(office)
    assert (await office.call(idempotency_key="k")).result["status"] == "input_required"
    assert office.made == 1


async def test_a_long_lived_tasks_result_is_kept_for_retain(office):
    await poll_far_past_retain(office)
    office.finish()
    await office.ask("get")
    assert ((await office.call(fields=OLDER, idempotency_key="k")).text, office.made) == ("Booked.", 1)
    await asyncio.sleep(61)
    assert ((await office.call(idempotency_key="k")).result["resultType"], office.made) == ("task", 2)


async def test_a_retry_finds_the_failure_of_its_task(office):
    await office.call(idempotency_key="k")
    assert (await office.call(fields=OLDER, idempotency_key="k"))["error"]["code"] == -32021
    office.task = {"taskId": "T", "status": "failed", "error": {"code": 1, "message": "It broke."}}
    assert ((await office.call(fields={"capabilities": {}}, idempotency_key="k")).text, office.made) == ("It broke.", 1)


@pytest.mark.parametrize("flow", ["gone", "another's"])
async def test_a_result_is_kept_only_in_the_record_that_replays_its_task(office, desk, flow):
    await office.call(idempotency_key="k")
    del desk.store._rows[desk.writes[0].id]
    if flow == "another's":
        await desk.leg(rounds=0, idempotency_key="k")
    office.finish()
    assert Reply((await office.ask("get")).result).text == "Booked."
    assert (await desk.leg(rounds=0, idempotency_key="k")).text == "effect 0"


async def test_a_repeat_hears_that_a_task_was_started(office, desk):
    desk.configure(policy=Policy(repeat_window=60))
    await office.call()
    assert "started a task" in str(await office.call())


@pytest.mark.parametrize(("options", "warnings"), [({"tasks": False}, 0), ({"store": "none"}, 1)])
async def test_tasks_can_pass_unguarded(office, caplog, options, warnings):
    async def handler(call):
        return {"result": {"resultType": "task", "taskId": "T"}} if call.name == "book" else says("Hi.")

    endpoint = office.endpoint(Guard(**options))
    for method, name in [("tools/call", "book")] * 2 + [("tools/call", "greet"), ("prompts/get", "greet")]:
        assert "result" in await endpoint.serve(Call(method, name, {}), office.running(handler))
    assert (endpoint.guards_tasks, caplog.text.count("pass unguarded")) == (False, warnings)


def test_a_subscription_loses_its_task_ids_in_any_spelling():
    params = {"TaskIds": ["T"], "notifications": {"task_ids": ["T"], "taskIds": ["T"], "toolsListChanged": True}}
    assert without_task_ids(params) == {"notifications": {"toolsListChanged": True}}


async def test_a_retry_does_not_get_the_task_of_another_user_under_the_same_id(office):
    await office.call(idempotency_key="k")
    await office.call(fields={"principal": "bob"})
    office.finish()
    assert (await office.call(idempotency_key="k")).reason == "outcome_unknown"


async def test_held_answers_go_out_when_the_server_withdraws_the_rest(office):
    office.task["inputRequests"]["spare"] = form()
    await office.call()
    await office.ask("update", CINDER)
    del office.task["inputRequests"]["spare"]
    await office.ask("get")
    assert office.heard == [CINDER]


async def answer_after_an_unsent_answer(office):
    await office.call()
    office.faults["tasks/update"] = NotRun()
    await office.ask("update", CINDER)
    office.task["inputRequests"]["spare"] = form()
    await office.ask("update", {"spare": BASALT["room"]})
    del office.task["inputRequests"]["spare"]


async def test_an_unsent_answer_outlasts_a_later_one(office):
    await answer_after_an_unsent_answer(office)
    await asyncio.sleep(30)
    await office.ask("get")
    assert CINDER in office.heard


async def test_a_cancellation_drops_an_unsent_answer(office, desk):
    await answer_after_an_unsent_answer(office)
    await asyncio.gather(office.ask("cancel", on=desk.a), office.ask("cancel", on=desk.b))
    await asyncio.sleep(30)
    await office.ask("get")
    assert CINDER not in office.heard


async def test_a_cancellation_does_not_reopen_a_question_whose_answer_has_just_been_delivered(office):
    await office.call()
    await office.ask("update", CINDER)
    await office.ask("cancel")
    assert (await office.ask("get")).result["status"] == "working"
