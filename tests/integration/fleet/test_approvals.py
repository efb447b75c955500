"""Approvals on each shared store, and beside a worker of the last release, which knows none."""

import asyncio
import json
import os
import subprocess

import pytest

from examples.rig import processes
from examples.rig.wire import accept
from tests.manager import Manager
from tests.programs import LAST_RELEASE, python_with
from tests.tellers import Tellers

OWN_SOURCE = {"PYTHONPATH": ""}  # for a process of the last release


@pytest.fixture(scope="module", params=["sqlite", "redis", "postgres"])
def fleet(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("approvals"), request.param
    store = f"sqlite:///{folder}/state.db" if kind == "sqlite" else request.getfixturevalue(f"{kind}_url")
    fleet = Tellers(folder, store)

    def clerk(backend, env, **options):
        env = fleet.env | env | {"CLERK_BACKEND": backend}
        return fleet.enter_context(processes.python("tests.servers.clerk", env=env, **options))

    try:
        fleet.a, fleet.b = (clerk(backend, {"CLERK_APPROVES": "1"}) for backend in ("sealed", "opaque"))
        fleet.old = clerk("sealed", OWN_SOURCE, exe=python_with(LAST_RELEASE))
        for worker in (fleet.a, fleet.b, fleet.old):
            worker.ready()
        yield fleet
    finally:
        fleet.close()


@pytest.fixture
async def manager(fleet):
    async with Manager(fleet) as manager:
        yield manager


def yes(key):
    return {key: accept(**{key: True})}


async def approved(manager, flow):
    assert ((await flow.start()).reason, flow.effects) == ("awaiting_approval", [])
    await manager.decide(flow.arguments["tag"], True)
    return flow


def listed_by_the_last_release(fleet):
    command = [python_with(LAST_RELEASE), "-m", "mrtr_state", "list", "--json"]
    lines = subprocess.check_output(command, env=os.environ | fleet.env | OWN_SOURCE, text=True).splitlines()
    return {each["record"]: each for each in map(json.loads, lines)}


async def test_twenty_calls_on_one_yes_have_one_effect(fleet, manager, wire, tag):
    flow = await approved(manager, fleet.flow(wire, tag, "shred"))
    replies = await asyncio.gather(*(flow.start(on=worker) for worker in [fleet.a, fleet.b] * 10))
    assert (flow.effects, [reply.reason for reply in replies].count("awaiting_approval")) == ([0], 19)


async def test_a_no_holds_on_another_worker(fleet, manager, wire, tag):
    await (flow := fleet.flow(wire, tag, "shred")).start()
    await manager.decide(tag, False)
    assert ((await flow.start(on=fleet.b)).reason, flow.effects) == ("declined", [])


async def test_the_last_releases_list_passes_over_approvals(fleet, manager, wire, tag):
    before = listed_by_the_last_release(fleet)
    await (await approved(manager, fleet.flow(wire, tag, "shred", idempotency_key=tag))).start()
    new = [each for id, each in listed_by_the_last_release(fleet).items() if id not in before]
    assert [(each["name"], each["phase"]) for each in new] == [("shred", "ended")]


@pytest.mark.parametrize("worker", ["a", "b"], ids=["sealed", "opaque"])
async def test_the_last_release_finishes_a_marked_flow(fleet, manager, wire, tag, worker):
    flow = await approved(manager, fleet.flow(wire, tag))
    await flow.start(on=getattr(fleet, worker))
    flow.token = (await flow.answer(yes("first"), on=getattr(fleet, worker))).token
    assert ((await flow.answer(yes("second"), on=fleet.old)).reason, flow.effects) == (None, [1, 2])


async def test_the_last_release_replays_a_marked_record(fleet, manager, wire, tag):
    await (flow := await approved(manager, fleet.flow(wire, tag, "shred", idempotency_key=tag))).start()
    assert ((await flow.start(on=fleet.old)).replayed, flow.effects) == (True, [0])


async def test_a_flow_whose_mark_the_last_release_dropped_needs_another_yes(fleet, manager, wire, tag):
    await (flow := await approved(manager, fleet.flow(wire, tag))).start()
    flow.token = (await flow.answer(yes("first"), on=fleet.old)).token
    assert ((await flow.answer(yes("second"))).reason, flow.effects) == ("awaiting_approval", [1])
    await manager.decide(tag, True)
    assert ((await flow.answer(yes("second"))).reason, flow.effects) == (None, [1, 2])
