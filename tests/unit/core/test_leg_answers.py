"""How a guard judges questions and their answers."""

import pytest

from examples.rig.wire import accept
from mrtr_state import InvalidAnswer, Policy
from tests.desk import BASALT, CINDER, asks, form, says
from tests.unit.core.handlers import returning


async def answer_one_of_two_badly(desk):
    handler = returning(asks({"room": form(), "spare": form()}, "s"), says("ok"))
    token = await desk.token(handler=handler)
    again = await desk.leg(token, CINDER | {"spare": accept(room="atlantis"), "extra": accept()}, handler=handler)
    return handler, again


async def test_only_bad_answers_are_asked_again(desk):
    handler, again = await answer_one_of_two_badly(desk)
    assert list(again.questions) == ["spare"]
    assert again.questions["spare"]["params"]["message"].startswith("Which?\n\nPlease answer again. room: ")
    assert len(handler.calls) == 1


async def test_a_good_answer_is_kept_while_a_bad_one_is_asked_again(desk):
    handler, again = await answer_one_of_two_badly(desk)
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


@pytest.fixture
def broken(desk):
    """A worker whose check raises whenever it is called."""
    return desk.worker(policy=Policy(check=lambda call, answers: 1 / 0))


async def test_a_check_does_not_see_a_decline(desk, broken):
    assert (await desk.leg(await desk.token(), {"room": {"action": "decline"}}, on=broken)).text == "effect 0"
    assert desk.effects == [None]


async def test_a_check_does_not_see_an_invalid_answer(desk, broken):
    assert (await desk.leg(await desk.token(), {}, on=broken)).questions


async def test_a_check_that_crashes_spends_nothing(desk, broken):
    token = (await desk.leg(await desk.token(), {}, on=broken)).token
    with pytest.raises(ZeroDivisionError):
        await desk.leg(token, CINDER, on=broken)
    await desk.leg(token, BASALT)
    assert desk.effects == ["basalt"]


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


async def test_each_question_has_its_own_three_tries(desk):
    token = await desk.token(rounds=2)
    for answers in ({}, {}, CINDER, {}, {}, CINDER):
        token = (await desk.leg(token, answers, rounds=2)).token
    assert desk.effects == ["cinder"]


async def test_absent_answers_are_a_resend_of_empty_ones(desk):
    token = await desk.token()
    assert (await desk.leg(token, {})).token == (await desk.leg(token, None)).token
