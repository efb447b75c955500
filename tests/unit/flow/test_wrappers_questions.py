"""A decorator or middleware above `@interactive` asks a question of its own, in place of the handler."""

import json
from hashlib import sha256
from pathlib import Path

import pytest

from examples.rig.wire import accept
from mrtr_state import Flow, Refused, interactive
from mrtr_state.core.tokens import Continuation
from mrtr_state.flow.requests import one_field
from tests.desk import CINDER, asks, says
from tests.unit.flow.order import DIES_AFTER
from tests.unit.flow.test_segments import ITEMS, dies_late, ships
from tests.unit.test_appended_formats import call, restored

TEXT = (Path(__file__).parents[2] / "vectors/v1-steps.json").read_bytes()


async def drops_the_state(call):
    return asks()


async def has_its_own_state(call):
    return asks(state="mine")


async def keeps_the_state(call):
    return asks(state=call.state)


async def asks_alike(call):
    return asks({"sure": one_field("Stay signed in?", "sure", {"type": "boolean"})}, call.state)


async def gives_up(call):
    return says("Try later.")


@pytest.fixture(params=[drops_the_state, has_its_own_state])
def loses_the_journal(request):
    return request.param


async def holds_then_asks(order, *, with_undo=False):
    async def holds(flow: Flow):
        await flow.step("hold", order.act, "hold")
        if with_undo:
            flow.on_failure(flow.ensure, "release", order.act, "release")
        await flow.confirm("sure", "Sure?")
        return "Held."

    order.use(holds)
    return (await order.send()).token, {"sure": accept(sure=True)}


async def test_one_before_the_first_step_is_sent(order):
    async def asks_first(flow: Flow):
        await flow.confirm("sure", "Sure?")

    order.use(asks_first)
    question = await order.send()
    reply = await order.send(question.token, {"sure": accept(sure=True)}, handler=drops_the_state)
    assert list(reply.questions) == ["room"]


async def test_one_that_loses_a_finished_step_is_not_sent(order, loses_the_journal):
    reply = await order.send(*await holds_then_asks(order), handler=loses_the_journal)
    await order.send()
    assert (reply["error"]["code"], order.effects) == (-32603, ["hold"])


async def test_the_undos_that_it_would_lose_stay_listed(order, loses_the_journal):
    await order.send(*await holds_then_asks(order, with_undo=True), handler=loses_the_journal)
    assert await order.is_stuck()


async def test_a_resuming_flow_stays_as_it_was(order, loses_the_journal):
    order.goes_wrong(pay=TimeoutError())
    await order.send()
    await order.send(handler=loses_the_journal)
    assert await order.is_stuck()
    assert ((await order.send()).text, order.effects) == ("Ordered.", ["hold", "book", "pay", "pay", "mail"])


async def test_a_flow_goes_on_after_one_that_keeps_the_state(order):
    theirs = await order.send(*await holds_then_asks(order), handler=keeps_the_state)
    ours = await order.send(theirs.token, CINDER)
    assert ((await order.answer(ours)).text, order.effects) == ("Held.", ["hold"])


async def test_a_second_one_cannot_lose_what_the_first_kept(order):
    theirs = await order.send(*await holds_then_asks(order), handler=keeps_the_state)
    assert (await order.send(theirs.token, CINDER, handler=drops_the_state))["error"]["code"] == -32603


async def test_one_that_keeps_the_state_keeps_the_undos(order):
    theirs = await order.send(*await holds_then_asks(order, with_undo=True), handler=keeps_the_state)
    await order.send(theirs.token, CINDER, handler=gives_up)
    assert await order.is_stuck()


async def test_a_step_in_doubt_stays_listed_while_it_is_open(order):
    order.goes_wrong(pay=TimeoutError())
    await order.send()
    theirs = await order.send(handler=keeps_the_state)
    assert (list(theirs.questions), await order.is_stuck()) == (["room"], True)


async def test_none_is_sent_while_a_long_flow_resumes(order):
    order.use(ships(order))
    await dies_late(order)
    assert (await order.send(handler=keeps_the_state))["error"]["code"] == -32603
    assert ((await order.send()).text, order.effects) == ("True", ITEMS)


def test_the_vector_is_unchanged():
    assert sha256(TEXT).hexdigest() == "936a7d9922c37a5568a5b2db0e9f9f4de138440f6c02677242111a71fecd4433"


async def test_a_frozen_token_says_that_it_holds_a_step():
    vectors = json.loads(TEXT)
    guard, token = await restored("question", vectors), vectors["question"]["token"]
    reply = await call(guard, drops_the_state, token=token, answers={"sure": accept(sure=True)})
    assert reply["error"]["code"] == -32603


async def test_one_in_place_of_the_result_of_a_step_is_not_sent(order):
    async def pays(flow: Flow):
        await flow.step("pay", order.act, "pay")

    async def asks_afterwards(call):
        await order.leg["handler"](call)
        return asks(state=call.state)

    order.use(pays)
    reply = await order.send(handler=asks_afterwards)
    await order.send()
    assert ("error" in reply, order.effects) == (True, ["pay"])


async def test_none_is_sent_that_would_lose_a_ruling(order):
    order.goes_wrong(pay=TimeoutError())
    await order.send()
    await order.settle("pay", b'"pay"')
    theirs = await order.send(handler=keeps_the_state)
    await (order.send() if "error" in theirs else order.send(theirs.token, CINDER))
    assert order.effects == ["hold", "book", "pay", "mail"]


async def test_a_yes_to_one_of_the_same_name_is_no_yes_to_the_flow(order):
    async def pays(flow: Flow):
        await flow.confirm("sure", "Pay?")
        await flow.step("pay", order.act, "pay")

    order.use(pays)
    ours = await order.send()
    theirs = await order.send(ours.token, {"sure": accept(sure=False)}, handler=asks_alike)
    reply = await order.answer(theirs)
    assert order.effects == []
    assert reply.questions["sure"]["params"]["message"].startswith("Pay?")


async def test_its_yes_is_not_saved_while_an_earlier_question_is_asked_again(order):
    terms = ["Old terms?"]

    async def pays(flow: Flow):
        await flow.confirm("terms", terms[-1])
        await flow.confirm("sure", "Pay?")
        await flow.step("pay", order.act, "pay")

    order.use(pays)
    ours = await order.answer(await order.send())
    theirs = await order.send(ours.token, {"sure": accept(sure=False)}, handler=asks_alike)
    terms.append("New terms?")
    reply = await order.answer(await order.answer(theirs))
    assert (list(reply.questions), order.effects) == (["sure"], [])


async def test_a_frozen_token_says_that_a_wrapper_has_asked():
    def hold() -> None: ...

    @interactive
    async def book(flow: Flow):
        await flow.step("hold", hold)
        await flow.confirm("sure", "Sure?")

    vectors = json.loads(TEXT)
    guard, token = await restored("wrapper", vectors), vectors["wrapper"]["token"]
    reply = await call(guard, lambda call: book(), token=token, answers={"sure": accept(sure=True)})
    assert list(reply.questions) == ["sure"]


async def test_a_ruling_for_one_run_outlasts_a_question_that_was_not_sent(order):
    async def pays(flow: Flow):
        return await flow.step("pay", order.act, "pay")

    order.use(pays, resume=False)
    order.goes_wrong(pay=DIES_AFTER)
    await order.crash()
    await order.settle("pay", b'"settled"')
    await order.send(handler=keeps_the_state)
    assert ((await order.send()).text, order.effects) == ("settled", ["pay"])


async def test_a_state_that_is_no_journal_runs_no_step(order):
    theirs = await order.send(handler=has_its_own_state)
    reply = await order.send(theirs.token, CINDER)
    assert ("another kind" in reply.text, order.effects) == (True, [])


@pytest.mark.parametrize("name", ["sure", "stay"])
async def test_a_yes_to_one_that_an_earlier_release_sent_is_no_yes_to_the_flow(order, monkeypatch, name):
    async def pays(flow: Flow):
        await flow.confirm("sure", "Pay?")
        await flow.step("pay", order.act, "pay")

    async def asks_to_stay(call):
        return asks({name: one_field("Stay signed in?", name, {"type": "boolean"})}, call.state)

    def unmarked(*fields, asked_outside_a_flow, **more):
        return Continuation(*fields, **more)

    monkeypatch.setattr("mrtr_state.core.handler.Continuation", unmarked)
    order.use(pays)
    theirs = await order.send((await order.send()).token, {"sure": accept(sure=False)}, handler=asks_to_stay)
    reply = await order.send(theirs.token, {name: accept(**{name: True})})
    assert (list(reply.questions), order.effects) == (["sure"], [])


@pytest.mark.parametrize("reason", ["forbidden", "rate_limited", "store_unavailable"])
async def test_a_ruling_for_one_run_outlasts_a_wrappers_refusal(order, reason):
    async def pays(flow: Flow):
        return await flow.step("pay", order.act, "pay")

    async def refuses(call):
        raise Refused(reason)

    order.use(pays, resume=False)
    order.goes_wrong(pay=DIES_AFTER)
    await order.crash()
    await order.settle("pay", b'"settled"')
    await order.send(handler=refuses)
    assert ((await order.send()).text, order.effects) == ("settled", ["pay"])


async def test_a_message_that_json_rewrites_is_still_the_flows_own(order):
    async def pays(flow: Flow):
        await flow.confirm("sure", "Send \ud83d" + "\ude00?")  # JSON joins the two halves.
        await flow.step("pay", order.act, "pay")

    order.use(pays)
    await order.answer(await order.send())
    assert order.effects == ["pay"]
