"""Careless servers with real tasks: FastMCP under `protect`, and TypeScript behind two proxies."""

import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from examples.rig import processes
from examples.rig.wire import ALL_CAPABILITIES, Reply, accept, request
from tests.integration.adapters.test_conformance import conformance
from tests.programs import node, python_with
from tests.tellers import Tellers, until
from tests.unit.gate.calls import NO, YES

TASKS = ALL_CAPABILITIES | {"extensions": {"io.modelcontextprotocol/tasks": {}}}
RULES = ("--guard", "tests.servers.shipping_rules:guard")


class Shippers(Tellers):
    def __enter__(self):
        if self.kind == "typescript":
            self.upstream = self.enter_context(processes.Process(node(), "tests/js/shipper.ts", "{port}", env=self.env))
        self.a, self.b = (worker.ready() for worker in [self.worker(), self.worker()])
        return self

    def worker(self, **env):
        if self.kind == "typescript":
            return self.enter_context(
                processes.python("mrtr_state", "proxy", self.upstream.ready().url, *RULES, env=self.env)
            )
        env = self.env | {"SHIPPER_QUEUE": self._options["queue"]} | env
        return self.enter_context(processes.python("tests.servers.shipper", env=env, exe=python_with("tasks")))

    def own_client(self, tool, arguments, answers):
        command = [python_with("tasks"), "tests/servers/tasks_client.py", self.a.url]
        if self.kind == "typescript":
            command = [node(), "tests/js/tasks_client.ts", f"{self.a.url},{self.b.url}"]
        return json.loads(
            subprocess.check_output(
                [*command, tool, json.dumps(arguments), json.dumps(answers)], cwd=processes.ROOT, timeout=60
            )
        )


class Job:
    def __init__(self, shippers, wire, tag, tool="ship", **arguments):
        self.shippers, self.wire, self.tool, self.arguments = shippers, wire, tool, {"tag": tag, **arguments}

    async def call(self, *sent, capabilities=TASKS):
        reply = await self.wire.call(self.shippers.a.url, self.tool, self.arguments, *sent, capabilities=capabilities)
        self.id = reply.result.get("taskId") or getattr(self, "id", None)
        return reply

    async def send(self, method, answers=None, on=None, **options):
        url, params = (on or self.shippers.b).url, {"taskId": options.pop("id", self.id)}
        return await self.wire.send(url, f"tasks/{method}", params, None, answers, capabilities=TASKS, **options)

    async def settled(self):
        while (task := await self.send("get")).result["status"] == "working":
            await asyncio.sleep(0.02)
        return task

    async def answer(self, count):
        (key,) = (await self.settled()).questions
        assert "error" not in await self.send(
            "update", {key: count if isinstance(count, dict) else accept(count=count)}
        )

    @property
    def effects(self):
        return self.shippers.effects(self.arguments["tag"])


@pytest.fixture(scope="module", params=["fastmcp", "typescript"])
def shippers(request, tmp_path_factory, redis_url):
    with Shippers(tmp_path_factory.mktemp("tasks"), redis_url, request.param, queue=f"{redis_url}/1") as shippers:
        yield shippers


@pytest.mark.parametrize(("answers", "effects"), [([3], [3]), ([7, 7, 3], [3]), ([7, 7, 7], [])])
def test_the_frameworks_own_client_is_asked_again_with_the_reason(shippers, tag, answers, effects):
    report = shippers.own_client("ship", {"tag": tag}, answers)
    assert (shippers.effects(tag), ("shipped 3" if effects else "no valid answer") in report["text"]) == (effects, True)
    assert ["unlucky" in text for text in report["asked"]] == [False, True, True][: len(answers)]


@pytest.mark.parametrize("answers", [(7, 9, 7), (9, 7, 9)])
async def test_the_schema_and_the_check_share_three_tries(shippers, wire, tag, answers):
    await (job := Job(shippers, wire, tag)).call()
    for count in answers:
        await job.answer(count)
    assert (Reply((await job.settled()).result).reason, job.effects) == ("invalid_answer", [])


@pytest.mark.parametrize("bad", [accept(count="3"), accept(count=True), accept(count=99), accept(), {"action": "yes"}])
async def test_an_invalid_answer_never_reaches_the_effect(shippers, wire, tag, bad):
    await (job := Job(shippers, wire, tag)).call()
    await job.answer(bad)
    await job.answer(3)
    assert ((await job.settled()).result["status"], job.effects) == ("completed", [3])


async def test_a_stranger_gets_what_an_unknown_id_gets_and_authorize_runs(shippers, wire, tag):
    await (job := Job(shippers, wire, tag)).call()
    answers = dict.fromkeys((await job.settled()).questions, accept(count=3))
    unknown = (await job.send("get", id="unknown"))["error"]
    for method in ("get", "update", "cancel"):
        assert (await job.send(method, answers, user="bob"))["error"] == unknown
    open(f"{shippers.env['TELLER_EFFECTS']}.{tag}", "w").close()
    assert ({(await job.send(method, answers)).reason for method in ("get", "update", "cancel")}, unknown["code"]) == (
        {"forbidden"},
        -32602,
    )
    assert job.effects == []


async def test_of_many_answers_on_two_workers_one_wins(shippers, wire, tag):
    await (job := Job(shippers, wire, tag)).call()
    (key,) = (await job.settled()).questions
    await asyncio.gather(
        *(job.send("update", {key: accept(count=n % 6)}, on) for n, on in enumerate([shippers.a, shippers.b] * 6))
    )
    assert (await job.settled()).result["result"]["content"][0]["text"].startswith(f"shipped {job.effects[0]}")
    assert len(job.effects) == 1


async def test_a_keyed_retry_gets_the_task_as_it_is_and_then_its_result(shippers, wire, tag):
    first = await (job := Job(shippers, wire, tag, idempotency_key=tag)).call()
    await job.settled()
    again = (await job.call()).result
    assert (again["resultType"], again["taskId"], again["status"]) == ("task", first.result["taskId"], "input_required")
    assert (await job.call(capabilities={}))["error"]["code"] == -32021
    await job.answer(3)
    text = (await job.settled()).result["result"]["content"][0]["text"]
    assert ([(await job.call(capabilities=each)).text for each in (TASKS, {})], job.effects) == ([text] * 2, [3])


async def test_a_keyed_retry_of_a_cancelled_task_makes_no_other(shippers, wire, tag):
    first = await (job := Job(shippers, wire, tag, ask=False, seconds=30, idempotency_key=tag)).call()
    await until(lambda: job.effects)
    await job.send("cancel")
    await job.settled()
    again = (await job.call()).result
    assert (again["taskId"], again["status"], job.effects) == (first.result["taskId"], "cancelled", [0])


async def test_the_gate_stands_before_a_task(shippers, wire, tag):
    job = Job(shippers, wire, f"confirm{tag}", ask=False)
    assert (await job.call((await job.call()).token, NO)).reason == "declined"
    await job.call((await job.call()).token, YES)
    assert ((await job.settled()).result["status"], job.effects) == ("completed", [0])


@pytest.fixture
def fastmcp(tmp_path, redis_url):
    with Shippers(tmp_path, redis_url, "fastmcp", queue=f"{redis_url}/2") as shippers:
        yield shippers


def test_an_interactive_handler_works_in_a_task_and_so_does_the_queues_retry(fastmcp):
    assert ("shipped 3" in fastmcp.own_client("straight", {"tag": "yes"}, [True])["text"], fastmcp.effects("yes")) == (
        True,
        [1, 2, 3],
    )
    assert ("declined" in fastmcp.own_client("straight", {"tag": "no"}, [False])["text"], fastmcp.effects("no")) == (
        True,
        [1],
    )
    assert (fastmcp.own_client("flaky", {"tag": "flaky"}, [])["text"], fastmcp.effects("flaky")) == (
        "third time",
        [1, 2, 2, 2],
    )


def test_a_transformed_tool_of_a_mounted_server_is_guarded_once(fastmcp):
    assert ("shipped 3" in fastmcp.own_client("renamed", {"tag": "t"}, [7, 3])["text"], fastmcp.effects("t")) == (
        True,
        [3],
    )


@pytest.mark.parametrize(
    ("bare", "tool", "text", "effects"),
    [
        (True, "ship", "shipped", [0, 0]),
        (False, "ship", "may or may not", [0]),
        (False, "straight", "shipped", [1, 2, 3, 3]),
    ],
)
async def test_the_queue_delivers_again_after_its_worker_is_killed(
    tmp_path, wire, redis_url, tag, bare, tool, text, effects
):
    with processes.redis(tmp_path) as queue:
        shippers = Shippers(tmp_path, redis_url, "fastmcp", queue=f"redis://127.0.0.1:{queue.ready().port}")
        try:
            shippers.a = shippers.b = shippers.worker(SHIPPER_BARE="1" * bare).ready()
            await (job := Job(shippers, wire, tag, tool, seconds=2, **{"ask": False} if tool == "ship" else {})).call()
            if tool == "straight":
                await job.answer(True)
            await until(lambda: job.effects[-1:] == effects[-1:])
            shippers.a.kill()
            await asyncio.to_thread(shippers.a.start().ready)  # Meanwhile the client sees its connection close.
            assert (text in str((await job.settled()).result["result"]), job.effects) == (True, effects)
        finally:
            shippers.close()


async def test_a_task_that_is_gone_is_not_made_again(tmp_path, wire, redis_url, tag):
    with Shippers(tmp_path, redis_url, "typescript") as shippers:
        await (job := Job(shippers, wire, tag, ask=False, seconds=30, ttlMs=100, idempotency_key=tag)).call()
        while "error" not in await job.send("get"):
            await asyncio.sleep(0.05)
        assert ((await job.call()).reason, job.effects) == ("outcome_unknown", [0])


async def test_through_wrap(tmp_path, tag):
    (effects := tmp_path / "effects").touch()
    command = [
        "env",
        f"TELLER_EFFECTS={effects}",
        sys.executable,
        "-m",
        "mrtr_state",
        "wrap",
        *RULES,
        "--",
        node(),
        "tests/js/shipper.ts",
    ]
    wrap = await asyncio.create_subprocess_exec(*command, stdin=-1, stdout=-1, cwd=processes.ROOT)

    async def send(url, method, params, token=None, answers=None, capabilities=None):
        body, _ = request(method, params | ({"inputResponses": answers} if answers else {}), None, capabilities)
        wrap.stdin.write(json.dumps(body).encode() + b"\n")
        return Reply(json.loads(await wrap.stdout.readline()))

    job = Job(SimpleNamespace(b=SimpleNamespace(url="")), SimpleNamespace(send=send), tag)
    job.id = (await send("", "tools/call", {"name": "ship", "arguments": job.arguments}, capabilities=TASKS)).result[
        "taskId"
    ]
    for count in (9, 7, 3):
        await job.answer(count)
    assert ((await job.settled()).result["status"], effects.read_text()) == ("completed", f"{tag} 3\n")
    wrap.stdin.close()
    await wrap.wait()


SCENARIOS = """
    lifecycle capability-negotiation wire-fields request-state-removal mrtr-input request-headers dispatch-and-envelope
    status-notifications required-task-error mrtr-composition
"""


@pytest.fixture(scope="module")
def bare_and_guarded():
    with (
        processes.Process(node(), "tests/js/shipper.ts", "{port}") as bare,
        processes.python("mrtr_state", "proxy", bare.url, "--audience", "teller", "--anonymous") as guarded,
    ):
        assert conformance("list").count("- tasks-") == len(SCENARIOS.split())
        yield bare.ready().url, guarded.ready().url


@pytest.mark.parametrize("name", SCENARIOS.split())
def test_a_conformance_scenario_is_the_same_through_the_guard(bare_and_guarded, tmp_path, name):
    def checks(url, folder):
        conformance("server", "--url", url, "--scenario", f"tasks-{name}", "-o", folder, check=False)
        return [
            (check["id"], check["status"], check.get("errorMessage"))
            for check in json.loads(next(folder.rglob("checks.json")).read_text())
        ]

    bare, guarded = (checks(url, tmp_path / str(number)) for number, url in enumerate(bare_and_guarded))
    assert "FAILURE" not in str(bare) and [check[:2] for check in guarded] == [check[:2] for check in bare], guarded
