"""Rules 8 to 14 of docs/decorator.md."""

import asyncio
import contextlib
import datetime
import functools
import itertools
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, NoEffect, Policy, Refused, interactive
from mrtr_state.testing import run
from tests.desk import says
from tests.unit.flow.player import DECLINE


async def test_rule_8_a_step_settles_a_choice_but_never_a_confirmation(play):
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
    assert (list(play.reply.questions), play.effects) == (["price"], ["cinder"])
    await play.answer(True)
    assert play.effects == ["cinder", "99 for cinder"]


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


@pytest.mark.parametrize("fix", ["return annotation", "asterisks", "result of a call"])
async def test_rule_11_a_step_whose_result_cannot_be_kept_does_not_run_and_the_caller_hears_what_did(play, fix):
    def secret() -> list[Login]:
        play.effects.append("second")

    @interactive
    async def book(flow: Flow):
        await flow.step("first", play.act, "first")
        await flow.step("second", {"return annotation": lambda: secret(), "asterisks": secret}.get(fix, "done"))

    text = (await play.start(book)).text
    assert (fix in text, "Steps that ran: 'first'." in text, play.effects) == (True, True, ["first"])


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


@pytest.mark.parametrize(("answer", "effects"), [(True, ["hold", "capture"]), (DECLINE, ["hold", "release"])])
async def test_rule_13_except_undoes_on_a_decline_and_not_when_a_leg_ends(play, answer, effects):
    @interactive
    async def pay(flow: Flow):
        await flow.step("hold", play.act, "hold")
        try:
            await flow.confirm("pay", "Pay?")
            await flow.step("capture", play.act, "capture")
        except Exception:
            await flow.step("release", play.act, "release")
            raise

    await play.start(pay)
    assert play.effects == ["hold"]
    await play.answer(answer)
    assert play.effects == effects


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


async def test_remember_keeps_a_read_until_the_answer_before_it_is_withdrawn(play):
    free, ticks = ["basalt", "cinder"], itertools.count()

    async def quote(room: str) -> str:
        return f"{room} {next(ticks)}"

    @interactive
    async def book(flow: Flow):
        room = await flow.choose("room", "Which room?", free)
        offer = await flow.remember("quote", quote, room)
        await flow.confirm("sure", f"Take {offer}?")
        return offer

    await play.start(book)
    await play.answer("cinder")
    free.remove("cinder")
    for answer in (True, "basalt", True):
        await play.answer(answer)
    assert play.reply.text == "basalt 1"


@pytest.mark.parametrize("acted", [False, True])
@pytest.mark.parametrize("ending", [DECLINE, NoEffect("Sold out."), Refused("forbidden"), "bad answers"], ids=str)
async def test_a_key_is_freed_only_before_the_first_step(play, acted, ending):
    @interactive
    async def buy(flow: Flow):
        await (flow.step if acted else flow.remember)("first", play.act, "first")
        await flow.confirm("sure", "Buy?")
        raise ending

    await play.start(buy, idempotency_key="k")
    for answer in ["x"] * 3 if ending == "bad answers" else [DECLINE if ending is DECLINE else True]:
        assert not (await play.answer(answer)).replayed
    assert play.reply.result["isError"]
    assert (await play.start(buy, idempotency_key="k")).replayed is acted


async def test_a_step_whose_question_cannot_be_recorded_is_not_called_safe_to_retry(play, desk):
    @interactive
    async def pay(flow: Flow):
        await flow.step("hold", play.act, "hold")
        await flow.confirm("pay", "Pay?")

    desk.a.link.down = True
    assert (await play.start(pay)).reason == "outcome_unknown"


async def test_a_sync_step_runs_off_the_event_loop():
    class Where:
        def __call__(self) -> int:
            return threading.get_ident()

    @interactive
    async def handler(flow: Flow):
        return await flow.step("where", Where())

    assert await run(handler, {}) != threading.get_ident()


async def test_a_step_cannot_use_the_flow_and_a_key_is_text(play):
    @interactive
    async def nest(flow: Flow):
        async def inner() -> None:
            await flow.confirm("sure", "Sure?")

        await flow.step("outer", inner)

    @interactive
    async def numbered(flow: Flow):
        await flow.step(1, play.act, "one")

    assert "cannot use the flow" in (await play.start(nest)).text
    assert "must be a string" in (await play.start(numbered)).text


async def test_a_read_that_fails_has_done_nothing_so_the_flow_may_go_on_asking():
    def read() -> int:
        raise TimeoutError

    @interactive
    async def handler(flow: Flow):
        with contextlib.suppress(TimeoutError):
            await flow.remember("price", read)
        return await flow.choose("size", "Which?", ["s", "l"])

    assert await run(handler, {"size": "l"}) == "l"


@pytest.mark.parametrize("rooms", [["basalt"], ["basalt", "cinder"]])
async def test_a_takeover_neither_books_another_room_nor_frees_the_key(play, desk, rooms):
    desk.configure(policy=Policy(rerun_after_crash=True))
    free = list(rooms)

    async def take(room: str) -> None:
        free.remove(room)
        await play.act(room)
        await asyncio.sleep(5)

    @interactive
    async def book(flow: Flow):
        await take(await flow.choose("room", "Which room?", free))  # In a step, its checkpoint would keep the answer.

    async def handler(call):
        return says(await book())

    leg = {"handler": handler, "idempotency_key": "k"}
    await desk.crash(await desk.token(**leg), {"room": accept(room="basalt")}, **leg)
    await asyncio.sleep(30)
    assert [(await desk.leg(**leg)).reason for _ in range(2)] == ["outcome_unknown"] * 2
    assert play.effects == ["basalt"]


async def test_a_flow_that_crashed_once_never_claims_to_have_done_nothing(play, desk):
    desk.configure(policy=Policy(rerun_after_crash=True))

    @interactive
    async def book(flow: Flow):
        if not play.effects:
            await flow.step("hold", play.act, "hold")
            await asyncio.sleep(5)
        await flow.confirm("sure", "Sure?")

    await desk.crash(handler=lambda call: book(), idempotency_key="k")
    await asyncio.sleep(30)
    await play.start(book, idempotency_key="k")
    assert "an attempt that crashed" in (await play.answer(DECLINE)).text
    assert (await play.start(book, idempotency_key="k")).replayed


@pytest.mark.parametrize(
    ("kind", "again", "charges"),
    [("remember", True, ["109"]), ("remember", DECLINE, ["100"]), ("step", True, ["109"]), ("step", False, [])],
)
async def test_what_was_built_on_a_yes_does_not_outlast_a_no(play, kind, again, charges):
    fees = [9, 9]

    def quote(express: bool) -> int:
        return 100 + 9 * express

    @interactive
    async def pay(flow: Flow):
        express = False
        with contextlib.suppress(Declined):
            await flow.confirm("express", f"Express, for {fees.pop() if fees else 'the same 9'}?")
            express = True
        total = await getattr(flow, kind)("total", quote, express)
        await flow.choose("card", "Which card?", ["red", "blue"])
        await flow.step("charge", play.act, str(total))

    await play.start(pay)
    for answer in (True, "red", again):
        await play.answer(answer)
    if play.reply.questions:
        await play.answer("red")
    assert play.effects == charges


async def test_a_new_choice_leaves_the_old_ones_confirmation_behind(play):
    free = ["basalt", "cinder"]

    @interactive
    async def book(flow: Flow):
        room = await flow.choose("room", "Which room?", free)
        await flow.confirm(f"ok {room}", "Sure?")
        await flow.step("book", play.act, room)

    await play.start(book)
    await play.answer("cinder")
    free.remove("cinder")
    for answer in (True, "basalt", True):
        await play.answer(answer)
    assert play.effects == ["basalt"]


@pytest.mark.parametrize("size", [1, 2**20])
async def test_a_refusal_by_the_guard_warns_of_earlier_steps(play, size):
    @interactive
    async def export(flow: Flow):
        await flow.step("export", play.act, "x" * size)
        await flow.confirm("mail", "Mail it?")

    await play.start(export)
    while play.reply.questions:
        await play.answer("no boolean")
    assert "may have taken effect" in play.reply.text


async def test_a_settled_choice_outlasts_a_reversed_confirmation_before_it(play):
    texts = ["Gift?"] * 3

    @interactive
    async def send(flow: Flow):
        with contextlib.suppress(Declined):
            await flow.confirm("gift", texts.pop() if texts else "As a gift?")
        await flow.step("pack", play.act, await flow.choose("box", "Which box?", ["small", "large"]))
        await flow.confirm("send", "Send?")

    await play.start(send)
    for answer in (True, "small", True, DECLINE):
        await play.answer(answer)
    assert ("since reversed" in play.reply.text, play.effects) == (True, ["small"])


async def test_after_a_step_not_even_the_no_effect_mark_frees_the_key(play, desk):
    @interactive
    async def pay(flow: Flow):
        await flow.step("charge", play.act, "charge")

    async def handler(call):
        return says(await pay(), _meta={"mrtr-state/no-effect": True})

    for _ in range(2):
        await desk.leg(handler=handler, idempotency_key="k")
    assert play.effects == ["charge"]


async def test_a_question_that_is_too_large_frees_the_key_of_a_flow_without_steps(play):
    @interactive
    async def verbose(flow: Flow):
        await flow.confirm("sure", "x" * 2**20)

    for _ in range(2):
        reply = await play.start(verbose, idempotency_key="k")
        assert (reply.reason, reply.replayed, "taken effect" in reply.text) == ("too_large", False, False)


async def test_a_second_approval_of_something_else_does_not_pass_for_a_step_that_ran(play):
    files = ["a.log", "b.log"]

    async def delete(name: str, connection: object) -> None:
        files.remove(name)

    @interactive
    async def clean(flow: Flow):
        name = files[0]
        await flow.confirm("sure", f"Delete {name}?")
        await flow.step("delete", delete, name, connection=object())
        await flow.confirm("mail", "Mail a report?")
        return f"Deleted {name}."

    await play.start(clean)
    while play.reply.questions:
        await play.answer(True)
    assert ("other arguments" in play.reply.text, files) == (True, ["b.log"])
