"""Rules 8 to 14 of docs/decorator.md."""

import asyncio
import contextlib
import datetime
import functools
import itertools
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, Policy, interactive
from mrtr_state.testing import run
from tests.desk import says
from tests.unit.flow.player import DECLINE


async def book_while_the_price_rises(play):
    """The price rises once the room is held, when that room is no longer on offer."""
    free, prices = ["basalt", "cinder"], [10, 10, 10, 99, 99]

    async def take(room: str) -> None:
        free.remove(room)
        await play.act(room)

    @interactive
    async def book(flow: Flow):
        price = prices.pop(0)
        room = await flow.choose("room", f"Which of {len(free)}?", free, ask_if_one=False)
        await flow.confirm("price", f"Pay {price}?")
        await flow.step("hold", take, room)
        await flow.confirm("sure", "Sure?")
        await flow.step("charge", play.act, f"{price} for {room}")

    await play.start(book)
    for answer in ("cinder", True, True):
        await play.answer(answer)


async def test_rule_8_a_step_settles_a_choice(play):
    await book_while_the_price_rises(play)
    await play.answer(True)
    assert play.effects == ["cinder", "99 for cinder"]


async def test_rule_8_a_step_never_settles_a_confirmation(play):
    await book_while_the_price_rises(play)
    assert list(play.reply.questions) == ["price"]
    assert play.effects == ["cinder"]


@pytest.mark.parametrize("ends_in_a_step", [True, False])
async def test_rule_9_skipping_an_answer_does_not_book_the_room_that_was_turned_down(play, ends_in_a_step):
    free = ["basalt", "cinder"]

    @interactive
    async def book(flow: Flow):
        await flow.step("log", play.act, "log")
        room = free[0] if len(free) == 1 else await flow.choose("room", "Which room?", free)
        return await flow.step("book", play.act, room) if ends_in_a_step else room

    await play.start(book)
    free.remove("cinder")
    reply = await play.answer("cinder")
    assert (reply.result["isError"], play.effects) == (True, ["log"])
    assert "skipped 'room'" in reply.text and "Steps that ran: 'log'" in reply.text


async def test_rule_9_a_step_may_not_be_skipped(play):
    legs = itertools.count()

    @interactive
    async def pay(flow: Flow):
        await flow.step(f"charge {next(legs)}", play.act, "charge")
        await flow.confirm("receipt", "Want a receipt?")

    await play.start(pay)
    assert "skipped 'charge 0'" in (await play.answer(True)).text
    assert play.effects == ["charge"]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("ends_in_a_step", [True, False])
async def test_rule_9_a_forgotten_await_is_not_a_yes(play, ends_in_a_step):
    @interactive
    async def delete(flow: Flow):
        flow.confirm("sure", "Delete?")
        if ends_in_a_step:
            await flow.step("delete", play.act, "delete")

    assert "not awaited" in (await play.start(delete)).text
    assert play.effects == []


async def test_rule_9_a_return_after_a_caught_decline_may_skip(play):
    prices = [10, 10, 99, 99]

    @interactive
    async def pay(flow: Flow):
        try:
            await flow.confirm("price", f"Pay {prices.pop(0)}?")
        except Declined:
            return "Maybe later."
        await flow.confirm("sure", "Sure?")

    await play.start(pay)
    for answer in (True, True, DECLINE):
        await play.answer(answer)
    assert play.reply.text == "Maybe later."


@pytest.mark.parametrize("swallow", ["gather", "except"])
async def test_rule_10_a_pending_question_cannot_be_turned_into_a_yes(play, swallow):
    @interactive
    async def delete(flow: Flow):
        if swallow == "gather":
            await asyncio.gather(flow.confirm("sure", "Delete?"), return_exceptions=True)
        else:
            with contextlib.suppress(BaseException):
                await flow.confirm("sure", "Delete?")
        with contextlib.suppress(BaseException):
            await flow.step("delete", play.act, "delete")
        return "Deleted."

    assert (list((await play.start(delete)).questions), play.effects) == (["sure"], [])


@pytest.mark.parametrize("return_exceptions", [True, False])
@pytest.mark.parametrize(("answer", "effects"), [(True, ["delete"]), (DECLINE, [])])
async def test_rule_10_gathered_calls_take_effect_in_the_order_of_the_code(play, return_exceptions, answer, effects):
    @interactive
    async def delete(flow: Flow):
        calls = flow.confirm("sure", "Delete?"), flow.step("delete", play.act, "delete")
        await asyncio.gather(*calls, return_exceptions=return_exceptions)

    await play.start(delete)
    assert play.effects == []
    await play.answer(answer)
    assert play.effects == effects


async def test_rule_10_a_flow_that_outlives_its_handler_does_nothing(play):
    kept = []

    @interactive
    async def leak(flow: Flow):
        kept.append(flow)

    await play.start(leak)
    with pytest.raises(RuntimeError, match="handler has ended"):
        await kept[0].step("late", play.act, "late")
    assert play.effects == []


class Login(BaseModel):
    password: SecretStr | None


FIXES = ["return annotation", "asterisks", "result of a call"]


async def start_with_a_second_step_that_needs(fix, play):
    def secret() -> list[Login]:
        play.effects.append("second")

    @interactive
    async def book(flow: Flow):
        await flow.step("first", play.act, "first")
        await flow.step("second", {"return annotation": lambda: secret(), "asterisks": secret}.get(fix, "done"))

    return await play.start(book)


@pytest.mark.parametrize("fix", FIXES)
async def test_rule_11_a_step_whose_result_cannot_be_kept_does_not_run(play, fix):
    reply = await start_with_a_second_step_that_needs(fix, play)
    assert fix in reply.text
    assert play.effects == ["first"]


@pytest.mark.parametrize("fix", FIXES)
async def test_rule_11_the_caller_hears_what_ran_before_a_refused_step(play, fix):
    reply = await start_with_a_second_step_that_needs(fix, play)
    assert "Steps that ran: 'first'." in reply.text


class Receipt(BaseModel):
    day: datetime.date
    total: Decimal


@pytest.mark.parametrize(
    ("annotation", "value", "seen"),
    [
        (tuple[int, int], [1, 2], (1, 2)),
        (Receipt, {"day": "2027-01-02", "total": "1.10"}, Receipt(day=datetime.date(2027, 1, 2), total="1.10")),
        (bytes, b"\xff\x00", b"\xff\x00"),
        (float, float("inf"), float("inf")),
        (int, 2**70, 2**70),
        ("dict[int, set[str]]", {1: {"a"}}, {1: {"a"}}),
        (None, None, None),
    ],
)
async def test_rule_11_every_leg_sees_the_same_value(annotation, value, seen):
    values = []

    def make(_) -> annotation:
        return value

    @interactive
    async def handler(flow: Flow):
        values.append(await flow.step("make", functools.partial(make, 0)))
        await flow.confirm("sure", "Sure?")

    await run(handler, {"sure": True})
    assert [repr(each) for each in values] == [repr(seen)] * 2


async def test_rule_11_a_result_of_another_type_says_that_the_step_ran(play):
    async def wrong() -> int:
        return await play.act("book")

    @interactive
    async def book(flow: Flow):
        await flow.step("book", wrong)

    assert "'book' ran, but" in (await play.start(book, idempotency_key="k")).text
    assert ((await play.start(book, idempotency_key="k")).replayed, play.effects) == (True, ["book"])


async def test_rule_12_after_a_step_raised_it_is_not_run_again_by_another_leg(play):
    async def charge() -> None:
        await play.act("charge")
        raise TimeoutError

    @interactive
    async def pay(flow: Flow):
        try:
            await flow.step("charge", charge)
        except TimeoutError:
            await flow.step("alert", play.act, "alert")
            await flow.confirm("retry", "Try again?")

    assert "may have acted" in (await play.start(pay)).text
    assert play.effects == ["charge", "alert"]


def paying_with_an_undo(play):
    @interactive
    async def pay(flow: Flow):
        await flow.step("hold", play.act, "hold")
        try:
            await flow.confirm("pay", "Pay?")
            await flow.step("capture", play.act, "capture")
        except Exception:
            await flow.step("release", play.act, "release")
            raise

    return pay


@pytest.mark.parametrize(("answer", "effects"), [(True, ["hold", "capture"]), (DECLINE, ["hold", "release"])])
async def test_rule_13_except_undoes_only_on_a_decline(play, answer, effects):
    await play.start(paying_with_an_undo(play))
    await play.answer(answer)
    assert play.effects == effects


async def test_rule_13_except_does_not_undo_when_a_leg_ends(play):
    await play.start(paying_with_an_undo(play))
    assert play.effects == ["hold"]


async def test_rule_13_a_step_in_finally_does_not_run_when_a_leg_ends(play):
    @interactive
    async def pay(flow: Flow):
        try:
            await flow.confirm("pay", "Pay?")
        finally:
            await flow.step("release", play.act, "release")

    assert (list((await play.start(pay)).questions), play.effects) == (["pay"], [])


async def test_rule_14_a_reusable_token_runs_no_step(play, desk):
    desk.configure(policy=Policy(single_use=False))

    @interactive
    async def pay(flow: Flow):
        await flow.remember("read", play.act, "read")
        await flow.confirm("pay", "Pay?")
        await flow.step("charge", play.act, "charge")

    await play.start(pay)
    assert "needs single use" in (await play.answer(True)).text
    assert play.effects == ["read"]


@pytest.mark.parametrize("keyed_first_leg", [False, True])
async def test_rule_14_a_rerun_repeats_the_step_in_doubt_with_the_same_downstream_key(play, desk, keyed_first_leg):
    desk.configure(policy=Policy(rerun_after_crash=True))

    async def charge(key: str) -> None:
        await play.act(key)
        await asyncio.sleep(5)

    @interactive
    async def pay(flow: Flow):
        if not keyed_first_leg:
            await flow.step("hold", play.act, "hold")
            await flow.confirm("pay", "Pay?")
        await flow.step("charge", charge, flow.idempotency_key("charge"))
        return flow.idempotency_key("other")

    async def handler(call):
        return says(await pay())

    leg = {"handler": handler, "idempotency_key": "k"}
    sent = () if keyed_first_leg else (await desk.token(**leg), {"pay": accept(pay=True)})
    await desk.crash(*sent, **leg)
    await asyncio.sleep(30)
    other = (await desk.leg(*sent, **leg)).text
    *earlier, key, again = play.effects
    assert (earlier, key) == ([] if keyed_first_leg else ["hold"], again)
    await play.start(pay)
    assert len({key, other, (play.reply if keyed_first_leg else await play.answer(True)).text}) == 3
