"""`testing.Caller`."""

import pytest

from mrtr_state import Declined, Flow, NoEffect, Refused, interactive
from mrtr_state.testing import Caller, crashes


@pytest.fixture
def effects():
    return []


@pytest.fixture
def failures():
    return []


@pytest.fixture
def buy(effects, failures):
    async def act(what: str) -> None:
        if what == "pay" and failures:
            raise failures.pop()
        effects.append(what)

    @interactive(resume=True)
    async def buy(flow: Flow, item: object = None) -> str | None:
        await flow.ensure("hold", act, "hold")
        flow.on_failure(flow.ensure, "release", act, "release")
        await flow.confirm("sure", "Sure?")
        await flow.ensure("pay", act, "pay")
        return flow.call.principal

    return buy


async def test_the_same_key_goes_on_after_a_failure(buy, effects, failures):
    caller = Caller(principal="ann")
    failures.append(TimeoutError())
    with pytest.raises(TimeoutError):
        await caller.run(buy, {"sure": True}, idempotency_key="k")
    assert (await caller.run(buy, {}, idempotency_key="k"), effects) == ("ann", ["hold", "pay"])


async def test_a_key_that_has_ended_gives_its_result_again(buy, effects):
    caller = Caller(principal="ann")
    results = [await caller.run(buy, {"sure": True}, idempotency_key="k") for _ in range(2)]
    assert (results, effects) == (["ann", "ann"], ["hold", "pay"])


@pytest.mark.parametrize("error", [NoEffect, Declined])
async def test_a_key_that_has_failed_raises_again(buy, effects, failures, error):
    caller = Caller()
    failures.append(NoEffect())
    for _ in range(2):
        with pytest.raises(error):
            await caller.run(buy, {"sure": error is NoEffect}, idempotency_key="k")
    assert effects == ["hold", "release"]


async def test_other_arguments_conflict_with_the_key(buy):
    caller = Caller()
    await caller.run(buy, {"sure": True}, item="lamp", idempotency_key="k")
    with pytest.raises(Refused, match="other arguments"):
        await caller.run(buy, {"sure": True}, item="desk", idempotency_key="k")


async def test_a_stand_in_is_no_argument_of_the_call(buy, effects):
    caller = Caller()
    for _ in range(2):
        await caller.run(buy, {"sure": True}, item=object(), idempotency_key="k")
    assert effects == ["hold", "pay"]


async def test_a_handler_that_declares_the_key_gets_it():
    @interactive
    async def echo(flow: Flow, idempotency_key: str) -> str:
        return idempotency_key

    assert await Caller().run(echo, {}, idempotency_key="k") == "k"


async def test_its_crashes_reach_the_undos(buy, effects):
    points = []
    async for point, result in Caller().crashes(buy, {"sure": False}):
        assert (isinstance(result, Declined), set(effects)) == (True, {"hold", "release"}), point
        points.append(point)
        effects.clear()
    assert {"before step 'release'", "after step 'release'"} <= set(points)


async def test_plain_crashes_raises_what_the_handler_does(buy, failures):
    failures += [ValueError(), ValueError()]
    with pytest.raises(ValueError):
        await anext(crashes(buy, {"sure": True}))


async def test_its_crashes_end_at_a_question_that_has_no_answer(buy):
    *_, last = [crash async for crash in Caller().crashes(buy, {})]
    assert "has no answer" in str(last.result)
