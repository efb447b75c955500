"""What a retry makes of a leg whose worker died."""

import asyncio
import contextlib
import re

import pytest

from examples.rig.wire import accept
from mrtr_state import Declined, Flow, NoEffect, Policy, Refused, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.testing import crashes
from tests.unit.flow.refund import ONCE, TWICE, Refund
from tests.unit.gate.calls import MUTE, code_of


@pytest.mark.parametrize(
    ("mode", "how", "stall", "effects"),
    [
        ("plain", "step", "between", None),
        ("plain", "ensure", "pay", None),
        ("plain", "step", "pay", None),
        ("resume", "step", "between", ONCE),
        ("resume", "ensure", "pay", TWICE),
        ("resume", "step", "pay", None),
        ("rerun", "step", "between", ONCE),
        ("rerun", "ensure", "pay", TWICE),
        ("rerun", "step", "pay", TWICE),
    ],
)
async def test_what_was_in_flight_decides_whether_a_retry_goes_on(desk, mode, how, stall, effects):
    desk.configure(policy=Policy(rerun_after_crash=mode == "rerun"))
    refund = await Refund(desk, how, resume=mode == "resume", stall=stall).crash()
    before, replies = list(refund.effects), await asyncio.gather(refund.retry(), refund.retry(on=desk.b))
    assert ({reply.reason for reply in replies}, refund.effects) == (
        {None if effects else "outcome_unknown"},
        effects or before,
    )
    if not effects:
        assert (
            f"finished: 'hold'.{' Step in doubt: ' + repr('pay') + '.' if stall == 'pay' else ''} The"
            in replies[0].text
        )


async def test_a_call_of_n_steps_takes_n_plus_2_writes_each_with_a_version_of_its_own(desk):
    await Refund(desk, stall=None).retry()
    assert len({write.version for write in desk.writes}) == len(desk.writes) == 5


async def test_a_paused_worker_that_wakes_after_a_takeover_begins_no_step(desk):
    refund = Refund(desk, stall="between")
    paused = asyncio.create_task(refund.retry())
    await asyncio.sleep(1)
    desk.a.link.down = True
    await asyncio.sleep(40)
    assert (await refund.retry(on=desk.b)).text == "paid 7"
    desk.a.link.down = False
    assert ((await paused).reason, refund.effects) == ("in_progress", ONCE)


async def test_a_worker_that_wakes_just_before_its_successors_swap_wins(desk):
    refund, swap = Refund(desk, stall="between"), desk.b.link.swap
    desk.a.link.faults[:] = [None] * 3 + ["lost request"] * 10  # all renewals until it wakes
    paused = asyncio.create_task(refund.retry())

    async def late(id, expected, *args, **kwargs):
        if expected:
            await asyncio.sleep(60)
        return await swap(id, expected, *args, **kwargs)

    async def act(what: str) -> int:
        refund.effects.append(what)
        await asyncio.sleep(3 * (what == "pay"))
        return 7

    await asyncio.sleep(41)
    refund.act, desk.b.link.swap = act, late
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mrtr_state.core.ledger.records._DEADLINE", 99)
        await asyncio.gather(refund.retry(on=desk.b), paused)
    assert refund.effects == ONCE


@pytest.mark.parametrize("faults", [["lost reply"], ["lost request", "lost reply"], ["hang"]])
async def test_a_checkpoint_whose_fate_is_unknown_is_written_again(desk, faults):
    refund = Refund(desk, stall=None)
    desk.a.link.faults[:] = [None, *faults]
    assert ((await refund.retry()).text, (await refund.retry()).replayed, refund.effects) == ("paid 7", True, ONCE)


@pytest.mark.parametrize(
    ("resume", "reasons", "effects"), [(True, ["in_progress", None], ONCE), (False, ["outcome_unknown"] * 2, ["hold"])]
)
async def test_a_step_whose_checkpoint_fails_does_not_run(desk, resume, reasons, effects):
    refund = Refund(desk, resume=resume, stall=None)
    desk.a.link.faults[:] = [None, None, *["lost reply"] * 3]
    first = await refund.retry()
    assert refund.effects == ["hold"]
    assert ([first.reason, (await refund.retry()).reason], refund.effects) == (reasons, effects)


async def test_a_duplicate_waits_through_any_number_of_checkpoints(desk):
    async def tick() -> None:
        await asyncio.sleep(0.1)

    @interactive
    async def count(flow: Flow):
        for number in range(150):
            await flow.step(str(number), tick)
        return "done"

    (refund := Refund(desk)).use(count)
    assert [reply.text for reply in await asyncio.gather(refund.retry(), refund.retry(on=desk.b))] == ["done"] * 2


@pytest.mark.parametrize("key", ["k", None])
async def test_a_resumed_leg_keeps_the_room_that_the_dead_one_took(desk, key):
    free, refund = ["basalt", "cinder"], Refund(desk, stall="basalt")

    @interactive(resume=True)
    async def book(flow: Flow):
        room = await flow.choose("room", "Which?", [room for room in free if room not in refund.effects])
        await flow.ensure("take", refund.act, room)
        return room

    refund.use(book, key)
    await refund.crash(*(sent := ((await refund.retry()).token, {"room": accept(room="basalt")})))
    assert (await refund.retry(*sent)).text == "basalt"


async def test_a_resumed_leg_does_not_meet_the_gate_again(desk):
    desk.configure(policy=Policy(confirm=True))
    refund = Refund(desk, stall="between")
    await refund.crash((await refund.retry()).token, {"confirm": accept(confirm=True)})
    assert ((await refund.retry()).text, refund.effects) == ("paid 7", ONCE)


@pytest.mark.parametrize("why", ["rolled back", "old", "too large", "cleaned up"])
async def test_what_never_resumes(desk, why):
    desk.configure(policy=Policy(rerun_after_crash=True))
    refund = Refund(desk, "ensure")

    async def bulky() -> str:
        return "x" * (17 << 20)

    @interactive(resume=True)
    async def odd(flow: Flow):
        try:
            await flow.ensure("first", bulky) if why == "too large" else await flow.ensure("first", refund.act, "first")
        finally:
            await flow.ensure("pay", refund.act, "pay")

    if why in ("too large", "cleaned up"):
        refund.failures["first"] = TimeoutError()
        refund.use(odd)
    before = list((await refund.crash()).effects)
    desk.restore(desk.snapshot(), noticed=why == "rolled back")
    await asyncio.sleep(23 * 3600 * (why == "old"))
    assert ((await refund.retry()).reason, refund.effects) == ("outcome_unknown", before)
    assert (await refund.show())["phase"] == ("rolled back" if why == "rolled back" else "dead")


def with_a_slow_bank(desk):
    refund = Refund(desk, "ensure", stall=None)
    refund.failures["pay"] = TimeoutError("The bank is slow.")
    return refund


async def test_the_exception_of_an_ensure_goes_to_the_caller(desk):
    with pytest.raises(TimeoutError, match="bank"):
        await with_a_slow_bank(desk).retry()


async def test_a_retry_runs_an_ensure_that_raised_again(desk):
    refund = with_a_slow_bank(desk)
    with contextlib.suppress(TimeoutError):
        await refund.retry()
    assert (await refund.show())["phase"] == "resumable"
    assert (await refund.retry()).text == "paid 7"
    assert refund.effects == ONCE


@pytest.mark.parametrize(("where", "freed"), [("hold", True), ("pay", False)])
async def test_a_step_that_raises_no_effect_frees_the_key_only_if_nothing_else_can_have_acted(desk, where, freed):
    refund = Refund(desk, stall=None)
    refund.failures[where] = NoEffect("Declined by the bank.")
    assert ("no-effect" in str(await refund.retry()), not (await refund.retry()).replayed) == (freed, freed)


async def test_a_leg_that_runs_past_its_time_is_a_crash_like_any_other(desk):
    desk.configure(ttl=50)
    refund = Refund(desk, "ensure")
    assert re.search("in doubt: 'pay'.* record [0-9a-f]{64}", (await refund.retry()).text)
    assert ((await refund.retry()).text, refund.effects) == ("paid 7", TWICE)


async def test_an_ensure_that_is_left_in_doubt_over_a_question_still_grows_too_old(desk):
    desk.configure(ttl=100_000)
    refund, prices = Refund(desk), [1, 1, 2, 2]

    @interactive(resume=True)
    async def pay(flow: Flow):
        await flow.confirm("sure", f"Pay {prices.pop(0)}?")
        await flow.ensure("pay", refund.act, "pay")

    refund.use(pay)
    await refund.crash((await refund.retry()).token, yes := {"sure": accept(sure=True)})
    token = (await refund.retry()).token
    await asyncio.sleep(23 * 3600)
    assert ((await refund.retry(token, yes)).reason, refund.effects) == ("outcome_unknown", ["pay"])


async def test_a_step_of_a_resuming_handler_that_runs_unclaimed_is_warned_of_once(desk, caplog, tag):
    async def handler(flow: Flow):
        await flow.step("a", refund.act, "a")

    handler.__name__ = tag
    (refund := Refund(desk)).use(interactive(resume=True)(handler), None)
    for _ in range(2):
        await refund.retry()
    assert caplog.text.count("nothing can resume") == 1


@pytest.mark.parametrize("yes", [True, False])
async def test_crashes_plays_a_new_flow_for_each_point(yes):
    effects, seen = [], []

    def act(what: str) -> None:
        effects.append(what)

    @interactive(resume=True)
    async def refund(flow: Flow, order: str):
        await flow.confirm("sure", "Sure?")
        await flow.ensure("pay", act, "pay")
        await flow.step("mail", act, "mail")
        return order

    async for point, result in crashes(refund, {"sure": yes}, order="A1"):
        seen.append((point, result.reason if isinstance(result, Refused) else result, " ".join(effects)))
        effects.clear()
    if not yes:
        assert {each[1:] for each in seen} == {("declined", "")}
        return
    assert [each for each in seen if each[1:] != ("A1", "pay mail")] == [
        ("after step 'pay'", "A1", "pay pay mail"),
        ("before step 'mail'", "outcome_unknown", "pay"),
        ("after step 'mail'", "outcome_unknown", "pay mail"),
    ]
    assert (len(seen), seen[-1][0]) == (11, "before the reply went out")


async def test_a_code_that_is_sent_again_resumes_its_call(desk):
    desk.configure(policy=Policy(confirm=True, relay=True))
    refund = Refund(desk, "ensure", key=None)
    refund.leg["call"] = MUTE
    refund.leg["confirmation_code"] = code_of(await refund.retry())
    assert ((await (await refund.crash()).retry()).text, refund.effects) == ("paid 7", TWICE)


async def test_an_answer_that_the_dead_leg_spoiled_outside_a_step_is_never_asked_again(desk):
    desk.configure(policy=Policy(rerun_after_crash=True))
    refund = Refund(desk, stall="basalt")

    @interactive
    async def book(flow: Flow):
        await flow.step("hold", refund.act, "hold")
        await refund.act(
            await flow.choose("room", "Which?", [room for room in ("basalt", "cinder") if room not in refund.effects])
        )

    refund.use(book)
    await refund.crash((await refund.retry()).token, {"room": accept(room="basalt")})
    assert [(await refund.retry()).reason for _ in range(3)] == ["outcome_unknown"] * 3


async def test_a_worker_that_is_cut_off_does_not_say_that_nothing_ran(desk):
    refund = Refund(desk, stall=None)

    @interactive(resume=True)
    async def pay(flow: Flow):
        desk.a.link.down = True
        raise NoEffect

    refund.use(pay)
    assert (await refund.retry()).reason == "in_progress"


async def test_an_earlier_no_does_not_excuse_a_resumed_leg_that_skips_its_steps(desk):
    refund = Refund(desk)

    @interactive(resume=True)
    async def pay(flow: Flow):
        with contextlib.suppress(Declined):
            await flow.confirm("survey", "A survey?")
        if not refund.effects:
            await flow.ensure("pay", refund.act, "pay")
        return "Done."

    refund.use(pay)
    await refund.crash((await refund.retry()).token, {"survey": accept(survey=False)})
    with pytest.raises(ValueError, match="a retry would finish"):
        await operator.free(*refund.record, now=0)
    assert "skipped 'pay'" in (await refund.retry()).text


async def test_a_step_that_is_left_in_doubt_over_a_question_is_not_run_by_a_later_leg(desk):
    desk.configure(policy=Policy(rerun_after_crash=True))
    refund, prices = Refund(desk), [1, 1, 2, 2]

    @interactive(resume=True)
    async def pay(flow: Flow):
        await flow.confirm("sure", f"Pay {prices.pop(0)}?")
        await flow.step("pay", refund.act, "pay")

    refund.use(pay)
    await refund.crash((await refund.retry()).token, yes := {"sure": accept(sure=True)})
    assert ((await refund.retry((await refund.retry()).token, yes)).reason, refund.effects) == (
        "outcome_unknown",
        ["pay"],
    )
