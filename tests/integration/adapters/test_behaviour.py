"""One suite for every adapter: two worker processes on Redis."""

import asyncio

import pytest

from examples.rig.wire import accept
from tests.clients import User, python_client
from tests.desk import INVALID, nested, unmarked
from tests.tellers import THREE, Tellers, until


@pytest.fixture(scope="module", params=["mcpserver", "lowlevel", "fastmcp", "asgi", "proxy"])
def tellers(request, tmp_path_factory, redis_url, backend):
    with Tellers(tmp_path_factory.mktemp("teller"), redis_url, request.param, backend=backend) as tellers:
        yield tellers


@pytest.fixture
async def flow(tellers, wire, tag):
    flow = tellers.flow(wire, tag)
    await flow.start()
    return flow


async def test_the_state_is_hidden_and_comes_back_on_another_worker(flow, tag):
    assert tag not in flow.token
    assert (await flow.answer()).text.startswith(f"state plain {tag}, ")
    assert flow.effects == [3]


async def test_the_official_client_notices_nothing_and_gets_progress_while_the_tool_runs(tellers, tag):
    user, heard = User({"count": 2}), asyncio.Event()

    async def progress(*_):
        heard.set()

    async with python_client(tellers.a.url, tellers.b.url, elicitation_callback=user) as client:
        call = asyncio.create_task(client.call_tool("act", {"tag": tag, "seconds": 0.5}, progress_callback=progress))
        await asyncio.wait_for(heard.wait(), 30)
        assert not call.done()
        assert not (await call).is_error
    assert (user.asked, client.legs, tellers.effects(tag)) == (["How many?"], [0, 1], [2])


async def test_a_resend_gets_the_same_reply_and_another_answer_does_not(flow, tellers):
    first, again = await flow.answer(), await flow.answer(on=tellers.a)
    assert unmarked(first) == unmarked(again)
    assert (first.replayed, again.replayed, again["id"] - first["id"]) == (False, True, 1)
    assert (await flow.answer({"count": accept(count=4)})).reason == "already_answered"
    assert flow.effects == [3]


async def test_concurrent_copies_have_one_effect(tellers, wire, tag):
    flow = tellers.flow(wire, tag, seconds=0.1)
    await flow.start()
    replies = await asyncio.gather(*(flow.answer(on=worker) for worker in [tellers.a, tellers.b] * 16))
    assert (len({reply.text for reply in replies}), flow.effects) == (1, [3])


async def test_a_dropped_connection_does_not_stop_a_claimed_leg(tellers, wire, tag):
    flow = tellers.flow(wire, tag, seconds=0.4)
    (await flow.running()).cancel()
    again = await flow.answer(on=tellers.a)
    assert (again.replayed, again.text[:5], flow.effects) == (True, "state", [3])


async def test_a_foreign_or_forged_token_gets_the_one_error_and_spends_nothing(flow, tellers, wire, tag):
    url, token = tellers.b.url, flow.token
    forged = [f"plain {tag}", "", token[:-2], token + "=", f" {token}", "x" * 100_000, 7, [token], {"a": 1}]
    replies = [await wire.call(url, "act", flow.arguments, each, THREE) for each in forged]
    replies.append(await flow.answer(user="mallory"))
    replies.append(await wire.call(url, "act", {"tag": tag, "seconds": 0}, token, THREE))
    replies.append(await wire.send(url, "prompts/get", {"name": "brief", "arguments": flow.arguments}, token, THREE))
    assert [reply["error"] for reply in replies] == [INVALID["error"]] * 12
    assert flow.effects == []
    await flow.answer()
    assert flow.effects == [3]


async def test_an_answer_without_a_token_is_dropped(flow):
    flow.token = None
    assert (list((await flow.answer()).questions), flow.effects) == (["count"], [])


@pytest.mark.parametrize(
    "answers",
    [None, [], "x", {"count": 3}, {"count": {"action": "accept"}}]
    + [{"count": accept(count=value)} for value in ("3", True, 9, 1e300, "x" * 100_000, nested(100))],
    ids=lambda answers: str(answers)[:50],
)
async def test_a_bad_answer_is_asked_again(flow, answers):
    again = await flow.answer(answers)
    assert "Please answer again" in again.questions["count"]["params"]["message"]
    flow.token = again.token
    await flow.answer({"count": accept(count=8.0, other=1), "unasked": accept()})
    assert flow.effects == [8]


async def test_what_json_parsers_disagree_on_never_reaches_the_handler(flow, tellers):
    logged = len(tellers.b.output())
    for value in ("\ud800", float("nan"), nested(300)):
        reply = await flow.answer({"count": accept(count=value)})
        assert reply.questions or reply.reason or reply["error"]["code"] in (-32700, -32602)
        flow.token = reply.token or flow.token
    assert flow.effects == []
    assert "Traceback" not in tellers.b.output()[logged:]


async def test_a_decline_reaches_the_handler(flow):
    assert (await flow.answer({"count": {"action": "decline", "content": {"count": 3}}})).text == "heard decline"


async def test_a_question_that_the_client_cannot_answer_is_not_sent(flow):
    error = (await flow.start(capabilities={}))["error"]
    assert (error["code"], list(error["data"]["requiredCapabilities"])) == (-32021, ["elicitation"])


@pytest.mark.parametrize("ask", [True, False])
async def test_a_key_covers_the_whole_flow_for_its_user_and_its_arguments(tellers, wire, tag, ask):
    flow = tellers.flow(wire, tag, ask=ask, idempotency_key=tag)
    first = await flow.start()
    first = await flow.answer() if ask else first
    assert unmarked(await flow.start(on=tellers.b)) == unmarked(first)
    assert (await tellers.flow(wire, tag, seconds=0, idempotency_key=tag).start()).reason == "key_conflict"
    assert len(flow.effects) == 1
    assert not (await flow.start(user="bob")).replayed


async def test_a_read_only_tool_ignores_its_key(tellers, wire, tag):
    replies = [await wire.call(tellers.a.url, "peek", {"tag": tag, "idempotency_key": tag}) for _ in range(2)]
    assert replies[0].text != replies[1].text


@pytest.mark.parametrize("method", ["prompts/get", "resources/read"])
async def test_prompts_and_resource_templates_ask_too(tellers, wire, tag, method):
    params = {"name": "brief", "arguments": {"tag": tag}} if method == "prompts/get" else {"uri": f"note://{tag}"}
    token = (await wire.send(tellers.a.url, method, params)).token
    token = (await wire.send(tellers.a.url, method, params, token, {"count": accept(count="3")})).token
    first, again = [await wire.send(tellers.b.url, method, params, token, THREE) for _ in range(2)]
    assert (unmarked(first), tellers.effects(tag)) == (unmarked(again), [3])
    assert f"state plain {tag}" in str(first)
    assert (await wire.send(tellers.b.url, method, params, token, {})).reason == "already_answered"


async def test_an_error_is_replayed(tellers, wire, tag):
    flow = tellers.flow(wire, tag, fail=True, idempotency_key=tag)
    await flow.start()
    first = await flow.answer()
    assert first.result["isError"]
    assert (unmarked(await flow.start()), flow.effects) == (unmarked(first), [3])


async def test_a_key_works_on_an_older_session_and_across_versions(tellers, wire, tag):
    flow = tellers.flow(wire, tag, ask=False, idempotency_key=tag)
    first = await flow.start()
    async with python_client(tellers.b.url, mode="legacy") as client:
        assert (await client.call_tool("act", flow.arguments)).content[0].text == first.text
    assert flow.effects == [0]


async def test_sigterm_lets_a_running_leg_finish_though_its_client_is_gone(tellers, wire, tag):
    flow, leaving = tellers.flow(wire, tag, seconds=1), tellers.worker().ready()
    (await flow.running(on=leaving)).cancel()
    await asyncio.sleep(0.05)
    leaving.popen.terminate()
    await until(lambda: leaving.popen.poll() is not None)
    assert ((await flow.answer()).text[:5], flow.effects) == ("state", [3])
