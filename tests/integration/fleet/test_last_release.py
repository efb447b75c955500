"""A deploy: a worker of an earlier release and one of this checkout, on one store."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

from examples.rig import processes
from examples.rig.wire import accept
from tests.desk import unmarked
from tests.programs import LAST_RELEASE, NOT_THIS_CHECKOUT, python_with
from tests.tellers import Tellers, until

FIRST_RELEASE = "release"  # 75db2dc, which has no gate, no checkpoints and no PostgreSQL
LAST = [f"{LAST_RELEASE}-{store}" for store in ("sqlite", "redis", "postgres")]
FIRST = [f"{FIRST_RELEASE}-{store}" for store in ("sqlite", "redis")]
NO = {"confirm": accept(confirm=False)}
with_a_gate = pytest.mark.parametrize("fleet", LAST, indirect=True, scope="module")


@pytest.fixture(scope="module", params=LAST + FIRST)
def fleet(request, tmp_path_factory, backend):
    folder, (release, kind) = tmp_path_factory.mktemp("deploy"), request.param.split("-")
    store = f"sqlite:///{folder}/state.db" if kind == "sqlite" else request.getfixturevalue(f"{kind}_url")
    fleet, pythons = Tellers(folder, store), {"old": python_with(release), "new": sys.executable}
    fleet.release = release
    env = fleet.env | {"CLERK_BACKEND": backend}
    paths = {"old": NOT_THIS_CHECKOUT, "new": {}}
    try:
        fleet.by_age = {
            age: fleet.enter_context(processes.python("tests.servers.clerk", env=env | paths[age], exe=exe))
            for age, exe in pythons.items()
        }
        yield fleet
    finally:
        fleet.close()


@pytest.fixture(params=["old new", "new old"])
def pair(request, fleet):
    return [fleet.by_age[age].ready() for age in request.param.split()]


def yes(key):
    return {key: accept(**{key: True})}


@pytest.mark.parametrize("release", [FIRST_RELEASE, LAST_RELEASE])
def test_the_old_worker_does_not_run_this_checkout(release):
    command = [python_with(release), "-c", "import mrtr_state; print(mrtr_state.__file__)"]
    env = os.environ | NOT_THIS_CHECKOUT
    assert f".tools/{release}/" in subprocess.check_output(command, cwd=processes.ROOT, env=env, text=True)


@pytest.mark.parametrize("keyed", [False, True])
async def test_a_flow_begun_on_either_finishes_on_the_other_with_one_effect(fleet, pair, wire, tag, keyed):
    one, other = pair
    flow = fleet.flow(wire, tag, idempotency_key=tag * keyed)
    await flow.start(on=one)
    flow.token = (await flow.answer({"first": accept(first="no boolean")}, on=other)).token
    flow.token = (await flow.answer(yes("first"), on=one)).token
    replies = await asyncio.gather(*(flow.answer(yes("second"), on=worker) for worker in [other, one] * 4))
    replies += [await flow.start(on=worker) for worker in pair if keyed]
    assert replies[0].text.startswith("did 1 and 2")
    assert ([unmarked(reply) for reply in replies], flow.effects) == ([unmarked(replies[0])] * len(replies), [1, 2])


@pytest.mark.parametrize(("prefix", "reason", "effects"), [("", "outcome_unknown", [1, 2]), ("rerun", None, [1, 2, 2])])
async def test_either_treats_the_others_crash_as_its_own(fleet, pair, wire, tag, prefix, reason, effects):
    one, other = pair
    flow = fleet.flow(wire, prefix + tag, idempotency_key=tag, seconds=0.3)
    await flow.start(on=other)
    flow.token = (await flow.answer(yes("first"), on=other)).token
    leg = asyncio.create_task(flow.answer(yes("second"), on=one))
    await until(lambda: len(flow.effects) == 2)
    one.freeze()
    try:
        assert ((await flow.start(on=other)).reason, flow.effects) == (reason, effects)
    finally:
        one.thaw()
        await leg


@pytest.mark.parametrize("asked_again", [False, True])
async def test_a_no_to_the_gate_runs_nothing_on_the_old_worker(fleet, wire, tag, asked_again):
    old, new = (fleet.by_age[age].ready().url for age in ("old", "new"))
    token = (await wire.call(new, "shred", {"tag": tag})).token
    if asked_again:
        token = (await wire.call(old, "shred", {"tag": tag}, token, {})).token or token
    reply = await wire.call(old, "shred", {"tag": tag}, token, NO)
    assert "error" in reply if fleet.release == FIRST_RELEASE else reply.reason == "declined"
    assert ((await wire.call(new, "shred", {"tag": tag}, token, NO)).reason, fleet.effects(tag)) == ("declined", [])


@with_a_gate
async def test_a_yes_to_the_others_gate_runs_the_tool_once(fleet, pair, wire, tag):
    one, other = pair
    await (flow := fleet.flow(wire, tag, "shred")).start(on=one)
    replies = [await flow.answer(yes("confirm"), on=worker) for worker in (other, one)]
    assert ([(each.reason, each.replayed) for each in replies], flow.effects) == ([(None, False), (None, True)], [0])


@with_a_gate
async def test_a_code_from_the_others_gate_runs_the_tool_once(fleet, pair, wire, tag):
    one, other = pair
    asked = await (flow := fleet.flow(wire, tag, "shred")).start(on=one, capabilities={})
    flow.arguments["confirmation_code"] = asked.result["_meta"]["mrtr-state/confirmation-code"]
    reasons = [(await flow.start(on=worker, capabilities={})).reason for worker in (other, one)]
    assert (reasons, flow.effects) == ([None, "repeated"], [0])


@with_a_gate
async def test_a_repeat_window_opened_on_either_holds_on_the_other(fleet, pair, wire, tag):
    one, other = pair
    first = await (flow := fleet.flow(wire, tag, "mail")).start(on=one)
    assert "already ran" in (await flow.start(on=other)).questions["confirm"]["params"]["message"]
    refused = await flow.answer(NO, on=other)
    assert (refused.reason, first.text in str(refused), flow.effects) == ("repeated", True, [0])


@with_a_gate
async def test_a_yes_to_the_others_repeat_question_runs_it_once_more(fleet, pair, wire, tag):
    one, other = pair
    await (flow := fleet.flow(wire, tag, "mail")).start(on=one)
    await flow.start(on=other)
    replies = [await flow.answer(yes("confirm"), on=worker) for worker in (one, other)]
    assert ([reply.replayed for reply in replies], flow.effects) == ([False, True], [0, 0])


@with_a_gate
async def test_identical_calls_on_both_at_once_have_one_effect(fleet, wire, tag):
    flow, workers = fleet.flow(wire, tag, "mail"), [worker.ready() for worker in fleet.by_age.values()]
    replies = await asyncio.gather(*(flow.start(on=worker) for worker in workers * 5))
    assert (flow.effects, sum("confirm" in reply.questions for reply in replies)) == ([0], 9)


async def test_a_settled_step_goes_on_only_on_a_worker_that_knows_checkpoints(fleet, wire, tag):
    old, new = (fleet.by_age[age].ready() for age in ("old", "new"))
    flow = fleet.flow(wire, tag, idempotency_key=tag, seconds=30)
    await flow.start(on=old)
    flow.token = (await flow.answer(yes("first"), on=old)).token
    leg = asyncio.create_task(flow.answer(yes("second"), on=new))
    await until(lambda: len(flow.effects) == 2)
    new.kill()
    await asyncio.gather(leg, asyncio.to_thread(new.start().ready), return_exceptions=True)
    record = re.search("[0-9a-f]{64}", (await flow.start(on=old)).text)[0]
    settle = [sys.executable, "-m", "mrtr_state", "settle", record, "book", "--ran", "2", "--rerun-handler"]
    subprocess.run(settle, env=os.environ | fleet.env, check=True)
    replies = [await flow.start(on=worker) for worker in (old, new, old)]
    if fleet.release == FIRST_RELEASE:
        expected = [("outcome_unknown", False), (None, False), (None, True)]
    else:
        expected = [(None, False), (None, True), (None, True)]
    assert ([(reply.reason, reply.replayed) for reply in replies], flow.effects) == (expected, [1, 2])
