"""One owner decides how a claim ends, for flows, for `once` and for the operator."""

import asyncio
import contextlib
import sqlite3

import pytest
from fastmcp import FastMCP
from mcp import Client
from mcp.server import MCPServer
from mcp.shared.exceptions import MCPError
from mcp_types import ElicitResult

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow, Guard, NoEffect, Policy, Refused, interactive, protect
from mrtr_state.cli import main
from mrtr_state.core.handler import running_leg
from mrtr_state.core.ledger.moves import Attempt
from mrtr_state.core.ledger.records import Checkpoint
from mrtr_state.core.tokens.binding import Binding
from mrtr_state.guard import endpoints_of
from mrtr_state.stores import MemoryStore
from tests.clients import User
from tests.desk import CINDER, KEY, says

RERUN = Policy(rerun_after_crash=True)


@pytest.mark.parametrize("straight", [False, True])
@pytest.mark.parametrize("key", ["inner", "x" * 256], ids=["store down", "key too long"])
async def test_a_refusal_inside_a_handler_that_acted_never_says_that_nothing_ran(desk, straight, key):
    async def act():
        desk.effects.append("charge")
        desk.b.link.faults = ["lost request"]
        await desk.b.once(key, list)

    @interactive
    async def flow(flow: Flow):
        await act()

    for _ in range(2):
        reply = await desk.leg(handler=lambda call: flow() if straight else act(), idempotency_key="k")
        assert (reply.reason, "safe to send" in reply.text) == ("outcome_unknown", False)
    assert desk.effects == ["charge"]


async def test_a_handler_cannot_say_of_its_own_call_that_the_store_kept_it_from_running(desk):
    async def handler(call):
        raise Refused("store_unavailable")

    assert (await desk.leg(handler=handler)).reason == "outcome_unknown"


async def test_a_framework_that_shows_an_exceptions_text_does_not_show_the_inner_refusals():
    guard = protect(server := FastMCP("shop"))

    @server.tool
    async def pay() -> None:
        await guard.once("k", list, arguments=1)
        await guard.once("k", list, arguments=2)

    async with Client(server._mcp_server) as client:
        text = (await client.call_tool("pay")).content[0].text
    assert "may have taken effect" in text and "nothing ran" not in text


async def test_a_once_that_was_taken_over_keeps_its_key_shut_after_no_effect(desk):
    async def charge():
        desk.effects.append("charge")
        await asyncio.sleep(5)

    async def sold_out():
        raise NoEffect

    desk.configure(policy=RERUN)
    await desk.crash_in(desk.a, desk.a.once("k", charge))
    await asyncio.sleep(30)
    with pytest.raises(NoEffect):
        await desk.b.once("k", sold_out)
    with pytest.raises(Refused, match="may or may not"):
        await desk.b.once("k", charge)
    assert desk.effects == ["charge"]


async def test_a_takeover_is_remembered_over_a_later_question(desk):
    async def sold_out(call):
        raise NoEffect

    desk.configure(policy=RERUN)
    await desk.crash(handler=lambda call: asyncio.sleep(5), idempotency_key="k")
    await asyncio.sleep(30)
    await desk.leg(await desk.token(idempotency_key="k"), CINDER, handler=sold_out, idempotency_key="k")
    assert (await desk.leg(idempotency_key="k")).replayed


async def test_free_refuses_a_flow_that_waits_for_an_answer(monkeypatch, tmp_path):
    monkeypatch.setenv("MRTR_STATE_KEYS", KEY)
    monkeypatch.setenv("MRTR_STATE_STORE", f"sqlite:///{tmp_path}/state.db")
    guard, effects = Guard.from_env(audience="desk"), []

    def hold() -> None:
        effects.append("hold")

    @interactive
    async def book(flow: Flow):
        await flow.step("hold", hold)
        await flow.confirm("sure", "Sure?")

    async def handler(call):
        return says(str(await book()))

    async def leg(**fields):
        return Reply(await guard.handle(Call("tools/call", "book", {"idempotency_key": "k"}, **fields), handler))

    await leg()
    ((record,),) = sqlite3.connect(tmp_path / "state.db").execute("SELECT id FROM mrtr_state_v1").fetchall()
    with pytest.raises(SystemExit, match="waits for an answer"):
        await asyncio.to_thread(main, ["free", record])
    assert (await leg(token=(await leg()).token, answers={"sure": accept(sure=True)})).text == "None"
    assert effects == ["hold"]
    await guard.aclose()


def shop(name, guard, effects):
    protect(server := MCPServer(name), guard)

    def note() -> None:
        effects.append(name)

    @server.tool()
    @interactive
    async def wipe(flow: Flow, idempotency_key: str = "") -> None:
        if not idempotency_key:
            await flow.confirm("sure", "Sure?")
        await flow.step("wipe", note)

    return server


@pytest.mark.parametrize(("audience", "expected"), [(None, []), ("both", ["production"])])
async def test_a_token_of_one_server_runs_on_another_of_its_guard_only_under_one_audience(caplog, audience, expected):
    guard, effects = Guard(audience=audience), []
    async with Client(shop("staging", guard, effects), elicitation_callback=User()) as staging:
        asked = await staging.session.call_tool("wipe", allow_input_required=True)
    async with Client(shop("production", guard, effects)) as production:
        answers = {"sure": ElicitResult(action="accept", content={"sure": True})}
        with contextlib.suppress(MCPError):
            await production.call_tool("wipe", request_state=asked.request_state, input_responses=answers)
    assert (effects, "Guard of its own" in caplog.text) == (expected, audience is None)


async def test_a_key_that_the_second_server_kept_under_the_first_ones_name_never_runs_again():
    store, effects = MemoryStore(), []
    before, after = Guard(keys=KEY, store=store, audience="staging"), Guard(keys=KEY, store=store)
    shop("staging", after, effects)
    for guard in (before, after):
        async with Client(shop("production", guard, effects)) as client:
            result = await client.call_tool("wipe", {"idempotency_key": "k"})
    assert (result.meta["mrtr-state/reason"], effects) == ("key_conflict", ["production"])


async def test_a_resend_that_waited_for_a_claim_which_is_given_back_goes_on_from_the_question(desk):
    token = await desk.token()
    desk.b.link.faults[:] = [None] * desk.b._config.issuer.opaque + ["lost reply"]
    assert (await desk.leg(token, CINDER)).reason == "store_unavailable"
    assert ((await desk.leg(token, CINDER)).text, [call.state for call in desk.calls]) == ("effect 0", [None, "1"])


@pytest.mark.parametrize("outer", ["handler", "once", "flow"])
async def test_an_inner_actions_no_effect_does_not_free_the_key_around_it(desk, outer):
    async def nothing():
        raise NoEffect

    async def charge(*_):
        desk.effects.append("charge")
        await desk.a.once("inner", nothing)

    @interactive
    async def pay(flow: Flow):
        await charge()

    for _ in range(2):
        with contextlib.suppress(NoEffect, Refused):
            handler = charge if outer == "handler" else lambda call: pay()
            await (desk.a.once("k", charge) if outer == "once" else desk.leg(handler=handler, idempotency_key="k"))
    assert desk.effects == ["charge"]


async def test_a_reply_without_room_never_makes_a_harmless_flow_look_done(desk):
    async def fails(call):
        raise NoEffect("x" * 9999)

    desk.store = MemoryStore(max_bytes=4000, clock=desk.clock)
    await desk.leg(token := await desk.token(), CINDER, handler=fails)
    assert "no effect" in (await desk.leg(token, CINDER)).text


async def test_a_handlers_own_timeout_outside_a_step_is_no_overrun(desk):
    async def slow():
        raise TimeoutError

    ledger = endpoints_of(desk.a).config.ledger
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


async def test_a_claim_whose_work_is_over_takes_no_checkpoint(desk):
    async def handler(call):
        claims.append(running_leg().claim)
        return says("Done.")

    claims = []
    await desk.leg(handler=handler, idempotency_key="k")
    with pytest.raises(Refused):
        await claims[0].checkpoint(lambda: Checkpoint(b"", b""))
    assert (await desk.leg(idempotency_key="k")).text == "Done."


async def test_a_reply_that_cannot_be_kept_is_not_called_closed_by_the_operator(desk):
    reply = says("Done.")
    reply["result"]["itself"] = reply

    async def handler(call):
        return reply

    await desk.leg(handler=handler, idempotency_key="k")
    assert (await desk.leg(handler=handler, idempotency_key="k")).text == str(Refused("already_done"))
