"""Each limit of a leg, at its edge."""

import pytest

from examples.rig.wire import accept
from mrtr_state.core.protocol import jsontext
from tests.desk import CINDER, asks, form, nested, says
from tests.unit.core.handlers import returning


async def test_state_may_take_one_mebibyte(desk):
    assert await desk.token(handler=returning(asks(state="x" * 2**20)))
    assert (await desk.leg(handler=returning(asks(state="x" * (2**20 + 1))))).reason == "too_large"


async def test_questions_past_one_mebibyte_are_too_large(desk):
    assert (await desk.leg(handler=returning(asks({"a": form(message="x" * 2**20)})))).reason == "too_large"


async def test_arguments_nested_past_the_limit_are_too_large(desk):
    assert (await desk.leg(deep=nested(128))).reason == "too_large"


async def test_answers_are_taken_only_within_their_limits(desk):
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


async def test_answers_that_no_encoder_can_measure_are_refused_before_the_token_is_spent(desk):
    token = await desk.token()
    for value in (nested(100_000), 10**5000):
        assert (await desk.leg(token, CINDER | {"x": value})).reason == "too_large"
    await desk.leg(token, CINDER)
    assert desk.effects == ["cinder"]


async def test_each_limit_takes_exactly_its_size(desk):
    def filled(make, size):
        return make("x" * (size - len(jsontext.dumps(make("")))))

    question = asks(filled(lambda text: {"room": form({"properties": {"t": {}}}, text)}, 2**20))
    answers, reply = filled(lambda text: {"room": accept(t=text)}, 2**22), filled(says, 2**20)
    token = await desk.token(handler=returning(question))
    await desk.leg(token, answers, handler=returning(reply))
    assert (await desk.leg(token, answers)).text == reply["result"]["content"][0]["text"]


async def test_a_refusal_says_which_limit_or_rule_it_was(desk):
    token = await desk.token()
    assert "4 MiB" in (await desk.leg(token, {"x": "x" * 2**22})).text
    assert "1 MiB" in (await desk.leg(handler=returning(asks({"a": form(message="x" * 2**20)})))).text
    for _ in range(3):
        token = (reply := await desk.leg(token, {})).token
    assert "No answer came. Earlier parts" in reply.text
