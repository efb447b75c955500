"""Rare turns, each of which must still end in the right words and no second effect."""

import asyncio
import contextlib
import importlib
import sys
import threading

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow, Guard, Policy, Refused, interactive
from mrtr_state.flow.decorator import is_interactive
from mrtr_state.gate.selection import Selection
from mrtr_state.guard.guard import doors_of
from mrtr_state.guard.host import Host
from mrtr_state.guard.questions import Asking
from mrtr_state.guard.turn import current
from mrtr_state.ledger.moves import Attempt
from mrtr_state.ledger.rate import Rate
from mrtr_state.ledger.records import Checkpoint, Records
from mrtr_state.stores import MemoryStore, SQLiteStore
from mrtr_state.stores.sqlite_writer import Writer
from mrtr_state.testing import run
from mrtr_state.tokens import Binding, KeyRing
from tests.desk import KEY, OTHER_KEY, asks, says
from tests.unit.flow.test_recovery import Refund


def test_a_pattern_that_matches_no_tool_is_an_error_in_the_log(caplog):
    doors_of(Guard(policy=Policy(confirm=Selection(("wrte_*", "Read*"), False)))).own().compare_names(
        ["read", "write_file"]
    )
    assert [record.args[0] for record in caplog.records] == ["wrte_*"]


async def test_an_older_client_that_can_be_asked_is_asked_despite_a_made_up_code():
    async def send(request):
        return accept(confirm=False)

    host, call = (
        Host(),
        Call("tools/call", "x", {"confirmation_code": "yes"}, tool={"name": "x"}, protocol_version="2025-11-25"),
    )
    host.send = send
    assert Reply(await doors_of(Guard(policy=Policy(confirm=True))).own().serve(call, None, host)).reason == "declined"


async def test_other_methods_pass_untouched():
    async def handler(call):
        return {"result": {"token": call.token}}

    assert await Guard().handle(Call("ping", "", {}, token="x"), handler) == {"result": {"token": "x"}}


async def test_once_needs_a_key_and_arguments_with_a_json_form():
    with pytest.raises(Refused, match="needs an idempotency key"):
        await Guard().once(None, print)
    with pytest.raises(TypeError, match="not JSON"):
        await Guard().once("k", print, arguments=[object()])


def test_a_value_shows_nothing_of_its_fields():
    assert repr(Asking({"SECRET": 1})) == "<Asking>"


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


def test_resume_without_its_keyword_and_a_missing_extra_name_the_fix(monkeypatch):
    with pytest.raises(TypeError, match="resume=True"):
        interactive(True)
    monkeypatch.delitem(sys.modules, "mrtr_state.sql", raising=False)
    monkeypatch.setitem(sys.modules, "mrtr_state.sql.receipts", None)
    with pytest.raises(ImportError, match=r"mrtr-state\[sql\]"):
        importlib.import_module("mrtr_state.sql")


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


async def test_a_handlers_own_timeout_outside_a_step_is_no_overrun(desk):
    async def slow():
        raise TimeoutError

    ledger = doors_of(desk.a).config.ledger
    attempt = Attempt(bytes(32), Binding(b"", b"", b""), 60, False)
    assert isinstance((await ledger.run(attempt, lambda start: slow())).error, TimeoutError)


async def test_a_leg_that_will_not_stop_runs_on_after_its_caller_has_left(desk):
    async def stubborn(call):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(60)
        await asyncio.sleep(5)
        return says("Done.")

    desk.configure(ttl=10)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(desk.leg(handler=stubborn, idempotency_key="k"), 1)
    assert (await desk.leg(handler=stubborn, idempotency_key="k")).text == "Done."


async def test_a_question_without_room_is_not_sent(desk):
    async def wordy(call):
        return asks(state="x" * 9999)

    desk.store = MemoryStore(max_bytes=4000, clock=desk.clock)
    assert (await desk.leg(handler=wordy, idempotency_key="k")).reason == "in_progress"


def test_a_rate_takes_back_nothing_from_a_minute_that_is_over():
    rate = Rate(1, lambda: 0)
    rate.give_back(b"ann")
    assert [rate.take(b"ann") for _ in range(2)] == [True, False]


async def test_a_listing_leaves_out_foreign_entries_and_is_quiet_about_unreadable_ones(tmp_path, caplog):
    store = SQLiteStore(tmp_path / "state.db")
    await store.swap("not ours", None, bytes(16), b"", 60)
    await Guard(keys=KEY, store=store, audience="desk").once("k", int)
    assert (
        [seen.record async for _, seen in Records(store, KeyRing(OTHER_KEY), 60, private=False).scan()],
        caplog.text,
    ) == ([None], "")
    await store.aclose()


async def test_a_sqlite_caller_that_leaves_in_mid_write_disturbs_no_other(tmp_path):
    store, go = SQLiteStore(tmp_path / "state.db"), threading.Event()
    leaving = asyncio.create_task(store._run(lambda db, now: go.wait(60), writes=True))
    await asyncio.sleep(0.05)
    leaving.cancel()
    go.set()
    assert await store.swap("id", None, bytes(16), b"", 60) is True
    await store.aclose()


async def test_a_claim_whose_work_is_over_takes_no_checkpoint(desk):
    async def handler(call):
        claims.append(current.get().turn.claim)
        return says("Done.")

    claims = []
    await desk.leg(handler=handler, idempotency_key="k")
    with pytest.raises(Refused):
        await claims[0].checkpoint(lambda: Checkpoint(b"", b""))
    assert (await desk.leg(idempotency_key="k")).text == "Done."


async def test_making_room_in_sqlite_stops_once_the_connection_is_closed(tmp_path):
    writer = Writer(tmp_path / "state.db")
    writer._make_room()
    assert not (tmp_path / "state.db").exists()
