"""Steps and remembered reads, beyond the numbered rules."""

import asyncio
import contextlib
import itertools
import threading

import pytest

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, NoEffect, Policy, Refused, interactive
from mrtr_state.flow.decorator import is_interactive
from mrtr_state.testing import run
from tests.desk import says
from tests.unit.flow.player import DECLINE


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


async def test_a_step_cannot_use_the_flow(play):
    @interactive
    async def nest(flow: Flow):
        async def inner() -> None:
            await flow.confirm("sure", "Sure?")

        await flow.step("outer", inner)

    assert "cannot use the flow" in (await play.start(nest)).text


async def test_a_steps_key_must_be_text(play):
    @interactive
    async def numbered(flow: Flow):
        await flow.step(1, play.act, "one")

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
async def test_a_takeover_whose_room_is_gone_stays_in_doubt(play, desk, rooms):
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


def unresolved() -> "Missing": ...  # noqa: F821


def bare(): ...


@pytest.mark.parametrize(
    ("fn", "fix"), [(bare, r"def bare\(...\) -> None"), (unresolved, "exist at run time"), (lambda: 1, "Wrap a lambda")]
)
async def test_a_step_without_a_usable_annotation_names_the_fix(fn, fix):
    @interactive
    async def handler(flow: Flow):
        await flow.step("a", fn)

    with pytest.raises(TypeError, match=fix):
        await run(handler, {})
    assert (is_interactive(handler), is_interactive(fn)) == (True, False)
