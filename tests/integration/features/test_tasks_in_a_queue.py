"""Where FastMCP's tasks meet keys, recovery and the operator."""

import asyncio
import re

import psutil
import pytest
import redis

from examples.rig.wire import Reply
from tests.programs import LAST_RELEASE
from tests.scene import HOUR, answers
from tests.tellers import until

KEYED = {"idempotency_key": "k"}
NO_TASKS = {"elicitation": {}}


async def dies_in_its_second_step(scene, arguments, moment):
    """The task's result."""
    scene.mishap(f"dies {moment} pay")
    handle = await scene.call(arguments | {"questions": 1})
    await scene.task("update", handle, inputResponses=answers(await scene.at_rest(handle), True))
    await scene.restart_once_dead()
    return await scene.result(handle)


async def finished(scene, reply):
    return await scene.result(reply) if "taskId" in reply.result else reply


@pytest.mark.parametrize(("writes_before", "reason"), [(0, None), (1, "outcome_unknown"), (2, None)])
async def test_a_worker_that_dies_while_it_makes_a_task_leaves_at_most_one(scene, redis_url, writes_before, reason):
    scene.start_a_cashier(redis_url)
    scene.fault("dies after", writes_before)
    assert await scene.call(KEYED) is None
    await scene.restart_once_dead()
    retry = await finished(scene, await scene.call(KEYED))
    await asyncio.sleep(2)  # for the queue to deliver what it still has
    assert (retry.reason, scene.effects) == (reason, [] if reason else ["hold", "pay"])


async def test_free_refuses_a_task_that_died_in_its_second_step(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, KEYED, "before")
    (stuck,) = scene.stuck()
    assert "Step 'hold' has finished" in scene.operator("free", stuck["record"]).stderr


async def test_free_refuses_a_task_that_failed_in_its_second_step(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("fails in pay")
    assert (await scene.result(await scene.call(KEYED))).result["isError"]
    (stuck,) = scene.stuck()
    assert "Step 'hold' has finished" in scene.operator("free", stuck["record"]).stderr


async def test_a_task_that_failed_says_which_step_may_have_acted(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("fails in pay")
    assert "Step 'pay' may have acted." in (await scene.result(await scene.call(KEYED))).text


async def test_a_task_undoes_once_on_the_queues_last_attempt(scene, redis_url):
    scene.start_a_cashier(redis_url)
    assert (await scene.result(await scene.call(KEYED, tool="give_up"))).result["isError"]
    assert (scene.effects, scene.stuck()) == (["hold", "attempt", "attempt", "release"], [])


async def test_a_task_that_dies_in_its_undo_finishes_it(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("dies before release")
    handle = await scene.call(KEYED, tool="give_up")
    await scene.restart_once_dead()
    assert "has been undone" in (await scene.result(handle)).text
    assert ([effect for effect in scene.effects if effect != "attempt"], scene.stuck()) == (["hold", "release"], [])


@pytest.mark.parametrize(
    ("mode", "capabilities", "moment", "ruling"),
    [
        ("optional", {}, "before", ["--not-run"]),
        ("required", {}, "after", ["--ran", "null"]),
        ("optional", {"capabilities": NO_TASKS}, "after", ["--ran", "null"]),
    ],
)
async def test_a_settled_task_finishes_when_its_call_is_sent_again(
    scene, redis_url, mode, capabilities, moment, ruling
):
    scene.start_a_cashier(redis_url, mode=mode)
    record = re.search("[0-9a-f]{64}", (await dies_in_its_second_step(scene, KEYED, moment)).text)[0]
    assert scene.operator("settle", record, "pay", *ruling).returncode == 0
    retry = await finished(scene, await scene.call(KEYED | {"questions": 1}, **capabilities))
    assert (retry.text, scene.effects, scene.stuck()) == ("Paid", ["hold", "pay"], [])


async def test_the_record_that_the_log_names_first_leads_to_the_one_to_settle(scene, redis_url):
    cashier = scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, KEYED, "before")
    run = re.search("The outcome of record ([0-9a-f]{64})", cashier.output())[1]
    assert run != scene.stuck()[0]["record"]
    scene.operator("settle", run, "pay", "--not-run")
    assert scene.stuck()[0]["phase"] == "settled"


async def test_settle_says_that_a_task_without_a_key_cannot_go_on(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, {}, "before")
    (stuck,) = scene.stuck()
    assert "cannot go on" in scene.operator("settle", stuck["record"], "pay", "--not-run").stderr


async def test_the_last_release_does_not_start_a_settled_task_from_the_top(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, KEYED, "before")
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--not-run")
    scene.start_a_cashier(redis_url, release=LAST_RELEASE)
    assert ((await scene.call(KEYED | {"questions": 1})).reason, scene.effects) == ("outcome_unknown", ["hold"])


async def test_a_flow_that_began_outside_a_task_does_not_begin_again_in_one(scene, redis_url):
    scene.start_a_cashier(redis_url)
    asked = await scene.call(arguments := KEYED | {"questions": 1}, capabilities=NO_TASKS)
    assert ((await scene.call(arguments, asked)).text, scene.effects) == ("Paid", ["hold", "pay"])


async def test_a_task_goes_on_from_the_checkpoint_of_a_leg_that_died_outside_one(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("dies after hold")
    await scene.call(KEYED, capabilities=NO_TASKS)
    await scene.restart_once_dead()
    await asyncio.sleep(1)  # its lease
    scene.operator("settle", scene.stuck()[0]["record"], "hold", "--ran", "null")
    assert ((await scene.result(await scene.call(KEYED))).text, scene.effects) == ("Paid", ["hold", "pay"])


async def until_frozen(worker):
    await until(lambda: psutil.Process(worker.popen.pid).status() == psutil.STATUS_STOPPED)


async def test_a_worker_that_wakes_after_its_task_was_stopped_asks_nothing(scene, redis_url):
    frozen = scene.start_a_cashier(redis_url)
    scene.fault("freezes after", 5)  # the checkpoint before the first step
    handle = await scene.call(KEYED | {"questions": 1})
    await until_frozen(frozen)
    scene.start_a_cashier(redis_url)
    assert (await scene.result(handle)).reason == "outcome_unknown"
    frozen.thaw()
    await until(lambda: scene.effects)
    await asyncio.sleep(2)
    assert Reply((await scene.task("get", handle)).result).reason == "outcome_unknown"


async def test_a_worker_that_wakes_and_fails_leaves_its_successors_result(scene, redis_url):
    frozen = scene.start_a_cashier(redis_url)
    scene.mishap("freezes before look")
    handle = await scene.call(KEYED, tool="look_first")
    await until_frozen(frozen)
    scene.start_a_cashier(redis_url)
    assert (await scene.result(handle)).text == "Held"
    scene.mishap("fails in look")
    frozen.thaw()
    await until(lambda: not (scene.folder / "fails in look").exists())
    await asyncio.sleep(2)  # for its result to reach the queue
    assert ((await scene.result(handle)).text, scene.effects.count("look")) == ("Held", 1)


def forget(queue, handle, suffix=""):
    """As when FastMCP's own entries for the id expire. The queue's stays."""
    with redis.from_url(queue) as connection:
        assert connection.delete(*connection.keys(f"*:{handle.result['taskId']}{suffix}"))


async def test_a_task_whose_question_has_expired_is_no_success(scene, redis_url):
    scene.start_a_cashier(redis_url)
    handle = await scene.call(KEYED | {"questions": 1})
    await scene.at_rest(handle)
    forget(redis_url, handle, suffix=":input:*")
    replies = [await scene.result(handle), await scene.call(KEYED | {"questions": 1})]
    assert ([each.reason for each in replies], scene.effects) == (["outcome_unknown"] * 2, ["hold"])


async def hold_up_the_queue(scene):
    scene.mishap("waits in block")
    await scene.call({}, tool="block")
    await scene.held_up_in("block")


async def test_a_task_that_was_reported_as_gone_does_not_run_after_its_key_is_freed(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await hold_up_the_queue(scene)
    forget(redis_url, await scene.call(KEYED))
    assert (await scene.call(KEYED)).reason == "outcome_unknown"
    scene.operator("free", scene.stuck()[0]["record"])
    second = await scene.call(KEYED)
    scene.go_on_with("block")
    assert ((await scene.result(second)).text, scene.effects) == ("Paid", ["block", "hold", "pay"])


async def test_a_cancelled_task_does_not_resume_once_the_server_has_forgotten_it(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("waits in hold")
    handle = await scene.call(KEYED, tool="hurry")
    await scene.held_up_in("hold")
    await scene.task("cancel", handle)
    await asyncio.sleep(2)  # its lease
    scene.go_on_with("hold")
    forget(redis_url, handle)
    assert ((await scene.call(KEYED, tool="hurry")).reason, scene.effects) == ("outcome_unknown", [])


async def test_a_task_that_the_queue_timed_out_finishes_once_it_is_settled(scene, redis_url):
    scene.start_a_cashier(redis_url)
    scene.mishap("waits in pay")
    assert (await scene.at_rest(await scene.call(KEYED, tool="hurry"))).result["status"] == "failed"
    await asyncio.sleep(1)  # its lease
    scene.go_on_with("pay")
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--not-run")
    retry = await scene.result(await scene.call(KEYED, tool="hurry"))
    assert (retry.text, scene.effects, scene.stuck()) == ("Paid", ["hold", "pay"], [])


async def test_an_inherited_checkpoint_lasts_while_its_task_waits_in_the_queue(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, KEYED, "after")
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--ran", "null")
    await hold_up_the_queue(scene)
    second = await scene.call(KEYED | {"questions": 1})
    for _ in range(6):
        scene.time_passes(5 * HOUR)
        await scene.task("get", second)
    scene.go_on_with("block")
    assert ((await scene.result(second)).text, scene.effects) == ("Paid", ["hold", "pay", "block"])


@pytest.mark.parametrize("release", ["tasks", LAST_RELEASE])
async def test_a_task_that_finished_unseen_stays_shut_once_its_server_has_forgotten_it(scene, redis_url, release):
    first = scene.start_a_cashier(redis_url, release=release)
    handle = await scene.call(arguments := KEYED | {"questions": 1})
    await scene.task("update", handle, inputResponses=answers(await scene.at_rest(handle), True))
    await until(lambda: "pay" in scene.effects)
    await asyncio.sleep(1)  # for its run to be recorded
    first.kill()
    scene.start_a_cashier(redis_url)
    forget(redis_url, handle)
    assert (await scene.call(arguments)).reason == "outcome_unknown"
    assert "would run again" in scene.operator("free", scene.stuck()[0]["record"]).stderr


async def test_a_checkpoint_comes_back_from_a_task_that_was_never_recorded(scene, redis_url):
    scene.start_a_cashier(redis_url)
    await dies_in_its_second_step(scene, KEYED, "after")
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--ran", "null")
    scene.fault("request lost", 4)  # after two tries to claim, the handle and the inherited run
    await scene.call(arguments := KEYED | {"questions": 1})
    assert ((await scene.result(await scene.call(arguments))).text, scene.effects) == ("Paid", ["hold", "pay"])
