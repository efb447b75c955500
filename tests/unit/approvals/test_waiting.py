"""The wait for a person, and a caller who leaves."""

import asyncio

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Policy
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.unit.approvals.team import KEYED, ONCE, WAITING, at_write, started

keyed_or_not = pytest.mark.parametrize("call", [ONCE, KEYED], ids=["plain", "keyed"])


@pytest.fixture(autouse=True)
def patient(team):
    team.configure({"wait": 25})


class Line(FunctionTransport):
    def __init__(self, desk):
        super().__init__(desk.handler)
        self.desk, self.heard, self.is_closed = desk, [], False

    async def notify(self, method, params):
        self.heard.append((method, params))

    def has_hung_up(self):
        return self.is_closed

    async def call(self, **meta):
        call = Call("tools/call", "book", ONCE, principal="alice", meta=meta)
        return Reply(await endpoints_of(self.desk.a).for_functions.serve(call, self))


async def test_a_call_waits_no_longer_than_it_may(desk, clock):
    assert ((await desk.leg()).reason, round(clock())) == (WAITING, 25)


@keyed_or_not
async def test_a_waiting_call_runs_within_a_second_of_the_yes(desk, team, call):
    waiting = await started(desk.leg(**call))
    await team.decide()
    assert (await asyncio.wait_for(waiting, 1)).text == "effect 0"


async def test_a_waiting_call_hears_a_no(desk, team):
    waiting = await started(desk.leg())
    await team.decide(False)
    assert (await asyncio.wait_for(waiting, 1)).reason == "declined"


async def test_a_waiting_call_holds_no_claim(desk, clock, team):
    await desk.crash(**KEYED)
    await team.decide()
    assert (await desk.leg(**KEYED)).text == "effect 0"


async def test_waiting_copies_with_one_key_all_get_the_one_reply(desk, team):
    waiting = await started(
        asyncio.wait([asyncio.create_task(desk.leg(on=on, **KEYED)) for on in [desk.a, desk.b] * 5])
    )
    await team.decide()
    assert ({each.result().text for each in (await waiting)[0]}, await team.pending()) == ({"effect 0"}, [])


async def test_of_two_waiting_calls_the_later_runs(desk, team):
    earlier, later = await started(desk.leg(**ONCE)), await started(desk.leg(**ONCE))
    await team.decide()
    assert ((await later).text, "The same call ran" in (await earlier).text) == ("effect 0", True)


async def test_a_request_that_expires_ends_the_wait(desk, clock, team):
    team.configure({"expires": 5})
    assert ((await desk.leg()).reason, round(clock())) == (WAITING, 5)


async def test_progress_rises_while_it_waits(desk):
    await (line := Line(desk)).call(progressToken=7)
    values = [params["progress"] for _, params in line.heard]
    assert {(method, params["progressToken"]) for method, params in line.heard} == {("notifications/progress", 7)}
    assert (values, len(values) > 20) == (sorted(set(values)), True)


async def test_no_progress_goes_out_unasked(desk):
    await (line := Line(desk)).call()
    assert line.heard == []


@keyed_or_not
async def test_a_cancelled_call_leaves_the_yes_to_the_next(desk, team, call):
    (await started(desk.leg(**call))).cancel()
    id = await team.decide()
    await asyncio.sleep(5)
    assert (desk.calls, await team.state(id)) == ([], "approved")


async def test_a_claimed_leg_whose_caller_has_left_spends_nothing(desk, team):
    id = await team.approved(**KEYED)

    async def slowly(call):
        await asyncio.sleep(2)
        return True

    (await started(desk.leg(**KEYED, on=desk.worker(policy=Policy(approve=slowly))))).cancel()
    await asyncio.sleep(5)
    assert (desk.calls, await team.state(id)) == ([], "approved")


async def test_a_call_that_is_cancelled_as_it_spends_gives_the_yes_back(desk, team):
    id = await team.approved(**ONCE)

    async def with_a_slow_acknowledgement(go):
        await go()
        await asyncio.sleep(3)

    at_write(desk.a, id, with_a_slow_acknowledgement)
    (await started(desk.leg(**ONCE))).cancel()
    await asyncio.sleep(1)
    assert (desk.calls, await team.state(id)) == ([], "approved")


@pytest.mark.parametrize("key", ["", "k"])
async def test_a_call_that_is_cancelled_in_its_handler_has_spent_the_yes(desk, team, key):
    await team.approved(**ONCE, seconds=5)
    (await started(desk.leg(**ONCE, seconds=5, idempotency_key=key))).cancel()
    await asyncio.sleep(1)
    assert ((await desk.leg(**ONCE, seconds=5)).reason, len(desk.effects)) == (WAITING, 1)


async def test_a_hang_up_ends_the_wait(desk):
    waiting = await started((line := Line(desk)).call())
    line.is_closed = True
    assert (await asyncio.wait_for(waiting, 1)).reason == WAITING


async def test_a_client_that_has_hung_up_spends_nothing(desk, team):
    id, line = await team.approved(**ONCE), Line(desk)
    line.is_closed = True
    await line.call()
    assert (desk.calls, await team.state(id)) == ([], "approved")


async def test_a_notice_that_failed_is_sent_again_on_the_next_call(desk, team, caplog):
    tries = []

    async def notify(request):
        tries.append(request.id)
        if len(tries) == 1:
            raise ConnectionError("s3cret")

    team.configure({"notify": notify})
    for _ in range(4):
        await desk.leg()
    assert (tries, "ConnectionError" in caplog.text, "s3cret" in caplog.text) == ([tries[0]] * 2, True, False)


async def test_a_slow_notice_does_not_hold_up_an_approved_call(desk, team):
    team.configure({"notify": lambda _: asyncio.sleep(20)})
    waiting = await started(desk.leg(**ONCE))
    await team.decide()
    assert (await asyncio.wait_for(waiting, 1)).text == "effect 0"


async def test_a_notice_is_optional(desk, team):
    team.configure({"notify": None})
    assert ((await desk.leg()).reason, len(await team.pending())) == (WAITING, 1)


async def test_a_call_that_waits_alone_gives_way_to_nobody(desk, clock, team):
    waiting = await started(desk.leg(**ONCE))
    await team.decide()
    clicked = clock()
    assert ((await waiting).text, clock() - clicked < 0.4) == ("effect 0", True)
