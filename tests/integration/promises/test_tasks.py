"""Promises 10 and 12 of SECURITY.md, on every way in that has tasks."""

import asyncio
from pathlib import Path

import pytest

from examples.rig import processes
from examples.rig.wire import accept
from tests.integration.promises.ways import USER, WAYS, Wrap, wrap_command
from tests.integration.tasks.shippers import Job, Shippers
from tests.manager import Manager
from tests.programs import program

LEFT_OUT = {
    "handle": "`Guard.handle` does not guard tasks.",
    "lowlevel": "The Python SDK has no server for tasks.",
    "mcpserver": "The Python SDK has no server for tasks.",
}
WITH_TASKS = [way for way in WAYS if way not in LEFT_OUT]
METHODS = ("get", "update", "cancel")


class WrappedShipper(Shippers):
    """One worker: a task lives in the server that made it, and each `wrap` has its own."""

    def __enter__(self):
        command = wrap_command(("--guard", "tests.servers.shipping_rules_for_stdio:guard"), "tests/js/shipper.ts")
        self.a = self.b = self.enter_context(Wrap(command, self.env | {"SHIPPER_USER_IN_META": USER})).ready()
        return self


def fleet_for(way, folder, store, queue):
    kind = "typescript" if way == "proxy" else way
    return (WrappedShipper if kind == "wrap" else Shippers)(folder, store, kind, queue=queue)


@pytest.fixture(scope="module", params=WITH_TASKS)
def shippers(request, tmp_path_factory, redis_url):
    queue = f"{redis_url}/{3 + WAYS.index(request.param)}"
    with fleet_for(request.param, tmp_path_factory.mktemp("tasks"), redis_url, queue) as shippers:
        yield shippers


@pytest.fixture
async def job(shippers, wire, tag):
    """Its `question` is open."""
    await (job := Job(shippers, wire, tag)).call()
    (job.question,) = (await job.settled()).questions
    return job


class TestPromise10Tasks:
    """A task is its owner's alone, and gets one valid answer to each question."""

    async def test_a_stranger_gets_what_an_unknown_id_gets(self, job):
        unknown = (await job.send("get", id="unknown"))["error"]
        for method in METHODS:
            assert (await job.send(method, {job.question: accept(count=3)}, user="bob"))["error"] == unknown
        assert (unknown["code"], (await job.settled()).result["status"], job.effects) == (-32602, "input_required", [])

    async def test_authorize_runs_on_each_request_for_a_task(self, job, shippers, tag):
        Path(f"{shippers.env['TELLER_EFFECTS']}.{tag}").touch()
        reasons = {(await job.send(method, {job.question: accept(count=3)})).reason for method in METHODS}
        assert (reasons, job.effects) == ({"forbidden"}, [])

    @pytest.mark.parametrize(
        "bad", [accept(count="3"), accept(count=True), accept(count=99), accept(), {"action": "yes"}]
    )
    async def test_an_invalid_answer_never_reaches_the_effect(self, job, bad):
        await job.answer(bad)
        await job.answer(3)
        assert ((await job.settled()).result["status"], job.effects) == ("completed", [3])

    async def test_of_many_answers_on_two_workers_one_wins(self, job, shippers):
        workers = enumerate([shippers.a, shippers.b] * 6)
        await asyncio.gather(*(job.send("update", {job.question: accept(count=n % 6)}, on) for n, on in workers))
        assert (await job.settled()).result["result"]["content"][0]["text"].startswith(f"shipped {job.effects[0]}")
        assert len(job.effects) == 1


class TestPromise12Approvals:
    """A task is made only after a person's yes, and one yes makes one task."""

    @pytest.fixture(scope="class", params=WITH_TASKS)
    @classmethod
    def shippers(cls, request, tmp_path_factory):
        """On a Redis of their own, where no other worker takes their tasks."""
        folder = tmp_path_factory.mktemp("approved")
        with processes.redis(folder, program=program("redis-server")) as server:
            url = f"redis://127.0.0.1:{server.ready().port}"
            fleet = fleet_for(request.param, folder, url, f"{url}/1")
            fleet.env["SHIPPER_APPROVALS"] = "1"
            with fleet:
                yield fleet

    @pytest.fixture
    async def manager(self, shippers):
        async with Manager(shippers) as manager:
            yield manager

    async def test_a_denied_call_makes_no_task(self, shippers, manager, wire, tag):
        job = Job(shippers, wire, tag, ask=False)
        assert ((await manager.answer(tag, job.call(), False)).reason, job.id, job.effects) == ("declined", None, [])

    async def test_one_yes_makes_one_task(self, shippers, manager, wire, tag):
        job = Job(shippers, wire, tag, ask=False)
        calls = asyncio.gather(*(job.call() for _ in range(5)))
        await manager.decide(tag, True)
        handles = [reply for reply in await manager.answer(tag, calls, False) if "taskId" in reply.result]
        assert (len(handles), (await job.settled()).result["status"], job.effects) == (1, "completed", [0])

    async def test_an_approved_task_goes_on_to_its_own_question(self, shippers, manager, wire, tag):
        await manager.answer(tag, (job := Job(shippers, wire, tag)).call(), True)
        await job.answer(3)
        assert ((await job.settled()).result["status"], job.effects) == ("completed", [3])
