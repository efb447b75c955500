"""An approved flow that crashes, fails or becomes a task."""

import asyncio

import pytest

from mrtr_state import Flow, Policy, interactive
from tests.desk import says
from tests.unit.approvals.team import KEYED, WAITING
from tests.unit.flow.refund import TWICE, Refund
from tests.unit.tasks.office import Office

pytestmark = pytest.mark.usefixtures("team")


async def test_a_flow_resumes_on_the_yes_that_it_has_spent(desk, team):
    refund = Refund(desk, "ensure")
    id = await team.approved(**refund.leg)
    await refund.crash()
    assert ((await refund.retry()).text, refund.effects, await team.state(id)) == ("paid 7", TWICE, "ran")


async def test_a_crashed_flows_yes_serves_no_other_key(desk, team):
    refund = Refund(desk, "ensure")
    await team.approved(**refund.leg)
    await refund.crash()
    reply = await desk.leg(**refund.leg | {"idempotency_key": "other"})
    assert (reply.reason, "may have run" in reply.text, refund.effects) == (WAITING, True, ["hold", "pay"])


@pytest.fixture
async def unmarked(desk):
    """It began before its tool needed approvals."""
    refund = Refund(desk, "ensure")
    await desk.crash(on=desk.worker(policy=Policy()), **refund.leg)
    await asyncio.sleep(31)
    return refund


async def test_a_takeover_without_a_mark_is_not_told_that_nothing_ran(unmarked):
    reply = await unmarked.retry()
    assert (reply.reason, "has not run" in reply.text, unmarked.effects) == (WAITING, False, ["hold", "pay"])


async def test_a_takeover_without_a_mark_goes_on_after_a_yes(team, unmarked):
    await team.approved(**unmarked.leg)
    assert ((await unmarked.retry()).text, unmarked.effects) == ("paid 7", TWICE)


async def test_a_yes_to_go_on_starts_no_flow_from_the_top(desk, team, unmarked):
    await team.approved(**unmarked.leg)
    reply = await desk.leg(**unmarked.leg | {"idempotency_key": "other"})
    assert (reply.reason, unmarked.effects) == (WAITING, ["hold", "pay"])


async def test_a_new_start_is_told_of_the_flow_that_waited_to_go_on(desk, team, unmarked):
    await unmarked.retry()
    await desk.leg(**unmarked.leg | {"idempotency_key": "other"})
    (request,) = await team.pending()
    assert request.text.startswith("The same call may have run")


async def test_a_no_to_going_on_holds_for_a_new_start(desk, team, unmarked):
    await unmarked.retry()
    await team.decide(False)
    assert (await desk.leg(**unmarked.leg | {"idempotency_key": "other"})).reason == "declined"


async def test_a_rerun_whose_mark_was_never_written_needs_a_yes(desk, team):
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    await team.approved(**KEYED, seconds=5)
    await desk.crash(**KEYED, seconds=5)
    await asyncio.sleep(31)
    reply = await desk.leg(**KEYED, seconds=5)
    assert (reply.reason, "The same call may have run" in reply.text, len(desk.effects)) == (WAITING, True, 1)


async def test_a_worker_that_wakes_to_fail_does_not_hide_its_successors_run(desk, team):
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    id = await team.approved(**KEYED)

    async def overtaken(call):
        await asyncio.sleep(15)  # A renewal writes the mark.
        desk.a.link.down = True
        await asyncio.sleep(40)
        await desk.leg(on=desk.b, **KEYED)
        desk.a.link.down = False
        return says("It is taken.", isError=True)

    await desk.leg(**KEYED, handler=overtaken)
    assert (len(desk.effects), await team.state(id)) == (1, "ran")


async def test_retry_later_needs_no_second_yes(desk, team):
    refund = Refund(desk, "ensure", stall=None)
    refund.failures["pay"] = ConnectionError()
    id = await team.approved(**refund.leg)
    await asyncio.gather(refund.retry(), return_exceptions=True)
    assert (refund.effects, await team.state(id)) == (["hold"], "running")
    assert (await refund.retry()).text == "paid 7"


async def test_a_key_that_was_freed_needs_another_yes(desk, team):
    @interactive
    async def book(flow: Flow):
        await flow.confirm("sure", "Sure?")

    async def handler(call):
        return says(await book())

    leg = {"handler": handler, "idempotency_key": "k"}
    await team.approved(**leg)
    await desk.leg(await desk.token(**leg), {"sure": {"action": "decline"}}, **leg)
    assert (await desk.leg(**leg)).reason == WAITING


async def test_a_task_is_made_once_on_one_yes(desk, team):
    office = Office(desk)
    assert ((await office.call()).reason, office.made) == (WAITING, 0)
    await team.decide()
    assert ([(await office.call()).reason for _ in range(2)], office.made) == ([None, WAITING], 1)


async def test_a_task_that_has_only_started_is_not_said_to_have_run(desk, team):
    await (office := Office(desk)).call()
    await team.decide()
    await office.call()
    assert "The same call may have run" in (await office.call()).text


async def test_a_retry_gets_its_task_without_a_yes(desk, team):
    await (office := Office(desk)).call(idempotency_key="k")
    await team.decide()
    handles = [(await office.call(idempotency_key="k")).result["taskId"] for _ in range(2)]
    assert (handles, office.made) == (["T"] * 2, 1)


async def test_a_takeover_past_the_limit_of_requests_says_that_a_part_may_have_run(desk, team):
    slow = KEYED | {"seconds": 5}
    team.configure(policy=Policy(approve=True, rerun_after_crash=True))
    await team.approved(**slow)
    await desk.crash(**slow)
    await asyncio.sleep(31)
    for number in range(20):
        await desk.leg(other=number)
    reply = await desk.leg(**slow)
    assert (reply.reason, "may have taken effect" in reply.text, len(desk.effects)) == ("rate_limited", True, 1)


async def test_identical_takeovers_share_one_request(team, unmarked):
    for _ in range(2):
        await unmarked.retry()
    assert len(team.notices) == 1
