"""What an operator can show, settle and free after a crash."""

import asyncio

import pytest

from examples.rig.wire import accept
from mrtr_state import Flow, Guard, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Record, Records, StoredRecord
from mrtr_state.core.tokens.keys import KeyRing
from mrtr_state.stores import SQLiteStore
from tests.desk import KEY, OTHER_KEY, says
from tests.unit.flow.refund import ONCE, TWICE, Refund


@pytest.mark.parametrize(("result", "effects", "paid"), [(b"42", ONCE, "paid 42"), (None, TWICE, "paid 7")])
@pytest.mark.parametrize("resume", [True, False])
async def test_a_step_that_is_settled_lets_the_flow_go_on(desk, result, effects, paid, resume):
    refund = await Refund(desk, resume=resume).crash()
    if not resume:
        with pytest.raises(ValueError, match="--rerun-handler"):
            await refund.settle()
    await refund.settle(" pay\n", result, rerun_handler=not resume)
    assert (await refund.show())["steps"] == {
        "hold": "finished",
        "pay": "settled as run" if result else "settled as not run",
    }
    assert ((await refund.retry()).text, refund.effects) == (paid, effects)


async def test_a_result_that_does_not_fit_leaves_the_step_in_doubt(desk):
    refund = await Refund(desk).crash()
    await refund.settle(result=b'"seven"')
    assert ["does not fit" in (await refund.retry()).text for _ in range(2)] == [True, False]
    await refund.settle(result=b"7")
    assert ((await refund.retry()).text, refund.effects) == ("paid 7", ONCE)


@pytest.mark.parametrize(
    ("stall", "step", "result", "why"),
    [
        ("pay", "mail", None, "in doubt is 'pay'"),
        ("pay", "pay", b"1" * (2 << 20), "1 MiB"),
        ("between", "hold", None, "No step is in doubt"),
        ("between", "pay", b"7", "No step is in doubt"),
        (None, "pay", None, "ended after all"),
    ],
    ids=range(5),
)
async def test_settle_refuses_what_does_not_fit_the_record(desk, stall, step, result, why):
    refund = await Refund(desk, stall=stall).crash()
    with pytest.raises(ValueError, match=why):
        await refund.settle(step, result)


async def test_settle_refuses_a_live_leg(desk):
    refund = Refund(desk)
    running = asyncio.create_task(refund.retry())
    await asyncio.sleep(1)
    with pytest.raises(ValueError, match="still running"):
        await refund.settle()
    assert (await refund.show())["steps"]["pay"] == "running"
    await running


async def test_settle_refuses_a_leg_without_a_checkpoint(desk):
    await desk.crash(rounds=0, seconds=9, idempotency_key="other")
    await asyncio.sleep(31)
    with pytest.raises(ValueError, match="no checkpoint"):
        await Refund(desk).settle()


async def test_a_stuck_flow_without_a_key_is_kept_for_thirty_days_though_no_request_can_come(desk):
    refund = Refund(desk)

    @interactive(resume=True)
    async def pay(flow: Flow):
        await flow.confirm("sure", "Sure?")
        await flow.step("pay", refund.act, "pay")

    refund.use(pay, None)
    await refund.crash((await refund.retry()).token, {"sure": accept(sure=True)})
    await asyncio.sleep(30 * 86_400 - 400)
    assert await refund.show() | {"record": ""} == {
        "label": None,
        "resolved": None,
        "undos": 0,
        "earlier": 0,
        "record": "",
        "phase": "dead",
        "stuck": True,
        "name": "book",
        "principal": "alice",
        "keyed": False,
        "began": "2027-01-15T08:00:00+00:00",
        "steps": {"pay": "in doubt"},
    }
    with pytest.raises(ValueError, match="No request can come"):
        await refund.settle()


@pytest.mark.parametrize(
    ("stall", "settled", "named"), [("pay", False, "'hold' has finished"), ("hold", True, "settled as run")]
)
async def test_free_refuses_to_forget_a_finished_step_unless_it_is_forced(desk, stall, settled, named):
    refund = await Refund(desk, stall=stall).crash()
    if settled:
        await refund.settle("hold", b"7")
    with pytest.raises(ValueError, match=f"{named}.*settle"):
        await operator.free(*refund.record, now=0)
    await operator.free(*refund.record, force=True, now=0)
    assert ((await refund.retry()).text, refund.effects[-3:]) == ("paid 7", ONCE)


async def test_free_frees_a_flow_that_ended_in_a_tools_error(desk):
    async def fails(call):
        return says("It broke.", isError=True)

    await desk.leg(
        handler=fails,
        rounds=0,
        idempotency_key="k",
        call=(raw := {"principal": "Bearer x", "headers": {"Authorization": "Bearer x"}}),
    )
    shown = await (refund := Refund(desk)).show()
    assert (shown["phase"], shown["principal"][:7], "Bearer" in str(shown)) == ("failed", "sha256:", False)
    desk.a.link.swap, swap = lambda *args, **kwargs: desk.read(args[0]), desk.a.link.swap
    with pytest.raises(ValueError, match="just changed"):
        await operator.free(*refund.record, now=0)
    desk.a.link.swap = swap
    await operator.free(*refund.record, now=0)
    assert (await desk.leg(rounds=0, idempotency_key="k", call=raw)).text == "effect 0"


@pytest.mark.parametrize("detour", ["asks", "dies", "does not fit", "says no"])
async def test_a_ruling_holds_whatever_happens_before_its_step_is_reached(desk, detour):
    refund, texts = Refund(desk), ["Pay?"]

    @interactive(resume=True)
    async def pay(flow: Flow):
        await flow.confirm("sure", texts[0])
        await refund.pause("before")
        return str(await flow.ensure("pay", refund.act, "pay"))

    refund.use(pay)
    await refund.crash((await refund.retry()).token, {"sure": accept(sure=True)})
    await refund.settle(result={"does not fit": b"[]", "says no": None}.get(detour, b"42"))
    if detour == "dies":
        refund.stall = "before"
        await refund.crash()
    texts[0] += " Really?" * (detour in ("asks", "says no"))
    reply = await refund.retry()
    reply = await refund.retry(*([reply.token, {"sure": accept(sure=detour == "asks")}] if reply.token else []))
    told = {"does not fit": "in doubt: 'pay'", "says no": "Steps that ran: any of an attempt"}.get(detour, "42")
    assert (told in reply.text, refund.effects) == (True, ["pay"])


async def test_a_ruling_for_a_plain_handler_is_good_for_one_run_of_its_other_code(desk):
    refund = Refund(desk, resume=False)

    @interactive
    async def pay(flow: Flow):
        await refund.act("outside")
        await flow.step("pay", refund.act, "pay")

    refund.use(pay)
    await (await refund.crash()).settle(rerun_handler=True)
    refund.stall = "outside"
    assert ((await (await refund.crash()).retry()).reason, refund.effects) == (
        "outcome_unknown",
        ["outside", "pay", "outside"],
    )


def test_a_record_of_the_last_release_shows_what_it_has():
    seen = StoredRecord(b"", Record("running", None, 60, lease=30), age=31)
    assert operator.describe(bytes(32), seen, 0) | {"record": ""} == {
        "record": "",
        "phase": "dead",
        "stuck": True,
        "keyed": True,
        "steps": {},
        **dict.fromkeys(["name", "principal", "began", "label", "resolved"]),
        "undos": 0,
        "earlier": 0,
    }


@pytest.fixture
async def sqlite_store(tmp_path):
    yield (store := SQLiteStore(tmp_path / "state.db"))
    await store.aclose()


async def listed(store, key):
    return [seen.record async for _, seen in Records(store, KeyRing(key), 60, private=False).scan()]


async def test_a_listing_leaves_out_foreign_entries(sqlite_store, caplog):
    await sqlite_store.swap("not ours", None, bytes(16), b"", 60)
    assert await listed(sqlite_store, KEY) == []
    assert caplog.text == ""


async def test_a_listing_is_quiet_about_unreadable_entries(sqlite_store, caplog):
    await Guard(keys=KEY, store=sqlite_store, audience="desk").once("k", int)
    assert await listed(sqlite_store, OTHER_KEY) == [None]
    assert caplog.text == ""
