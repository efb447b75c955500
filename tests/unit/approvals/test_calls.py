"""What a call sees, and what one yes is good for."""

import asyncio
from datetime import UTC

import pytest

from mrtr_state import Call, NoEffect, Policy, Refused
from mrtr_state.core.protocol import NotRun, jsontext
from tests.desk import CINDER, Desk, nested, says
from tests.unit.approvals.team import KEYED, ONCE, URL, WAITING, at_trip, at_write, started

pytestmark = pytest.mark.usefixtures("team")
keyed_or_not = pytest.mark.parametrize("call", [ONCE, KEYED], ids=["plain", "keyed"])


@keyed_or_not
async def test_nothing_runs_without_a_yes(desk, call):
    assert ([(await desk.leg(**call)).reason for _ in range(2)], desk.calls) == ([WAITING] * 2, [])


async def test_the_reply_has_the_link(desk, team):
    reply, (request,) = await desk.leg(), await team.pending()
    assert reply.text.startswith("This call has not run")
    assert (reply.text.split()[-1], request.link) == (f"{URL}/{request.id}",) * 2


async def test_a_yes_alone_starts_nothing(desk, team):
    await team.approved(**ONCE)
    await asyncio.sleep(100)
    assert desk.calls == []


async def test_a_yes_runs_one_call(desk, team):
    await team.approved(**ONCE)
    assert ([(await desk.leg(on=on, **ONCE)).reason for on in (desk.b, desk.a)], len(desk.calls)) == (
        [None, WAITING],
        1,
    )


@pytest.mark.parametrize("keys", [[""] * 20, ["k"] * 20, list("abcdefghijklmnopqrst")], ids=["none", "one", "many"])
async def test_twenty_calls_on_one_yes_have_one_effect(desk, team, keys):
    await team.approved(**ONCE)
    workers = [desk.a, desk.b] * 10
    await asyncio.gather(*(desk.leg(on=on, **ONCE, idempotency_key=key) for on, key in zip(workers, keys, strict=True)))
    assert len(desk.effects) == 1


async def test_identical_calls_share_one_request(desk, team):
    replies = await asyncio.gather(*(desk.leg(on=on) for on in [desk.a, desk.b] * 10))
    assert (len({reply.text for reply in replies}), len(await team.pending()), len(team.notices)) == (1, 1, 1)


async def test_a_replay_needs_no_approval(desk, team):
    await team.approved(**KEYED)
    await desk.leg(**KEYED)
    assert ((await desk.leg(**KEYED)).replayed, await team.pending()) == (True, [])


async def test_a_keyed_call_that_its_copy_overtakes_gets_the_replay(desk, team):
    await desk.leg(**KEYED)
    looks = []

    def is_second_look(method, id):
        looks.extend([id] * (method == "read"))
        return len(looks) == 3

    async def after_its_copy(go):
        await team.decide()
        await desk.leg(on=desk.b, **KEYED)
        return await go()

    at_trip(desk.a, is_second_look, after_its_copy)
    assert ((await desk.leg(**KEYED)).replayed, await team.pending()) == (True, [])


@pytest.mark.parametrize("name", ["idempotency_key", "idempotencyKey", "Idempotency-Key"])
async def test_a_new_key_makes_no_new_request(desk, team, name):
    await team.approved(**ONCE, **{name: "1"})
    assert (await desk.leg(**ONCE, **{name: "2"})).text == "effect 0"


async def test_an_ignored_argument_makes_no_new_request(desk, team):
    team.configure(policy=Policy(approve=True, ignore_arguments=("try",)))
    await team.approved(**ONCE, **{"try": 1})
    assert (await desk.leg(**ONCE, **{"try": 2})).text == "effect 0"


@pytest.mark.parametrize(
    "other",
    [{"more": 1}, {"call": {"principal": "bob"}}, {"call": {"name": "burn"}}, {"call": {"variant": "2"}}],
    ids=str,
)
async def test_a_yes_is_for_its_binding_alone(desk, team, other):
    await team.approved(**ONCE)
    assert ((await desk.leg(**ONCE, **other)).reason, desk.calls) == (WAITING, [])


@pytest.mark.parametrize(
    "other",
    [{"audience": "till"}, {"page": {"url": f"{URL}/2"}}, {"policy": Policy(approve=lambda _: "Pay more?")}],
    ids=["server", "page", "text"],
)
async def test_a_yes_does_not_serve_another(desk, team, other):
    await team.approved(**ONCE)
    assert ((await desk.leg(**ONCE, on=desk.worker(**other))).reason, desk.calls) == (WAITING, [])


async def test_a_yes_expires(desk, team):
    await team.approved(**ONCE)
    await asyncio.sleep(3601)
    assert ((await desk.leg(**ONCE)).reason, desk.calls) == (WAITING, [])


async def test_a_late_yes_gets_its_whole_time(desk, team):
    await desk.leg(**ONCE)
    await asyncio.sleep(3500)
    await team.decide()
    await asyncio.sleep(3500)
    assert (await desk.leg(**ONCE)).text == "effect 0"


async def test_a_no_brings_its_reason(desk, team):
    await desk.leg()
    await team.decide(False, reason=" Too much. ")
    reply = await desk.leg()
    assert (reply.reason, reply.text.endswith('Their reason: "Too much."'), desk.calls) == ("declined", True, [])


@pytest.mark.parametrize("ttl", [600, 7 * 86_400])
async def test_a_no_stands_for_the_ttl(desk, team, ttl):
    team.configure(ttl=ttl)
    await desk.leg()
    await team.decide(False)
    await asyncio.sleep(ttl - 1)
    assert ((await desk.leg()).reason, len(team.notices)) == ("declined", 1)
    await asyncio.sleep(2)
    assert (await desk.leg()).reason == WAITING


async def test_a_no_that_is_changed_leaves_the_key_good(desk, team):
    await desk.leg(**KEYED)
    id = await team.decide(False)
    await desk.leg(**KEYED)
    await team.decide(True, id)
    assert (await desk.leg(**KEYED)).text == "effect 0"


async def test_a_yes_that_is_taken_back_runs_nothing(desk, team):
    await team.decide(False, await team.approved(**ONCE))
    assert ((await desk.leg(**ONCE)).reason, desk.calls) == ("declined", [])


async def test_a_no_that_lands_just_before_the_spend_wins(desk, team):
    id = await team.approved(**ONCE)

    async def after_a_no(go):
        await team.decide(False, id)
        return await go()

    at_write(desk.a, id, after_a_no)
    assert ((await desk.leg(**ONCE)).reason, desk.calls) == ("declined", [])


async def test_a_flow_needs_one_yes_for_all_its_legs(desk, team):
    id = await team.approved(rounds=2)
    reply = await desk.leg(rounds=2)
    for answers in (CINDER, {}, CINDER):
        reply = await desk.leg(reply.token, answers, rounds=2)
    assert (reply.text, await team.state(id)) == ("effect 0", "ran")


async def test_a_flow_that_starts_again_needs_another_yes(desk, team):
    await team.approved()
    await desk.leg()
    assert ((await desk.leg()).reason, len(desk.calls)) == (WAITING, 1)


@pytest.fixture
async def unmarked_token(desk):
    return await desk.token(on=desk.worker(policy=Policy()))


async def test_a_later_leg_without_a_mark_keeps_its_token_for_the_yes(desk, team, unmarked_token):
    await team.approved(unmarked_token, CINDER)
    assert ((await desk.leg(unmarked_token, CINDER)).text, desk.effects) == ("effect 0", ["cinder"])


async def test_a_later_leg_is_never_told_that_nothing_ran(desk, team, unmarked_token):
    replies = [await desk.leg(unmarked_token, CINDER)]
    await team.decide(False)
    replies.append(await desk.leg(unmarked_token, CINDER))
    assert [("has not run" in each.text, "may have taken effect" in each.text) for each in replies] == [
        (False, True)
    ] * 2


async def test_the_approver_hears_that_a_part_may_have_run(desk, team, unmarked_token):
    await desk.leg(unmarked_token, CINDER)
    assert team.notices[0].text.startswith("Earlier parts of the call may have taken effect.")


async def fails(call):
    raise NoEffect


async def stops_in_doubt(call):
    raise Refused("outcome_unknown")


async def reports_doubt(call):
    return says("Who knows?", isError=True, _meta={"mrtr-state/reason": "outcome_unknown"})


@pytest.mark.parametrize(
    ("handler", "state", "words"),
    [
        (None, "ran", "ran"),
        (fails, "failed", "may have run"),
        (stops_in_doubt, "running", "may have run"),
        (reports_doubt, "running", "may have run"),
    ],
)
async def test_a_call_after_the_run_is_told_of_it(desk, team, handler, state, words):
    id = await team.approved(**ONCE)
    await desk.leg(**ONCE, handler=handler)
    await asyncio.sleep(30)
    assert f"The same call {words} 30 seconds ago" in (await desk.leg(**ONCE)).text
    assert await team.state(id) == state


async def test_a_no_to_a_repeat_does_not_hide_the_earlier_run(desk, team):
    await team.approved(**ONCE)
    await desk.leg(**ONCE)
    await asyncio.sleep(30)
    team.configure({"wait": 25})
    again = await started(desk.leg(**ONCE))
    await team.decide(False)
    reply = await again
    assert (reply.reason, "The same call ran 31 seconds ago." in reply.text, len(desk.effects)) == ("declined", True, 1)


async def test_an_approver_in_a_chat_is_told_of_the_earlier_run(desk, team):
    await team.approved(**ONCE)
    await desk.leg(**ONCE)
    await asyncio.sleep(300)
    await desk.leg(**ONCE)
    text = 'The same call ran 5 minutes ago, so an approval would run it again. Run the tool "book"?'
    assert [request.text for request in (team.notices[-1], *await team.pending())] == [text] * 2


@pytest.mark.parametrize("hours", [3, 23])
async def test_the_earlier_run_outlasts_a_request_that_expired(desk, team, hours):
    await team.approved(**ONCE)
    await desk.leg(**ONCE)
    await desk.leg(**ONCE)
    await asyncio.sleep(hours * 3600)
    assert f"The same call ran {hours} hours ago" in (await desk.leg(**ONCE)).text


class TestATextThatChanges:
    @pytest.fixture(autouse=True)
    def balance(self, desk, team):
        self.balance = 100
        team.configure(policy=Policy(approve=lambda _: f"Pay from {self.balance - len(desk.effects)}?"))

    async def test_the_run_that_changed_it_is_told_of(self, desk, team):
        await team.approved(**ONCE)
        await desk.leg(**ONCE)
        reply, (request,) = await desk.leg(**ONCE), await team.pending()
        assert ("The same call ran" in reply.text, "The same call ran" in request.text) == (True, True)

    async def test_only_the_latest_can_be_decided(self, desk, team):
        await desk.leg(**ONCE)
        self.balance = 200
        await desk.leg(**ONCE)
        assert [request.text for request in await team.pending()] == ["Pay from 200?"]

    async def test_a_yes_to_an_older_one_runs_no_second_call(self, desk, team):
        await team.approved(**ONCE)
        self.balance = 101
        await team.approved(**ONCE)
        assert ([(await desk.leg(**ONCE)).reason for _ in range(2)], len(desk.effects)) == ([None, WAITING], 1)

    async def test_older_ones_take_no_room(self, desk):
        for self.balance in range(30):
            assert (await desk.leg(**ONCE)).reason == WAITING

    async def test_a_run_that_comes_just_before_the_new_request_is_told_of(self, desk, team):
        id = await team.approved(**ONCE)

        async def after_a_run(go):
            self.balance = 100
            await desk.leg(on=desk.b, **ONCE)
            return await go()

        self.balance = 200
        at_write(desk.a, id, after_a_run)
        assert ("The same call ran" in (await desk.leg(**ONCE)).text, len(desk.effects)) == (True, 1)


async def out_of_reach(call):
    await asyncio.sleep(2)
    raise NotRun


@keyed_or_not
async def test_a_yes_is_good_again_if_the_handler_was_not_reached(desk, team, call):
    await team.approved(**call)
    with pytest.raises(NotRun):
        await desk.leg(**call, handler=out_of_reach)
    assert (await desk.leg(**call)).text == "effect 0"


async def test_a_call_that_was_not_reached_is_no_earlier_run(desk, team):
    await team.approved(**ONCE)
    unreached = await started(desk.leg(**ONCE, handler=out_of_reach))
    assert "may have run 1 second ago" in (await desk.leg(**ONCE)).text
    await asyncio.gather(unreached, return_exceptions=True)
    assert "The same call" not in (await desk.leg(**ONCE)).text


async def test_a_call_that_was_not_reached_does_not_hide_the_run_before_it(desk, team):
    await team.approved(**ONCE)
    await desk.leg(**ONCE)
    await asyncio.sleep(300)
    await team.approved(**ONCE)
    unreached = await started(desk.leg(**ONCE, handler=out_of_reach))
    await desk.leg(**ONCE)
    await asyncio.gather(unreached, return_exceptions=True)
    (request,) = await team.pending()
    assert (request.text.startswith("The same call ran 5 minutes ago"), len(desk.effects)) == (True, 1)


@keyed_or_not
@pytest.mark.parametrize("error", [RuntimeError, Refused("forbidden")])
async def test_nothing_runs_if_the_function_raises(desk, team, call, error):
    def approve(call):
        raise error

    team.configure(policy=Policy(approve=approve))
    (outcome,) = await asyncio.gather(desk.leg(**call), return_exceptions=True)
    assert (isinstance(outcome, RuntimeError) or outcome.reason == "forbidden", desk.calls) == (True, [])


async def test_an_async_function_words_the_request(desk, team):
    async def approve(call):
        return f"Pay {call.arguments['cents']}?"

    team.configure(policy=Policy(approve=approve))
    await desk.leg(cents=5)
    assert team.notices[0].text == "Pay 5?"


async def test_a_caller_who_is_forbidden_makes_no_request(desk, team):
    team.configure(authorize=lambda call: False)
    assert ((await desk.leg()).reason, await team.pending()) == ("forbidden", [])


async def test_approvals_are_for_tools_alone(desk):
    assert (await desk.leg(**ONCE, call={"method": "prompts/get"})).text == "effect 0"


@pytest.mark.parametrize("approve", [False, lambda call: None], ids=["off", "says no"])
@pytest.mark.parametrize("gate", [{}, {"repeat_window": 60}], ids=str)
@pytest.mark.parametrize("key", ["", "k"])
async def test_a_call_that_needs_no_approval_makes_no_more_trips(desk, team, clock, backend, approve, gate, key):
    team.configure(policy=Policy(approve=approve, **gate))
    plain = Desk(clock, backend=backend, policy=Policy(**gate))
    for each in (desk, plain):
        await each.leg(**ONCE, idempotency_key=key)
        await each.leg(await each.token(idempotency_key=key * 2), CINDER, idempotency_key=key * 2)
    assert (desk.trips, desk.effects) == (plain.trips, [None, "cinder"])


async def test_the_stored_call_has_no_headers_or_meta(desk, team):
    await desk.leg(call={"headers": {"cookie": "c"}, "meta": {"m": 1}}, cents=5, idempotency_key="k")
    (request,) = await team.pending()
    assert request.call == Call("tools/call", "book", {"cents": 5}, principal="alice")


async def test_a_principal_that_is_a_credential_is_not_stored(desk, team):
    await desk.leg(call={"principal": "Bearer s3cret", "headers": {"authorization": "Bearer s3cret"}})
    assert team.notices[0].call.principal.startswith("sha256:")


@pytest.mark.parametrize("value", ["\ud800", 10**30, jsontext.Number("19.90"), nested(100)], ids=lambda v: type(v))
async def test_an_odd_argument_is_shown_as_it_came(desk, team, value):
    await desk.leg(value=value, call={"principal": "\ud800"})
    (request,) = await team.pending()
    assert jsontext.dumps(request.call.arguments) == jsontext.dumps({"value": value})


@pytest.mark.parametrize("value", ["x" * (1 << 20), nested(200)], ids=["long", "deep"])
async def test_arguments_past_a_limit_are_too_large(desk, value):
    assert ((await desk.leg(value=value)).reason, desk.calls) == ("too_large", [])


async def test_a_principal_has_twenty_open_requests(desk, team):
    replies = await asyncio.gather(*(desk.leg(n=n) for n in range(25)))
    assert ([reply.reason for reply in replies].count("rate_limited"), len(team.notices)) == (5, 20)
    assert (await desk.leg(call={"principal": "bob"})).reason == WAITING


@pytest.mark.parametrize("ends", ["decided", "expired"])
async def test_a_request_that_is_no_longer_open_makes_room(desk, team, ends):
    assert [(await desk.leg(n=n)).reason for n in range(21)][-2:] == [WAITING, "rate_limited"]
    await (team.decide(False, team.notices[0].id) if ends == "decided" else asyncio.sleep(3600))
    assert (await desk.leg(n=20)).reason == WAITING


async def test_a_page_has_a_limit_too(desk, monkeypatch):
    monkeypatch.setattr("mrtr_state.approvals.index.OF_A_PAGE", 2)
    assert [(await desk.leg(call={"principal": name})).reason for name in "abc"] == [WAITING, WAITING, "rate_limited"]


async def test_a_notice_says_when_its_request_expires(desk, clock, team):
    team.configure({"expires": 120})
    await desk.leg()
    assert (round(team.notices[0].expires.timestamp() - clock.wall()), team.notices[0].expires.tzinfo) == (120, UTC)


async def test_the_earlier_run_is_dated_by_its_start(desk, team):
    await team.approved(**ONCE)
    await asyncio.sleep(600)
    await desk.leg(**ONCE)
    await asyncio.sleep(30)
    assert "ran 30 seconds ago" in (await desk.leg(**ONCE)).text


async def test_a_long_principal_reaches_the_approver_whole(desk, team):
    await desk.leg(call={"principal": (principal := "a" * 300)})
    assert team.notices[0].call.principal == principal


async def test_a_task_of_the_older_protocol_is_not_said_to_have_run(desk, team):
    async def handler(call):
        return {"result": {"task": {"taskId": "T", "status": "working"}}}

    id = await team.approved(**ONCE)
    await desk.leg(**ONCE, handler=handler)
    assert await team.state(id) == "running"


async def test_a_call_that_ends_in_an_error_is_shown_as_failed(desk, team):
    async def handler(call):
        return {"error": {"code": 1, "message": "It broke."}}

    id = await team.approved(**ONCE)
    assert ((await desk.leg(**ONCE, handler=handler)).text, await team.state(id)) == ("It broke.", "failed")
