from datetime import UTC, datetime

import pytest
from mcp import Client
from mcp.server import MCPServer

from mrtr_state import Flow, Guard, Policy, interactive, protect
from mrtr_state.guard import endpoints_of
from tests.clients import User
from tests.desk import CINDER, says
from tests.unit.gate.calls import YES


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("key", [None, "k"])
async def test_the_hook_hears_the_whole_flow_under_one_record(mode, key):
    events, server = [], MCPServer("desk")

    async def audit(event):
        events.append(event)

    def pay() -> None:
        events.append("effect")

    @server.tool()
    @interactive
    async def refund(flow: Flow, idempotency_key: str | None) -> str:
        await flow.confirm("sure", "Refund $5?")
        await flow.step("pay", pay)
        return "Refunded."

    protect(server, Guard(audit=audit, policy=Policy(confirm=lambda call: "Run it?")))
    async with Client(server, mode=mode, elicitation_callback=User({"confirm": True}, {"sure": True})) as client:
        for _ in range(2 if key else 1):
            await client.call_tool("refund", {"idempotency_key": key})
    assert events.pop(4) == "effect"
    assert [(event.kind, event.key, event.text or event.outcome) for event in events] == [
        ("question", "confirm", "Run it?"),
        ("answer", "confirm", "Run it?"),
        ("question", "sure", "Refund $5?"),
        ("answer", "sure", "Refund $5?"),
        ("step", "pay", "ran"),
        ("ending", None, "completed"),
        *[("replay", None, None)] * bool(key),
    ]
    assert (len({(event.record, event.call.name) for event in events}), events[3].answer["content"]) == (
        1,
        {"sure": True},
    )


async def test_a_hook_that_raises_does_not_stop_the_flow(desk):
    desk.configure(audit=lambda event: {}["SECRET"])
    assert (await desk.leg(await desk.token(), CINDER)).text == "effect 0"


async def test_a_hook_that_raises_is_logged_by_its_type_alone(desk, caplog):
    desk.configure(audit=lambda event: {}["SECRET"])
    await desk.leg(await desk.token(), CINDER)
    assert caplog.text.count("audit hook raised KeyError") == 3
    assert "SECRET" not in caplog.text


@pytest.fixture
def heard(desk):
    heard = []
    desk.configure(audit=lambda event: heard.append(event.outcome or event.kind))
    return heard


async def test_the_hook_hears_of_an_unknown_outcome(desk, heard):
    desk.configure(ttl=5)
    await desk.leg(rounds=0, seconds=9, idempotency_key="k")
    assert heard == ["outcome_unknown"]


async def test_the_hook_does_not_hear_of_a_call_that_is_no_flow(desk, heard):
    async def plain(call):
        return says("Free.")

    await desk.leg(handler=plain)
    assert heard == []


async def test_the_hook_does_not_hear_of_a_leg_that_was_given_back(desk, heard):
    desk.configure(policy=Policy(check=lambda call, answers: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        await desk.leg(await desk.token(), CINDER)
    assert heard == ["question"]


async def test_an_event_has_its_time(desk, clock):
    desk.configure(audit=(events := []).append)
    await desk.token()
    assert [event.time for event in events] == [datetime.fromtimestamp(clock.wall(), UTC)]


@pytest.mark.parametrize(("gated", "answers"), [(False, CINDER), (True, YES)])
async def test_an_answer_waits_until_a_required_hook_takes_it(desk, gated, answers):
    failures = [OSError()]

    def hook(event):
        if event.kind == "answer" and failures:
            raise failures.pop()

    desk.configure(audit=hook, audit_required=True, policy=Policy(confirm=gated))
    token = await desk.token(rounds=int(not gated))
    assert ((await desk.leg(token, answers, rounds=int(not gated))).reason, desk.effects) == ("store_unavailable", [])
    assert (await desk.leg(token, answers, rounds=int(not gated))).text == "effect 0"


def test_audit_required_needs_a_hook():
    with pytest.raises(ValueError, match="Pass audit="):
        Guard(audit_required=True)


async def test_a_hook_that_the_command_line_adds_joins_the_guards_own(desk):
    own, added = [], []
    endpoints_of(guard := desk.worker(audit=own.append)).add_audit(added.append)
    await desk.leg(on=guard)
    assert [event.kind for event in own] == [event.kind for event in added] == ["question"]
