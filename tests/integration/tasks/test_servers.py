"""Careless servers with real tasks: FastMCP under `protect`, and TypeScript behind two proxies."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest

from examples.rig import processes
from examples.rig.wire import Reply, request
from tests.integration.adapters.test_conformance import conformance
from tests.integration.tasks.shippers import RULES, TASKS, Job, Shippers
from tests.programs import node
from tests.tellers import until
from tests.unit.gate.calls import NO, YES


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
async def test_a_task_has_three_tries_whichever_rule_an_answer_breaks(shippers, wire, tag, answers):
    await (job := Job(shippers, wire, tag)).call()
    for count in answers:
        await job.answer(count)
    assert (Reply((await job.settled()).result).reason, job.effects) == ("invalid_answer", [])


@pytest.fixture
async def keyed(shippers, wire, tag):
    """Its question is open."""
    await (job := Job(shippers, wire, tag, idempotency_key=tag)).call()
    await job.settled()
    return job


async def test_a_keyed_retry_gets_the_task_as_it_is(keyed):
    id, again = keyed.id, (await keyed.call()).result
    assert (again["resultType"], again["taskId"], again["status"]) == ("task", id, "input_required")


async def test_a_keyed_retry_of_an_open_task_needs_the_extension(keyed):
    assert (await keyed.call(capabilities={}))["error"]["code"] == -32021


async def test_a_keyed_retry_of_a_finished_task_gets_its_result(keyed):
    for each in (TASKS, {}):  # Retries while it is open change nothing.
        await keyed.call(capabilities=each)
    await keyed.answer(3)
    text = (await keyed.settled()).result["result"]["content"][0]["text"]
    assert ([(await keyed.call(capabilities=each)).text for each in (TASKS, {})], keyed.effects) == ([text] * 2, [3])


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


@pytest.fixture(scope="module")
def fastmcp(tmp_path_factory, redis_url):
    with Shippers(tmp_path_factory.mktemp("tasks"), redis_url, "fastmcp", queue=f"{redis_url}/2") as shippers:
        yield shippers


@pytest.mark.parametrize(("answer", "text", "effects"), [(True, "shipped 3", [1, 2, 3]), (False, "declined", [1])])
def test_an_interactive_handler_works_in_a_task(fastmcp, tag, answer, text, effects):
    report = fastmcp.own_client("straight", {"tag": tag}, [answer])
    assert (text in report["text"], fastmcp.effects(tag)) == (True, effects)


def test_the_queues_retry_runs_only_the_step_that_failed(fastmcp, tag):
    report = fastmcp.own_client("flaky", {"tag": tag}, [])
    assert (report["text"], fastmcp.effects(tag)) == ("third time", [1, 2, 2, 2])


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
