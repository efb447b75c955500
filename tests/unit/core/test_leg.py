import asyncio
import contextvars

import pytest

from examples.rig.wire import accept
from mrtr_state import Call, Guard, InvalidAnswer, InvalidState, Policy, Refused, Sealer
from mrtr_state.protocol import jsontext
from tests.desk import BASALT, CINDER, INVALID, KEY, OTHER_KEY, asks, form, nested, says, unmarked


def returning(*replies):
    """A handler that gives these replies in turn, and keeps the calls."""

    async def handler(call):
        handler.calls.append(call)
        reply = replies[min(len(handler.calls), len(replies)) - 1]
        if isinstance(reply, Exception):
            raise reply
        return reply

    handler.calls = []
    return handler


@pytest.mark.parametrize("state", [None, "", "plain", "\ud800 é"])
async def test_the_handler_gets_its_state_back_and_never_the_token(desk, state):
    handler = returning(asks(state=state), says("ok"))
    token = await desk.token(handler=handler)
    await desk.leg(token, CINDER, handler=handler)
    assert [(call.state, call.answers, call.token) for call in handler.calls] == [
        (None, None, None),
        (state, CINDER, None),
    ]


async def test_answers_and_state_on_a_first_leg_are_dropped(desk):
    assert (await desk.leg(None, CINDER, call={"state": "1"})).questions
    assert (desk.calls[0].answers, desk.calls[0].state, desk.effects) == (None, None, [])


async def test_a_question_without_requests_gets_a_token_and_no_answers(desk):
    handler = returning(asks({}, "later"), says("ok"))
    assert (await desk.leg(await desk.token(handler=handler), CINDER, handler=handler)).text == "ok"
    assert (handler.calls[1].state, handler.calls[1].answers) == ("later", None)


async def test_a_plain_call_passes_untouched_whatever_its_size(desk):
    reply = {"result": {"contents": ["x" * 2**21], "cacheScope": "public"}}
    assert await desk.leg(handler=returning(reply), deep=nested(500)) == reply
    assert await desk.leg("garbage", handler=returning(reply), call={"method": "tools/list"}) == reply
    assert desk.trips == 0


async def test_a_flow_takes_three_trips_sealed_and_four_opaque(desk, backend):
    await desk.leg(await desk.token(), CINDER)
    assert desk.trips == {"sealed": 3, "opaque": 4}[backend]


async def test_an_opaque_token_is_short_whatever_the_state(desk):
    token = await desk.token(on=desk.worker(backend="opaque"), handler=returning(asks(state="x" * 60_000)))
    assert len(token) == 71


async def test_a_bad_token_gets_the_one_error_spends_nothing_and_logs_its_cause(desk, caplog):
    token = await desk.token()
    before = desk.snapshot()
    tries = [
        ("altered", token[:-9] + ("A" if token[-9] != "A" else "B") + token[-8:], {}),
        ("malformed", token + "=", {}),
        ("malformed", "AQAAAAAA", {}),
        ("unknown format", "", {}),
        *(("malformed", other, {}) for other in (0, False, [], {"a": 1}, 1.5, "\ud800", "A" * 10_000_000)),
        ("altered", Sealer(KEY, audience="desk").seal("1", Call("tools/call", "book", {}, principal="alice")), {}),
        ("another principal", token, {"call": {"principal": "bob"}}),
        ("another request", token, {"date": "tomorrow"}),
        ("another request", token, {"call": {"name": "forged\nERROR line"}}),
        ("another audience", token, {"on": desk.worker(audience="bank")}),
        ("unknown key", await desk.token(on=Guard()), {}),
    ]
    for cause, presented, options in tries:
        caplog.clear()
        assert await desk.leg(presented, CINDER, **options) == INVALID
        assert caplog.messages == [f"Refused a requestState for tools/call _OTHER: {cause}."]
    assert desk.snapshot() == before
    await desk.leg(token, CINDER)
    assert desk.effects == ["cinder"]


async def test_a_handler_that_changes_its_arguments_does_not_break_its_token(desk):
    async def handler(call):
        call.arguments["items"].append("fee")
        return await desk.handler(call)

    assert (await desk.leg(await desk.token(handler=handler, items=[]), CINDER, items=[])).text == "effect 0"


async def test_either_backend_opens_the_tokens_of_the_other(desk):
    for issuer, opener in (("sealed", "opaque"), ("opaque", "sealed")):
        token = await desk.token(on=desk.worker(backend=issuer), rounds=2)
        token = (await desk.leg(token, CINDER, on=desk.worker(backend=opener), rounds=2)).token
        await desk.leg(token, BASALT, on=desk.worker(backend=issuer), rounds=2)
    assert desk.effects == ["basalt", "basalt"]


async def test_a_read_only_flow_has_no_record_and_its_token_works_until_it_expires(desk, clock):
    desk.configure(policy=Policy(single_use=False))
    token = await desk.token(rounds=2, idempotency_key="k")
    token = (await desk.leg(token, CINDER, rounds=2, idempotency_key="k")).token
    for answers in (CINDER, BASALT):
        await desk.leg(token, answers, rounds=2, idempotency_key="k")
    assert (desk.effects, desk.trips) == (["cinder", "basalt"], 0)
    clock.elapsed += 600
    assert await desk.leg(token, CINDER, rounds=2, idempotency_key="k") == INVALID


async def test_a_worker_refuses_a_token_whose_kind_it_cannot_honour(desk):
    storeless, lenient = desk.worker(store="none", backend="sealed"), desk.worker(policy=Policy(single_use=False))
    assert await desk.leg(await desk.token(), CINDER, on=storeless) == INVALID
    assert await desk.leg(await desk.token(on=storeless), CINDER) == INVALID
    token = await desk.token()
    await desk.leg(token, CINDER, on=lenient)
    assert (await desk.leg(token, BASALT, on=lenient)).reason == "already_answered"
    assert desk.effects == ["cinder"]


async def test_authorize_runs_on_every_leg_and_replay_and_a_no_spends_nothing(desk):
    allowed = {"alice"}

    async def authorize(call):
        assert call.answers is None and call.token is None
        return call.principal in allowed

    desk.configure(authorize=authorize, principal=lambda call: call.headers["x-user"])
    alice = {"call": {"principal": None, "headers": {"X-User": "alice"}}, "idempotency_key": "k"}
    token = await desk.token(**alice)
    for effects in ([], ["cinder"]):
        allowed.clear()
        assert (await desk.leg(token, CINDER, **alice)).reason == (await desk.leg(**alice)).reason == "forbidden"
        assert desk.effects == effects
        allowed.add("alice")
        assert (await desk.leg(token, CINDER, **alice)).text == "effect 0"


async def test_a_principal_must_be_text(desk):
    with pytest.raises(TypeError, match="string or None"):
        await desk.leg(on=desk.worker(principal=lambda call: 7))
    assert desk.calls == []


async def test_a_policy_is_picked_by_name_then_by_function(desk):
    desk.configure(policy=lambda call: Policy(require_key=call.name != "open"), policies={"book": Policy()})
    reasons = [(await desk.leg(call={"name": name})).reason for name in ("book", "open", "pay")]
    assert reasons == [None, None, "key_required"]
    assert (await desk.leg(call={"method": "resources/read"})).reason == "key_required"


async def test_only_bad_answers_are_asked_again_and_good_ones_are_kept(desk):
    handler = returning(asks({"room": form(), "spare": form()}, "s"), says("ok"))
    token = await desk.token(handler=handler)
    again = await desk.leg(token, CINDER | {"spare": accept(room="atlantis"), "extra": accept()}, handler=handler)
    assert list(again.questions) == ["spare"]
    assert again.questions["spare"]["params"]["message"].startswith("Which?\n\nPlease answer again. room: ")
    assert len(handler.calls) == 1
    await desk.leg(again.token, BASALT | {"spare": {"action": "cancel"}}, handler=handler)
    assert (handler.calls[1].state, handler.calls[1].answers) == ("s", CINDER | {"spare": {"action": "cancel"}})


@pytest.mark.parametrize(
    "bad", [None, "text", [], 7, {"room": []}, {"room": accept(room="\ud800")}, {"\ud800": float("nan")}]
)
async def test_the_third_bad_answer_ends_the_flow(desk, bad):
    token = await desk.token()
    for _ in range(2):
        reply = await desk.leg(token, bad)
        assert reply.questions["room"]["params"]["message"].count("Please answer again") == 1
        token = reply.token
    assert (await desk.leg(token, bad)).reason == "invalid_answer"
    assert (await desk.leg(token, CINDER)).reason == "already_answered"
    assert len(desk.calls) == 1


async def test_an_answer_meets_the_rules_of_the_argument_that_the_call_omitted(desk):
    tool = {"inputSchema": {"properties": {"room": {"type": "string", "pattern": "^b"}}}}

    async def is_asked_again(**options):
        options |= {"call": {"tool": tool}}
        return bool((await desk.leg(await desk.token(**options), CINDER, **options)).questions)

    assert await is_asked_again() and await is_asked_again(room=None)
    assert not await is_asked_again(room="basalt")
    assert not await is_asked_again(on=desk.worker(policy=Policy(input_schema=False)))


@pytest.mark.parametrize(("key", "again"), [(None, ["room", "spare"]), ("spare", ["spare"]), ("no", ["room", "spare"])])
async def test_a_check_asks_again_for_what_it_names(desk, key, again):
    async def check(call, answers):
        assert (call.state, call.answers) == ("s", answers)
        raise InvalidAnswer("Taken.", key=key)

    desk.configure(policy=Policy(check=check))
    token = await desk.token(handler=returning(asks({"room": form(), "spare": form(), "no": form()}, "s")))
    reply = await desk.leg(token, CINDER | {"spare": BASALT["room"], "no": {"action": "decline"}})
    assert list(reply.questions) == again
    assert reply.questions["spare"]["params"]["message"].endswith("Taken.")
    assert desk.calls == []


async def test_a_check_sees_neither_a_decline_nor_an_invalid_answer_and_its_crash_spends_nothing(desk):
    broken = desk.worker(policy=Policy(check=lambda call, answers: 1 / 0))
    assert (await desk.leg(await desk.token(), {"room": {"action": "decline"}}, on=broken)).text == "effect 0"
    token = (await desk.leg(await desk.token(), {}, on=broken)).token
    with pytest.raises(ZeroDivisionError):
        await desk.leg(token, CINDER, on=broken)
    await desk.leg(token, BASALT)
    assert desk.effects == [None, "basalt"]


async def test_a_question_that_the_client_cannot_answer_is_not_sent(desk):
    reply = await desk.leg(call={"capabilities": {"sampling": {}}})
    assert (reply["error"]["code"], reply["error"]["data"]) == (
        -32021,
        {"requiredCapabilities": {"elicitation": {"form": {}}}},
    )


@pytest.mark.parametrize(
    "question",
    [asks(state=7), asks([1]), asks({"a": {"method": "ping"}}), asks({"a": form({"$ref": "file:///etc/hostname"})})],
)
async def test_a_question_that_cannot_be_judged_is_not_sent(desk, question, caplog):
    assert (await desk.leg(handler=returning(question)))["error"]["code"] == -32603
    assert "question was not sent" in caplog.text


@pytest.mark.parametrize("reply", [None, {"content": []}, {"result": {}, "error": {}}, {"result": []}])
async def test_a_handler_must_return_a_result_or_an_error(desk, reply):
    with pytest.raises(TypeError, match="must return"):
        await desk.leg(handler=returning(reply))


@pytest.mark.parametrize("error", [KeyError("bug"), TimeoutError(), InvalidState("its own")])
async def test_a_handlers_exception_is_raised_once_and_then_replayed_as_an_error(desk, error):
    token, handler = await desk.token(), returning(error)
    with pytest.raises(type(error)):
        await desk.leg(token, CINDER, handler=handler)
    assert await desk.leg(token, CINDER, handler=handler) == {
        "error": {"code": -32603, "message": "Internal server error"}
    }
    assert len(handler.calls) == 1


async def test_a_handler_can_refuse(desk):
    token = await desk.token()
    assert (await desk.leg(token, CINDER, handler=returning(Refused("forbidden")))).reason == "forbidden"
    assert (await desk.leg(token, CINDER)).reason == "forbidden"


async def test_a_refusal_is_a_result_for_a_tool_and_an_error_for_the_others(desk):
    desk.configure(authorize=lambda call: False)
    tool, prompt = await desk.leg(), await desk.leg(call={"method": "prompts/get"})
    assert (tool.result["isError"], tool.result["resultType"], tool.reason) == (True, "complete", "forbidden")
    assert prompt["error"] == {"code": -31000, "message": tool.text, "data": {"reason": "forbidden"}}


async def test_the_result_of_a_flow_is_not_to_be_cached(desk):
    options = {
        "call": {"method": "resources/read"},
        "handler": returning(asks(), says("", cacheScope="public", ttlMs=9)),
    }
    result = (await desk.leg(await desk.token(**options), CINDER, **options)).result
    assert (result["cacheScope"], result["ttlMs"]) == ("private", 0)


async def test_context_variables_reach_a_claimed_leg(desk):
    variable = contextvars.ContextVar("variable")
    variable.set("here")

    async def handler(call):
        return says(variable.get())

    assert (await desk.leg(await desk.token(), CINDER, handler=handler)).text == "here"


async def test_a_claimed_leg_outlives_its_caller(desk):
    token = await desk.token(seconds=5)
    for moment in (0.0005, 0.0015, 1):  # during the claim, and in the handler
        leg = asyncio.create_task(desk.leg(token, CINDER, seconds=5))
        await asyncio.sleep(moment)
        leg.cancel()
    assert (await desk.leg(token, CINDER, seconds=5)).text == "effect 0"
    assert desk.effects == ["cinder"]


async def test_limits_of_state_questions_answers_and_nesting(desk):
    assert await desk.token(handler=returning(asks(state="x" * 2**20)))
    for past in (asks(state="x" * (2**20 + 1)), asks({"a": form(message="x" * 2**20)})):
        assert (await desk.leg(handler=returning(past))).reason == "too_large"
    assert (await desk.leg(deep=nested(128))).reason == "too_large"
    token = await desk.token(deep=nested(127))
    for answers in (CINDER | {"x": "x" * 2**22}, CINDER | {"x": nested(128)}):
        assert (await desk.leg(token, answers, deep=nested(127))).reason == "too_large"
    await desk.leg(token, CINDER | {"x": "x" * (2**22 - 999), "y": nested(127)}, deep=nested(127))
    assert desk.effects == ["cinder"]


async def test_kept_answers_count_towards_the_limit(desk):
    text = form({"properties": {"t": {"type": "string"}}})
    token = await desk.token(handler=returning(asks(dict.fromkeys("abc", text))))
    token = (await desk.leg(token, {"a": accept(t="x" * 3 * 2**20)})).token
    assert "4 MiB" in (await desk.leg(token, {"b": accept(t="x" * 3 * 2**20)})).text
    token = await desk.token(handler=returning(asks(dict.fromkeys("ab", text))))
    exactly = {"a": accept(t="x" * (2**22 - len(jsontext.dumps({"a": accept(t="")}))))}
    assert list((await desk.leg(token, exactly)).questions) == ["b"]


@pytest.mark.parametrize("large", [says("x" * 2**20), says(object())])
async def test_a_reply_that_cannot_be_kept_goes_out_once(desk, large):
    token, handler = await desk.token(), returning(large)
    assert await desk.leg(token, CINDER, handler=handler) == large
    assert (await desk.leg(token, CINDER, handler=handler)).reason == "already_done"


async def test_a_dump_of_the_store_shows_nothing(desk):
    handler = returning(asks(state="MARKER-state"), asks(state="MARKER-state"), says("MARKER-reply"))
    desk.configure(policy=Policy(rerun_after_crash=True))
    token, dumps = None, []
    for _ in range(3):
        reply = await desk.leg(token, CINDER, handler=handler, idempotency_key="MARKER-key")
        token = reply.token or token
        dumps += [id.encode() + row.version + row.data for id, row in desk.snapshot().items()]
    assert reply.text == "MARKER-reply"
    assert not any(
        secret in dump for dump in dumps for secret in (b"MARKER", b"cinder", b"alice", token[-20:].encode())
    )


async def test_one_record_cannot_stand_in_for_another(desk):
    await desk.leg(rounds=0, idempotency_key="a")
    await desk.leg(rounds=0, idempotency_key="b")
    (one, first), (other, second) = desk.snapshot().items()
    desk.restore({one: second, other: first}, noticed=False)
    assert (await desk.leg(rounds=0, idempotency_key="a")).reason == "outcome_unknown"


async def test_keys_rotate_in_mid_flow_and_a_retired_key_refuses(desk):
    keyed = {"rounds": 2, "idempotency_key": "k"}
    token = await desk.token(on=desk.worker(keys=[KEY, OTHER_KEY]), **keyed)
    token = (await desk.leg(token, CINDER, on=desk.worker(keys=[OTHER_KEY, KEY]), **keyed)).token
    done = await desk.leg(token, CINDER, on=desk.worker(keys=[OTHER_KEY]), **keyed)
    assert unmarked(await desk.leg(on=desk.worker(keys=[KEY, OTHER_KEY]), **keyed)) == unmarked(done)
    assert (await desk.leg(**keyed)).reason == "outcome_unknown"
    assert (await desk.leg(token, CINDER, **keyed)).reason in ("outcome_unknown", "invalid_request_state")
    assert desk.effects == ["cinder"]


async def test_answers_that_no_encoder_can_measure_are_too_large_and_spend_nothing(desk):
    token = await desk.token()
    for value in (nested(100_000), 10**5000):
        assert (await desk.leg(token, CINDER | {"x": value})).reason == "too_large"
    await desk.leg(token, CINDER)
    assert desk.effects == ["cinder"]


async def test_each_question_has_its_own_three_tries(desk):
    token = await desk.token(rounds=2)
    for answers in ({}, {}, CINDER, {}, {}, CINDER):
        token = (await desk.leg(token, answers, rounds=2)).token
    assert desk.effects == ["cinder"]


async def test_each_limit_takes_exactly_its_size(desk):
    def filled(make, size):
        return make("x" * (size - len(jsontext.dumps(make("")))))

    question = asks(filled(lambda text: {"room": form({"properties": {"t": {}}}, text)}, 2**20))
    answers, reply = filled(lambda text: {"room": accept(t=text)}, 2**22), filled(says, 2**20)
    token = await desk.token(handler=returning(question))
    await desk.leg(token, answers, handler=returning(reply))
    assert (await desk.leg(token, answers)).text == reply["result"]["content"][0]["text"]


async def test_absent_answers_are_a_resend_of_empty_ones(desk):
    token = await desk.token()
    assert (await desk.leg(token, {})).token == (await desk.leg(token, None)).token


async def test_a_refusal_says_which_limit_or_rule_it_was(desk):
    token = await desk.token()
    assert "4 MiB" in (await desk.leg(token, {"x": "x" * 2**22})).text
    assert "1 MiB" in (await desk.leg(handler=returning(asks({"a": form(message="x" * 2**20)})))).text
    for _ in range(3):
        token = (reply := await desk.leg(token, {})).token
    assert "No answer came. Earlier parts" in reply.text


async def test_the_guards_own_ending_of_a_first_leg_is_shaped_like_any_other(desk):
    assert (await desk.leg(handler=returning(Refused("forbidden")))).result["resultType"] == "complete"


async def test_the_log_tells_an_expired_token_from_a_lost_record(desk, backend, caplog):
    token, spent = await desk.token(), await desk.token()
    await asyncio.sleep(599)
    await desk.leg(spent, CINDER)
    await asyncio.sleep(2)
    await desk.leg(spent, BASALT)
    await desk.leg(token, CINDER)
    token = await desk.token()
    desk.restore({})
    await desk.leg(token, CINDER)
    causes = ["expired", "expired" if backend == "sealed" else "no record", "no record"]
    assert [record.args[-1] for record in caplog.records] == causes
