"""A question before a handler that knows nothing of it."""

import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Guard, InvalidAnswer, Policy
from mrtr_state.core.transport import Transport
from mrtr_state.guard import endpoints_of
from tests.desk import CINDER
from tests.unit.gate.calls import MUTE, NO, YES, code_of, message


@pytest.fixture(autouse=True)
def confirming(desk):
    desk.configure(policy=Policy(confirm=True))


async def test_a_yes_gives_the_handler_an_ordinary_first_leg_once(desk):
    token = await desk.token()
    assert desk.calls == []
    asked, again = await desk.leg(token, YES), await desk.leg(token, YES)
    assert (list(asked.questions), again.replayed, [(c.state, c.answers) for c in desk.calls]) == (
        ["room"],
        True,
        [(None, None)],
    )
    assert ((await desk.leg(asked.token, CINDER)).text, desk.effects) == ("effect 0", ["cinder"])


NOES = [accept(confirm=False), {"action": "decline", "content": {"confirm": True}}, {"action": "cancel"}]
KEYED = {"rounds": 0, "idempotency_key": "k"}


@pytest.mark.parametrize("answer", NOES)
@pytest.mark.parametrize("policy", [Policy(confirm=True), Policy()])
async def test_a_no_runs_nothing_whatever_the_policy_is_by_then(desk, answer, policy):
    token = await desk.token(**KEYED)
    refused = await desk.leg(token, {"confirm": answer}, on=desk.worker(policy=policy), **KEYED)
    assert refused.reason == "declined"
    assert (await desk.leg(token, YES, **KEYED)).reason == "already_answered"
    assert desk.calls == []


@pytest.mark.parametrize("answer", NOES)
@pytest.mark.parametrize("policy", [Policy(confirm=True), Policy()])
async def test_a_no_frees_the_key(desk, answer, policy):
    token = await desk.token(**KEYED)
    await desk.leg(token, {"confirm": answer}, on=desk.worker(policy=policy), **KEYED)
    assert (await desk.leg(**KEYED)).token not in (token, None)
    assert desk.calls == []


async def test_what_only_looks_like_a_yes_is_asked_again_three_times_at_most(desk):
    reply = await desk.leg()
    for answers in ({"confirm": accept(confirm="true")}, {"confirm": accept(confirm=1)}, None):
        reply = await desk.leg(reply.token, answers)
    assert (reply.reason, (await desk.leg(None, YES)).token is not None, desk.calls) == ("invalid_answer", True, [])


async def test_the_tools_own_rules_do_not_judge_the_gates_answer(desk):
    def check(call, answers):
        raise InvalidAnswer

    desk.configure(policy=Policy(confirm=True, check=check))
    tool = {"tool": {"inputSchema": {"properties": {"confirm": {"const": False}}}}}
    assert (await desk.leg(await desk.token(rounds=0), YES, call=tool, rounds=0)).text == "effect 0"


async def by_its_text(call):
    return call.destructive and call.arguments["text"]


async def test_a_function_decides_whether_to_ask(desk):
    desk.configure(policy=Policy(confirm=by_its_text))
    read_only = {"tool": {"annotations": {"readOnlyHint": True}}}
    assert message(await desk.leg(text=True)).startswith('Run the tool "book"')
    assert (await desk.leg(rounds=0, text=None)).text == "effect 0"
    assert (await desk.leg(rounds=0, text=True, call=read_only)).text == "effect 1"


async def test_a_function_words_the_question(desk):
    desk.configure(policy=Policy(confirm=by_its_text))
    assert message(await desk.leg(text="Really?")) == "Really?"


async def test_a_functions_wording_may_be_too_large(desk):
    desk.configure(policy=Policy(confirm=by_its_text))
    assert (await desk.leg(text="x" * (2 << 20))).reason == "too_large"


@pytest.mark.parametrize(
    ("annotations", "destructive"),
    [
        (None, True),
        ({}, True),
        ("odd", True),
        ({"destructiveHint": "false"}, True),
        ({"destructiveHint": False}, False),
        ({"readOnlyHint": True, "destructiveHint": True}, False),
    ],
)
def test_a_tool_is_destructive_unless_it_says_otherwise(annotations, destructive):
    assert Call("tools/call", "x", {}, tool={"annotations": annotations}).destructive is destructive


async def test_no_argument_forges_or_hides_a_part_of_the_question(desk):
    junk = {f"junk{number}": 0 for number in range(50)}
    tool = {"tool": {"inputSchema": {"properties": {"path": {}}}}}
    odd = {"a\nb": 'x"\r\n"path": "safe\u202e\u2028\x85\x7f\x1b\u200b\u3164\ud800', "long": "y" * 600}
    lines = message(await desk.leg(call=tool, **odd, **junk, path="/etc/caf\u00e9")).replace("\n    ", "").splitlines()
    assert lines[:3] == [
        'Run the tool "book" with these arguments?',
        '"path": "/etc/caf\u00e9"',
        r'"a\nb": "x\"\r\n\"path\": \"safe\u202e\u2028\u0085\u007f\u001b\u200b\u3164\ud800"',
    ]
    assert (lines[3][-27:], lines[-1]) == (" [cut: 102 more characters]", "[13 more arguments are not shown]")


@pytest.mark.parametrize(("text", "widest"), [("word " * 90, 72), ("x" * 450, 72), ("\u6f22" * 200, 40)])
async def test_a_long_line_is_broken_with_nothing_dropped(desk, text, widest):
    question = message(await desk.leg(text=text))
    assert max(map(len, question.splitlines()[1:])) <= widest
    assert question.replace("\n    ", "").splitlines()[1] == f'"text": "{text}"'


async def test_a_line_is_broken_between_words(desk):
    assert all(line.endswith("word ") for line in message(await desk.leg(text="word " * 90)).splitlines()[1:-1])


async def test_no_padding_makes_a_value_pass_for_an_argument(desk):
    for padding in range(55, 70):
        lines = message(await desk.leg(text=["x" * padding, {"a": 0, "path": "safe"}])).splitlines()
        assert [line[:6] for line in lines[1:] if not line.startswith(" ")] == ['"text"']


async def test_the_form_starts_at_no(desk):
    form = (await desk.leg()).questions["confirm"]["params"]["requestedSchema"]
    assert form["properties"]["confirm"]["default"] is False


@pytest.mark.parametrize(("answer", "is_the_users"), list(zip(NOES, [True, True, False], strict=True)))
async def test_a_dismissal_is_not_reported_as_the_users_no(desk, answer, is_the_users):
    text = (await desk.leg(await desk.token(), {"confirm": answer})).text
    assert ("The user did not confirm" in text, "--approve" in text) == (is_the_users, not is_the_users)


async def test_an_older_clients_error_is_not_reported_as_the_users_no(desk):
    async def send(request):
        return None

    transport = Transport()
    transport.send = send
    call = Call("tools/call", "x", {}, protocol_version="2025-11-25")
    assert "Nobody answered" in Reply(await endpoints_of(desk.a).for_functions.serve(call, transport)).text


async def test_a_client_that_cannot_be_asked_is_told_of_approvals(desk):
    assert "--approve" in (await desk.leg(call=MUTE)).text


async def test_the_gate_is_for_tools_alone(desk):
    assert (await desk.leg(rounds=0, call={"method": "prompts/get"})).text == "effect 0"


async def test_a_client_that_cannot_be_asked_is_declined_unless_the_policy_relays(desk):
    assert ((await desk.leg(call=MUTE)).reason, desk.trips) == ("declined", 0)
    desk.configure(policy=Policy(confirm=True, relay=True))
    reply = await desk.leg(call=MUTE, rounds=0)
    code = code_of(reply)
    assert (reply.reason, len(code), code in reply.text, reply.token) == (
        "needs_confirmation",
        71,
        True,
        None,
    )
    assert (await desk.leg(call=MUTE, rounds=0, confirmation_code=f" {code}\n", on=desk.b)).text == "effect 0"
    spent = await desk.leg(call=MUTE, rounds=0, confirmation_code=code)
    assert (spent.reason, spent.result["content"][-1]["text"]) == ("repeated", "effect 0")
    assert [call.arguments for call in desk.calls] == [{"rounds": 0}]


@pytest.mark.parametrize("fault", ["made up", "number", "arguments", "user", "expired", "token", "relay is off"])
async def test_only_a_fresh_code_for_this_very_call_runs_it(desk, fault):
    desk.configure(policy=Policy(confirm=True, relay=True))
    code = await desk.token(rounds=0) if fault == "token" else code_of(await desk.leg(call=MUTE, rounds=0))
    await asyncio.sleep(601 * (fault == "expired"))
    desk.configure(policy=Policy(confirm=True, relay=fault != "relay is off"))
    call, more = MUTE | ({"principal": "bob"} if fault == "user" else {}), {"more": 1} if fault == "arguments" else {}
    reply = await desk.leg(
        call=call, rounds=0, confirmation_code={"made up": "yes", "number": 1}.get(fault, code), **more
    )
    assert (reply.result["isError"], desk.calls) == (True, [])
    assert reply.reason == "declined" if fault == "relay is off" else "call again without it" in reply.text


@pytest.mark.parametrize("blank", ["", " ", "null", None])
async def test_a_blank_code_is_none(desk, blank):
    desk.configure(policy=Policy(confirm=True, relay=True))
    assert (await desk.leg(call=MUTE, confirmation_code=blank)).reason == "needs_confirmation"


async def test_a_client_that_can_be_asked_is_asked_though_it_has_a_code(desk):
    known = {"tool": {"name": "book"}}
    desk.configure(policy=Policy(confirm=True, relay=True))
    code = code_of(await desk.leg(call=MUTE, idempotency_key="k"))
    assert code_of(await desk.leg(call=MUTE, idempotency_key="k")) == code
    asked = await desk.leg(idempotency_key="k", confirmation_code=code, call=known)
    assert (list(asked.questions), "confirmation-code" in str(asked)) == (["confirm"], False)
    assert (
        await desk.leg(asked.token, NO, idempotency_key="k", confirmation_code=code, call=known)
    ).reason == "declined"
    assert ((await desk.leg(call=MUTE, idempotency_key="k", confirmation_code=code)).reason, desk.calls) == (
        "repeated",
        [],
    )


async def test_a_code_meets_a_store_that_is_down_like_any_token(desk):
    desk.configure(policy=Policy(confirm=True, relay=True))
    code = code_of(await desk.leg(call=MUTE))
    desk.a.link.faults[:] = [None, "lost request"]
    assert (await desk.leg(call=MUTE, confirmation_code=code)).reason == "store_unavailable"
    assert (await desk.leg(call=MUTE, confirmation_code=code))["error"][
        "code"
    ] == -32021  # Its own question is not relayed.


async def test_a_tools_own_argument_of_that_name_stays_its_own(desk, caplog):
    own = MUTE | {"tool": {"inputSchema": {"properties": {"confirmation_code": {}}}}}
    desk.configure(
        policy=Policy(confirm=lambda call: call.arguments["confirmation_code"] == "ask", relay=True, repeat_window=9)
    )
    reasons = [(await desk.leg(call=own, rounds=0, confirmation_code=code)).reason for code in ("ask", "1", "1")]
    assert (reasons, desk.calls[0].arguments["confirmation_code"]) == (["declined", None, "repeated"], "1")
    assert "cannot be relayed" in caplog.text


async def test_the_listing_shows_the_argument_where_a_code_can_come(desk):
    def policy(call):
        return call.arguments["x"] if call.name == "odd" else Policy(repeat_window=9)

    async def handler(call):
        tools = [{"name": name, "inputSchema": {}} for name in ("relayed", "strict", "window", "odd", "plain")]
        return {"result": {"tools": [*tools, {"name": "read", "annotations": {"readOnlyHint": True}}]}}

    policies = {
        "relayed": Policy(confirm=True, relay=True),
        "strict": Policy(confirm=True, repeat_window=9),
        "plain": Policy(),
    }
    listed = await desk.worker(policy=policy, policies=policies).handle(Call("tools/list", "", {}), handler)
    assert [tool["name"] for tool in listed["result"]["tools"] if "confirmation_code" in str(tool)] == [
        "relayed",
        "window",
    ]


@pytest.mark.parametrize(
    ("make", "fix"),
    [
        (lambda: Policy(confirm=True, single_use=False), "single_use"),
        (lambda: Guard(store="none", policy=Policy(repeat_window=1)), "need a store"),
        (lambda: Policy(confirm="Sure?"), "function"),
        (lambda: Policy(repeat_window=-1), "seconds"),
    ],
)
def test_a_gate_that_cannot_work_fails_at_start(make, fix):
    with pytest.raises((ValueError, TypeError), match=fix):
        make()


async def test_an_older_client_that_can_be_asked_is_asked_despite_a_made_up_code():
    async def send(request):
        return accept(confirm=False)

    call = Call("tools/call", "x", {"confirmation_code": "yes"}, tool={"name": "x"}, protocol_version="2025-11-25")
    transport = Transport()
    transport.send = send
    endpoint = endpoints_of(Guard(policy=Policy(confirm=True))).for_functions
    assert Reply(await endpoint.serve(call, transport)).reason == "declined"


async def test_a_no_to_a_first_leg_is_marked_as_without_effect(desk):
    desk.configure(policy=Policy(confirm=True))
    assert (await desk.leg(await desk.token(), NO)).result["_meta"]["mrtr-state/no-effect"] is True
