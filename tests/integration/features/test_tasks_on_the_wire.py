"""Where tasks meet keys, time, the store and the older protocol, behind the proxy and `wrap`."""

import pytest

from examples.rig.wire import Reply
from tests.scene import HOUR, answers

KEYED = {"idempotency_key": "k", "ttlMs": 60_000}
WEEK = 7 * 24 * HOUR * 1000


@pytest.fixture(autouse=True)
async def depot(scene, way):
    await scene.guard_the_depot(way)


async def answer(scene, handle, said=True):
    return await scene.task("update", handle, inputResponses=answers(await scene.task("get", handle), said))


async def test_a_key_lives_as_long_as_its_task_is_answered(scene):
    handle = await scene.call(arguments := KEYED | {"questions": 14})
    for _ in range(13):
        scene.time_passes(2 * HOUR)
        await answer(scene, handle)
    assert (await scene.call(arguments)).result["taskId"] == handle.result["taskId"]


@pytest.mark.parametrize("told", [{"ttlMs": None}, {"later_ttlMs": WEEK}, {"later_ttlMs": None}, {"ttlMs": 1.0 * WEEK}])
async def test_a_keyed_task_lasts_as_long_as_the_client_was_told(scene, told):
    handle = await scene.call(arguments := KEYED | {"questions": 1} | told)
    await scene.task("get", handle)
    scene.time_passes(60 * HOUR)
    assert (await scene.call(arguments)).result["taskId"] == handle.result["taskId"]
    assert (await scene.task("get", handle)).questions


async def test_a_longer_life_is_not_told_until_it_is_recorded(scene):
    handle = await scene.call(KEYED | {"questions": 1, "later_ttlMs": WEEK})
    scene.fault("request lost")
    assert (await scene.task("get", handle)).reason == "store_unavailable"


@pytest.mark.parametrize("found_by", ["poll", "retry"])
async def test_a_keyed_task_that_the_server_dropped_is_listed_until_it_is_freed(scene, found_by):
    handle = await scene.call(arguments := KEYED | {"questions": 1})
    scene.tell_the_depot({"restart": True})
    await (scene.task("get", handle) if found_by == "poll" else scene.call(arguments))
    (stuck,) = scene.stuck()
    assert stuck["record"] in (await scene.call(arguments)).text
    assert scene.operator("free", stuck["record"]).returncode == 0
    assert ((await scene.call(arguments)).result["resultType"], scene.stuck()) == ("task", [])


async def test_a_yes_whose_write_is_in_doubt_is_not_reported_as_untaken(scene):
    handle = await scene.call(KEYED | {"questions": 1})
    asked = await scene.task("get", handle)
    scene.fault("answer lost")
    yes = await scene.task("update", handle, inputResponses=answers(asked, True))
    assert (yes.reason, "may have recorded the answer" in yes.text) == ("in_progress", True)


async def test_a_no_after_a_yes_is_told_that_the_yes_stands(scene):
    handle = await scene.call(KEYED | {"questions": 1})
    asked = await scene.task("get", handle)
    scene.fault("answer lost")
    await scene.task("update", handle, inputResponses=answers(asked, True))
    assert (await scene.task("update", handle, inputResponses=answers(asked, False))).reason == "already_answered"


@pytest.mark.parametrize("method", ["tasks/result", "tasks/get", "tasks/cancel"])
async def test_the_older_protocol_treats_a_guarded_task_as_an_unknown_one(scene, method):
    handle = await scene.call(KEYED)
    ids = (handle.result["taskId"], "unknown")
    guarded, unknown = [await scene.send(method, {"taskId": id}, user="bob", older=True) for id in ids]
    assert [(each["error"]["code"], each.text) for each in (guarded, unknown)] == [(-32602, "Task not found")] * 2


async def test_a_current_request_cannot_use_the_older_protocols_method(scene):
    handle = await scene.call(KEYED)
    assert (await scene.send("tasks/result", {"taskId": handle.result["taskId"]}, user="bob"))["error"][
        "code"
    ] == -32601


async def test_the_older_protocols_list_leaves_guarded_tasks_out(scene):
    await scene.call(KEYED)
    assert (await scene.send("tasks/list", {}, user="bob", older=True)).result["tasks"] == [{"taskId": "of 2025"}]


async def test_a_task_that_ignores_a_cancel_asks_again_for_the_answer_that_was_lost(scene):
    handle = await scene.call(KEYED | {"questions": 1})
    scene.tell_the_depot({"lose an answer": True})
    await answer(scene, handle)
    await scene.task("cancel", handle)
    await answer(scene, handle, False)
    assert ((await scene.result(handle)).text, scene.effects) == ("Not paid.", [])


async def test_a_retry_does_not_get_the_same_users_newer_task_under_its_id(scene):
    await scene.call(first := KEYED | {"order": "A", "questions": 1})
    scene.tell_the_depot({"restart": True})
    await scene.call({"order": "B", "ttlMs": 60_000})
    assert (await scene.call(first)).reason == "outcome_unknown"


@pytest.mark.parametrize("verb", ["get", "cancel"])
async def test_an_old_record_gives_no_right_to_an_unrecorded_task_with_its_id(scene, verb):
    handle = await scene.call({"order": "A", "ttlMs": 60_000})
    scene.tell_the_depot({"restart": True})
    scene.fault("request lost")
    assert (await scene.call({"order": "B", "ttlMs": 60_000}, user="bob")).reason == "outcome_unknown"
    assert Reply(await scene.task(verb, handle)).text == "Task not found"


async def test_free_refuses_the_key_of_an_unrecorded_task_that_the_server_still_has(scene):
    scene.fault("request lost", 2)
    await scene.call(arguments := KEYED | {"questions": 1})
    assert "may still be running" in (await scene.call(arguments)).text
    assert "It made a task" in scene.operator("free", scene.stuck()[0]["record"]).stderr


async def test_a_yes_to_a_forgotten_task_does_not_reach_a_newer_one_with_its_id(scene):
    handle = await scene.call({"order": "A", "ttlMs": 60_000, "questions": 1})
    asked = await scene.task("get", handle)
    scene.tell_the_depot({"restart": True})
    await scene.call({"order": "B", "ttlMs": 60_000, "questions": 1})
    await scene.task("update", handle, inputResponses=answers(asked, True))
    assert scene.effects == []
