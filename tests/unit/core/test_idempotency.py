import asyncio

import pytest

from mrtr_state import NoEffect, Policy
from tests.desk import BASALT, CINDER, INVALID, asks, says, unmarked

K = {"idempotency_key": "k"}
ONCE = K | {"rounds": 0}
OLD = {"protocol_version": "2025-11-25"}


async def test_a_restarted_flow_runs_once(desk):
    done = await desk.leg(await desk.token(**K), CINDER, **K)
    await asyncio.sleep(86_399)
    again = await desk.leg(**K)
    assert (again.replayed, unmarked(again), desk.effects) == (True, unmarked(done), ["cinder"])
    await asyncio.sleep(2)
    assert (await desk.leg(**K)).questions


async def test_two_open_flows_with_one_key_share_one_question(desk):
    one, other = await asyncio.gather(desk.token(**K), desk.token(on=desk.b, **K))
    await desk.leg(other, CINDER, **K)
    assert (await desk.leg(one, CINDER, **K)).replayed
    assert (await desk.leg(one, BASALT, **K)).reason == "already_answered"
    assert (len(desk.calls), desk.effects) == (2, ["cinder"])


async def test_a_restart_gets_the_open_question_with_a_new_expiry(desk):
    async def handler(call):
        return asks(state="1", _meta={"note": 1})

    stale = await desk.token(handler=handler, **K)
    await asyncio.sleep(5000)
    assert await desk.leg(stale, CINDER, **K) == INVALID
    fresh = await desk.leg(**K)
    assert fresh.result["_meta"] == {"note": 1, "mrtr-state/replayed": True}
    await desk.leg(fresh.token, CINDER, **K)
    assert (len(desk.calls), desk.effects) == (1, ["cinder"])


async def test_a_restart_that_races_an_answer_gets_the_reply(desk):
    token = await desk.token(**K)
    read = desk.swap

    async def answer_first(id, expected, version, *args, **kwargs):
        if expected == version:
            await desk.leg(token, CINDER, **K)
        return await read(id, expected, version, *args, **kwargs)

    desk.swap = answer_first
    assert ((await desk.leg(**K)).text, desk.effects) == ("effect 0", ["cinder"])


async def test_a_key_holds_only_within_its_own_scope(desk):
    others = [{"call": {field: "other"}} for field in ("principal", "name")] + [{"call": {"principal": None}}]
    others += [{"call": {"method": "prompts/get"}}, {"on": desk.worker(audience="bank")}, {}]
    assert [(await desk.leg(**ONCE, **other)).text for other in others] == [f"effect {n}" for n in range(6)]


async def test_a_key_with_other_arguments_is_a_conflict_in_every_phase(desk):
    async def conflicts():
        return (await desk.leg(seconds=1, **K)).reason == "key_conflict"

    token = await desk.token(seconds=5, **K)
    assert await conflicts()
    running = asyncio.create_task(desk.leg(token, CINDER, seconds=5, **K))
    await asyncio.sleep(1)
    assert await conflicts() and await running and await conflicts()
    assert desk.effects == ["cinder"]


@pytest.mark.parametrize(("one", "other"), [("k", " k\n"), (7, 7.0), ("\ud800", "\ud800"), ("x" * 255, "x" * 255)])
async def test_spellings_of_one_key(desk, one, other):
    await desk.leg(rounds=0, idempotency_key=one)
    assert (await desk.leg(rounds=0, idempotency_key=other)).replayed


@pytest.mark.parametrize("key", ["", "  ", None])
async def test_an_empty_key_is_no_key(desk, key):
    for _ in range(2):
        await desk.leg(rounds=0, idempotency_key=key)
    assert (len(desk.effects), desk.trips) == (2, 0)
    strict = desk.worker(policy=Policy(require_key=True))
    assert (await desk.leg(on=strict, rounds=0, idempotency_key=key)).reason == "key_required"


@pytest.mark.parametrize(
    ("key", "reason"), [("x" * 256, "too_large"), *((key, "key_required") for key in (True, [], 1.5, 10**300))]
)
async def test_an_unusable_key_runs_nothing(desk, key, reason):
    assert ((await desk.leg(rounds=0, idempotency_key=key)).reason, desk.calls) == (reason, [])


async def test_a_key_can_be_any_function_of_the_call(desk):
    desk.configure(policy=Policy(idempotency_key=lambda call: call.headers.get("key") or call.meta.get("key")))
    token = await desk.token(call={"headers": {"Key": "k"}})
    await desk.leg(token, CINDER)  # A later leg need not repeat it.
    await asyncio.sleep(5000)
    assert (await desk.leg(call={"meta": {"key": "k"}})).replayed
    desk.configure(policy=Policy(idempotency_key=None))
    assert [(await desk.leg(**ONCE)).replayed for _ in "ab"] == [False, False]


async def test_a_read_only_tool_ignores_the_default_key_unless_one_is_required(desk):
    tool = {"call": {"tool": {"annotations": {"readOnlyHint": True}}}}
    assert [(await desk.leg(**ONCE, **tool)).replayed for _ in "ab"] == [False, False]
    desk.configure(policy=Policy(require_key=True))
    assert [(await desk.leg(**ONCE, **tool)).replayed for _ in "ab"] == [False, True]


async def test_a_key_is_hidden_only_from_a_tool_that_would_reject_it(desk):
    for n, properties in enumerate(({}, {"idempotency_key": {}})):
        tool = {"inputSchema": {"additionalProperties": False, "properties": properties}}
        await desk.leg(call={"tool": tool}, rounds=0, idempotency_key=str(n))
    assert [call.arguments for call in desk.calls] == [{"rounds": 0}, {"rounds": 0, "idempotency_key": "1"}]


@pytest.mark.parametrize("header", ["Authorization", "Cookie", "X-API-Key", "api-key"])
async def test_a_key_with_unverified_credentials_is_refused(desk, header):
    unverified = {"call": {"principal": None, "headers": {header: "secret"}}}
    assert ((await desk.leg(**ONCE, **unverified)).reason, desk.calls) == ("forbidden", [])
    assert (await desk.leg(rounds=0, **unverified)).text == "effect 0"
    assert (await desk.leg(on=desk.worker(principal=lambda call: None), **ONCE, **unverified)).text == "effect 1"
    assert (await desk.leg(call={"headers": {header: "secret"}}, **ONCE)).text == "effect 2"


@pytest.mark.parametrize(
    ("ending", "frees"),
    [
        (says("no", isError=True), False),
        ({"error": {"code": -32603, "message": "no"}}, False),
        (says("no", _meta={"mrtr-state/no-effect": "true", "mrtr-state/reason": []}), False),
        (says("no", _meta={"mrtr-state/no-effect": True}), True),
        ({"error": {"code": -32042, "message": "sign in"}}, True),
        (NoEffect(), True),
    ],
)
async def test_only_a_flow_known_to_have_done_nothing_frees_its_key(desk, ending, frees):
    async def handler(call):
        if isinstance(ending, Exception):
            raise ending
        return ending

    token = await desk.token(**K)
    ended = await desk.leg(token, CINDER, handler=handler, **K)
    assert unmarked(await desk.leg(token, CINDER, **K)) == unmarked(ended)
    await desk.leg(**ONCE)
    assert len(desk.effects) == frees


async def test_a_freed_key_that_may_be_rolled_back_stays_shut_only_for_ttl(desk):
    async def nothing(call):
        raise NoEffect

    await desk.leg(handler=nothing, **ONCE)
    desk.restore(desk.snapshot())
    assert (await desk.leg(**ONCE)).reason == "outcome_unknown"
    await asyncio.sleep(600)
    assert (await desk.leg(**ONCE)).text == "effect 0"


async def test_a_replay_is_shaped_for_the_callers_version(desk):
    stamped = {"io.modelcontextprotocol/serverInfo": {"name": "desk"}}
    tool = {"tool": {"outputSchema": {"type": "array"}}}

    async def replay(key, reply, first, second):
        async def handler(call):
            return reply

        await desk.leg(handler=handler, call=first | tool, idempotency_key=key)
        result = (await desk.leg(call=second | tool, idempotency_key=key)).result
        assert result.pop("_meta") == {"mrtr-state/replayed": True}
        return result

    new = {"resultType": "complete", "structuredContent": [1]}
    old = {"structuredContent": {"result": [1]}}
    assert await replay("a", {"result": new | {"_meta": stamped, "cacheScope": "public", "ttlMs": 1}}, {}, OLD) == old
    assert await replay("b", {"result": old}, OLD, {}) == new
    assert await replay("c", {"result": old}, OLD, OLD) == old
    assert await replay("d", {"result": old | {"resultType": "complete"}}, {}, OLD) == old


async def test_an_open_question_is_not_sent_to_a_client_that_cannot_take_it(desk):
    token = await desk.token(**K)
    assert (await desk.leg(call=OLD, **K)).reason == "in_progress"
    assert (await desk.leg(call={"capabilities": {}}, **K))["error"]["code"] == -32021
    assert (await desk.leg(token, CINDER, **K)).text == "effect 0"


@pytest.mark.parametrize("keys", [(1, 2), (10**40, 10**40 + 1)])
async def test_two_numbers_are_two_keys(desk, keys):
    assert [(await desk.leg(rounds=0, idempotency_key=key)).text for key in keys] == ["effect 0", "effect 1"]


async def test_space_around_another_argument_makes_another_call(desk):
    await desk.leg(rounds=0, idempotency_key="k", password="open")
    assert (await desk.leg(rounds=0, idempotency_key="k", password="open ")).reason == "key_conflict"


async def test_a_placeholder_from_a_policys_function_does_not_make_two_calls_one(desk):
    desk.configure(policy=Policy(idempotency_key=lambda call: call.arguments["order"]))
    assert [(await desk.leg(rounds=0, order="null")).text for _ in range(2)] == ["effect 0", "effect 1"]


async def test_a_first_leg_whose_question_needs_a_capability_leaves_its_key_good(desk):
    async def rejects(call):
        return {
            "error": {"code": -32021, "message": "No forms.", "data": {"requiredCapabilities": {"elicitation": {}}}}
        }

    await desk.leg(idempotency_key="k", handler=rejects)
    assert list((await desk.leg(idempotency_key="k")).questions) == ["room"]
