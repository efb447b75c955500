"""Where the gate and keys meet steps, time, recovery, and a server that turns a request away."""

import asyncio

import pytest

NO_TASKS = {"capabilities": {"elicitation": {}}}
MUTE = {"capabilities": {}}
YES = {"sure": {"action": "accept", "content": {"sure": True}}}


def question(reply):
    """With its lines joined."""
    return " ".join(next(iter(reply.questions.values()))["params"]["message"].split())


async def test_a_leg_that_ran_a_step_counts_for_the_window(scene, redis_url):
    scene.start_a_cashier(redis_url, repeat_window=60)
    first, *repeats = [await scene.call({"questions": 1}, **NO_TASKS) for _ in range(3)]
    assert ["a part of it may have run" in question(each) for each in repeats] == [True, True]
    assert ((await scene.call({"questions": 1}, first, **NO_TASKS)).text, scene.effects) == ("Paid", ["hold", "pay"])


async def test_a_hand_written_leg_that_got_an_answer_counts_for_the_window(scene, way):
    await scene.guard_the_depot(way, repeat_window=60)
    await scene.call(arguments := {"questions": 2, "holds": True}, await scene.call(arguments))
    assert ("may have run" in question(await scene.call(arguments)), scene.effects) == (True, ["hold"])


async def test_a_takeover_gives_way_to_the_same_call_that_ran_meanwhile(scene, redis_url):
    scene.start_a_cashier(redis_url, repeat_window=60)
    first = await scene.call({}, tool="pay_later")
    scene.fault("dies after")  # its claim, before the window has heard of it
    await scene.call({}, first, tool="pay_later")
    await scene.restart_once_dead()
    await scene.call({}, await scene.call({}, tool="pay_later"), tool="pay_later")
    assert ((await scene.call({}, first, tool="pay_later")).reason, scene.effects) == ("repeated", ["pay"])


async def test_a_takeover_finishes_its_steps_though_a_repeat_got_its_yes_meanwhile(scene, redis_url):
    scene.start_a_cashier(redis_url, repeat_window=60)
    first = await scene.call({}, tool="pay_later")
    scene.mishap("dies before pay")
    await scene.call({}, first, tool="pay_later")
    await scene.restart_once_dead()
    reply = None
    for _ in range(3):  # the call, the gate's question and its own
        reply = await scene.call({}, reply, tool="pay_later")
    scene.operator("settle", scene.stuck()[0]["record"], "pay", "--not-run")
    assert ((await scene.call({}, first, tool="pay_later")).text, scene.effects) == ("Paid", ["pay", "pay"])


async def test_a_yes_that_a_takeover_may_act_on_is_not_reported_as_untaken(scene):
    await scene.guard_the_depot("proxy", confirm=True, rerun_after_crash=True)
    asked = await scene.call(arguments := {"idempotency_key": "k"})
    scene.fault("answer lost for good")
    yes = await scene.call(arguments, asked)
    scene.worker = scene.another_proxy()
    await asyncio.sleep(1)  # its lease
    await scene.call(arguments)
    assert (yes.reason, scene.effects) == ("in_progress", ["pay"])


async def test_a_takeover_that_needs_a_new_code_does_not_say_that_nothing_ran(scene):
    await scene.guard_the_depot("proxy", confirm=True, relay=True, repeat_window=60, rerun_after_crash=True)
    code = {"confirmation_code": (await scene.call({}, **MUTE)).result["_meta"]["mrtr-state/confirmation-code"]}
    scene.fault("dies before", 2)  # after its claim, the window's claim and the effect
    await scene.call(code, **MUTE)
    await scene.restart_once_dead()
    again = (await scene.call(code, **MUTE)).text
    assert ("may have run" in again, "has not run" in again, scene.effects) == (True, False, ["pay"])


async def test_a_code_that_is_sent_again_after_ttl_does_not_say_that_nothing_ran(scene, way):
    await scene.guard_the_depot(way, confirm=True, relay=True)
    code = {"confirmation_code": (await scene.call({}, **MUTE)).result["_meta"]["mrtr-state/confirmation-code"]}
    await scene.call(code, **MUTE)
    scene.time_passes(601)
    late = (await scene.call(code, **MUTE)).text
    assert ("may have run" in late, "did not run" in late, scene.effects) == (True, False, ["pay"])


GUARDED_BY = [({}, {"idempotency_key": "k"}), ({"repeat_window": 60}, {})]


@pytest.mark.parametrize(("policy", "arguments"), GUARDED_BY)
@pytest.mark.parametrize("rejection", [[400, -32022], [400, -32021], [200, -32021], [200, -32020]])
async def test_a_call_that_the_server_turned_away_runs_once_corrected(scene, way, policy, arguments, rejection):
    await scene.guard_the_depot(way, **policy)
    scene.tell_the_depot({"reject": rejection})
    assert (await scene.call(arguments))["error"]["code"] == rejection[1]
    assert ((await scene.call(arguments)).text, scene.effects) == ("Paid ", ["pay"])


@pytest.mark.parametrize(("policy", "arguments"), GUARDED_BY)
async def test_a_call_on_a_session_that_the_server_has_lost_runs_once_on_a_new_one(scene, policy, arguments):
    await scene.guard_the_depot("proxy", **policy)
    scene.tell_the_depot({"reject": [404, -32001]})
    assert (await scene.call(arguments, older=True))["error"]["code"] == -32001
    assert ((await scene.call(arguments, older=True)).text, scene.effects) == ("Paid ", ["pay"])


async def test_a_yes_is_not_spent_by_a_rejection(scene, way):
    await scene.guard_the_depot(way, confirm=True)
    asked = await scene.call({})
    scene.tell_the_depot({"reject": [400, -32021]})
    await scene.call({}, asked)
    assert ((await scene.call({}, asked)).text, scene.effects) == ("Paid ", ["pay"])


async def test_a_rejection_of_a_later_question_does_not_let_the_leg_run_again(scene, way):
    await scene.guard_the_depot(way)
    asked = await scene.call(arguments := {"questions": 2, "holds": True, "needs_sampling": True})
    replies = [await scene.call(arguments, asked) for _ in range(2)]
    assert ([each.reason for each in replies], scene.effects) == (["outcome_unknown"] * 2, ["hold"])


async def test_wrap_drops_answers_that_come_without_a_token(scene):
    await scene.guard_the_depot("wrap", options=())
    reply = await scene.send("tools/call", {"name": "pay", "arguments": {"questions": 1}, "inputResponses": YES})
    assert (list(reply.questions), scene.effects) == (["sure"], [])


async def test_wrap_asks_before_a_tool_that_the_hosts_latest_list_shows_as_destructive(scene):
    await scene.guard_the_depot("wrap", options=["--confirm-destructive"])
    await scene.call({})
    scene.tell_the_depot({"destructive": True})
    await scene.send("tools/list", {})
    assert (list((await scene.call({})).questions), scene.effects) == (["confirm"], ["pay"])
