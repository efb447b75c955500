"""`Guard.once`: an action under a key, outside any flow."""

import asyncio
import datetime
from dataclasses import dataclass

import pytest

from mrtr_state import Guard, NoEffect, Refused


async def reason_of(call):
    with pytest.raises(Refused) as raised:
        await call
    return raised.value.reason


@pytest.fixture
def action(desk):
    async def action():
        desk.effects.append(1)
        await asyncio.sleep(5)
        return {"on": datetime.date(2027, 1, 1), "pair": (1, 2)}

    return action


def eight_callers(desk, action):
    return asyncio.gather(*(guard.once("k", action, arguments=[1]) for guard in (desk.a, desk.b) * 4))


async def test_once_runs_an_action_once(desk, action):
    await eight_callers(desk, action)
    assert desk.effects == [1]


async def test_every_caller_of_once_sees_the_json_form_of_the_result(desk, action):
    assert await eight_callers(desk, action) == [{"on": "2027-01-01", "pair": [1, 2]}] * 8


async def test_once_with_other_arguments_is_a_conflict(desk, action):
    await desk.a.once("k", action, arguments=[1])
    assert await reason_of(desk.a.once("k", action, arguments=[2])) == "key_conflict"
    assert desk.effects == [1]


async def test_once_refuses_a_blank_key(desk, action):
    assert await reason_of(desk.a.once(" ", action)) == "key_required"
    assert desk.effects == []


async def test_a_key_of_once_belongs_to_its_principal(desk, action):
    await desk.a.once("k", action, arguments=[1])
    await desk.a.once("k", action, principal="bob")
    assert desk.effects == [1, 1]


async def test_once_frees_its_key_only_for_no_effect():
    guard, effects = Guard(), []

    def fail(error):
        effects.append(error)
        raise error

    for error in (NoEffect, NoEffect, KeyError):
        with pytest.raises(error):
            await guard.once("k", lambda error=error: fail(error))
    assert await reason_of(guard.once("k", lambda: fail(KeyError))) == "outcome_unknown"
    assert effects == [NoEffect, NoEffect, KeyError]


async def test_once_with_a_result_that_cannot_be_kept_does_not_run_again():
    guard = Guard()
    with pytest.raises(TypeError, match="action ran"):
        await guard.once("k", object)
    assert await reason_of(guard.once("k", object)) == "already_done"
    assert await guard.once("none", lambda: None) is await guard.once("none", lambda: 1) is None


async def test_once_needs_a_store():
    storeless = Guard(store="none")
    with pytest.raises(ValueError, match="needs a store"):
        await storeless.once("k", list)
    await storeless.aclose()


async def test_once_needs_a_function():
    with pytest.raises(TypeError, match="lambda"):
        await Guard().once("k", "result")


async def test_once_needs_a_key():
    with pytest.raises(Refused, match="needs an idempotency key"):
        await Guard().once(None, print)


async def test_once_needs_arguments_with_a_json_form():
    with pytest.raises(TypeError, match="not JSON"):
        await Guard().once("k", print, arguments=[object()])


@dataclass
class Basket:
    items: object


async def test_the_order_of_a_list_makes_other_arguments(desk, action):
    await desk.a.once("k", action, arguments=Basket([1, 2]))
    assert await reason_of(desk.a.once("k", action, arguments=Basket([2, 1]))) == "key_conflict"


async def test_the_order_of_a_set_does_not(desk, action):
    for items in ({0, 8, "a"}, {"a", 8, 0}):
        await desk.a.once("k", action, arguments=Basket(items))
    assert desk.effects == [1]


@pytest.mark.parametrize("wrap", [lambda value: [value], lambda value: {"in": value}])
async def test_arguments_that_contain_themselves_are_too_large(desk, action, wrap):
    basket = Basket(None)
    basket.items = wrap(basket)
    assert await reason_of(desk.a.once("k", action, arguments=basket)) == "too_large"


@pytest.mark.parametrize("value", ["paid", None, 7, [1], {"isError": True}])
async def test_a_result_that_the_store_fails_to_record_is_returned(desk, value):
    async def pay():
        desk.a.link.down = True
        return value

    assert await desk.a.once("k", pay) == value
