"""A deploy: a worker of the last release and one of this checkout, on one store."""

import asyncio
import os
import re
import subprocess
import sys

import pytest

from examples.rig import processes
from examples.rig.wire import accept
from tests.desk import unmarked
from tests.programs import python_with
from tests.tellers import Tellers, until


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def fleet(request, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("deploy")
    store = f"sqlite:///{folder}/state.db" if request.param == "sqlite" else request.getfixturevalue("redis_url")
    fleet, pythons = Tellers(folder, store), {"old": python_with("release"), "new": sys.executable}
    env = fleet.env | {"CLERK_BACKEND": backend}
    try:
        fleet.by_age = {
            age: fleet.enter_context(processes.python("tests.servers.clerk", env=env, exe=exe))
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


def test_the_old_worker_does_not_run_this_checkout():
    code = "import mrtr_state.leg as leg; print(leg.__file__)"
    assert b".tools/release" in subprocess.check_output([python_with("release"), "-c", code], cwd=processes.ROOT)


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
    no = {"confirm": accept(confirm=False)}
    assert "error" in await wire.call(old, "shred", {"tag": tag}, token, no)
    assert ((await wire.call(new, "shred", {"tag": tag}, token, no)).reason, fleet.effects(tag)) == ("declined", [])


async def test_the_old_worker_refuses_a_step_in_doubt_that_the_new_one_can_settle(fleet, wire, tag):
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
    assert ([reply.reason for reply in replies], replies[2].replayed, flow.effects) == (
        ["outcome_unknown", None, None],
        True,
        [1, 2],
    )
