"""An approval beside `confirm` and the repeat window."""

import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Policy
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.unit.approvals.team import KEYED, ONCE, WAITING
from tests.unit.gate.calls import MUTE, NO, YES, code_of


class TestConfirm:
    @pytest.fixture(autouse=True)
    async def id(self, team):
        team.configure(policy=Policy(approve=True, confirm=True, relay=True))
        return await team.approved(**ONCE)

    async def test_nobody_is_asked_to_confirm_what_is_not_approved(self, desk):
        assert (await desk.leg(other=1)).reason == WAITING

    async def test_a_no_in_the_dialog_leaves_the_yes(self, desk, team, id):
        assert (await desk.leg(await desk.token(**ONCE), NO, **ONCE)).reason == "declined"
        assert (desk.calls, await team.state(id)) == ([], "approved")

    async def test_one_yes_never_serves_two_open_dialogs(self, desk):
        tokens = [await desk.token(**ONCE) for _ in range(2)]
        assert [(await desk.leg(token, YES, **ONCE)).reason for token in tokens] == [None, WAITING]

    async def test_one_yes_never_serves_two_codes(self, desk):
        codes = [code_of(await desk.leg(call=MUTE, **ONCE)) for _ in range(2)]
        assert [(await desk.leg(call=MUTE, **ONCE, confirmation_code=code)).reason for code in codes] == [None, WAITING]

    async def test_a_yes_that_is_taken_back_during_the_dialog_runs_nothing(self, desk, team, id):
        token = await desk.token(**ONCE)
        await team.decide(False, id)
        assert ((await desk.leg(token, YES, **ONCE)).reason, desk.calls) == ("declined", [])

    async def test_a_no_in_the_dialog_needs_no_approval(self, desk, team, id):
        token = await desk.token(**ONCE)
        await team.decide(False, id)
        assert "did not confirm" in (await desk.leg(token, NO, **ONCE)).text

    async def test_a_third_bad_answer_needs_no_approval(self, desk, team, id):
        reply = await desk.leg(**ONCE)
        await team.decide(False, id)
        for _ in range(3):
            reply = await desk.leg(reply.token, {}, **ONCE)
        assert reply.reason == "invalid_answer"

    async def test_a_code_is_no_approval(self, desk):
        code = code_of(await desk.leg(call=MUTE, on=desk.worker(policy=Policy(confirm=True, relay=True))))
        assert ((await desk.leg(call=MUTE, confirmation_code=code)).reason, desk.calls) == (WAITING, [])

    @pytest.mark.parametrize(
        ("meanwhile", "reason", "effects"), [("nothing", None, 1), ("denied", "declined", 0), ("expired", WAITING, 0)]
    )
    async def test_an_older_session_spends_the_yes_after_its_dialog(self, desk, team, id, meanwhile, reason, effects):
        async def send(request):
            if meanwhile == "denied":
                await team.decide(False, id)
            await asyncio.sleep(200 * (meanwhile == "expired"))
            return accept(confirm=True)

        await asyncio.sleep(3500)
        transport = FunctionTransport(desk.handler)
        transport.send = send
        call = Call("tools/call", "book", ONCE, principal="alice", protocol_version="2025-11-25")
        reply = Reply(await endpoints_of(desk.a).for_functions.serve(call, transport))
        assert (reply.reason, len(desk.effects)) == (reason, effects)

    async def test_a_takeover_that_is_asked_again_keeps_its_mark(self, desk, team):
        slow = KEYED | {"seconds": 20}
        team.configure(policy=Policy(approve=True, rerun_after_crash=True), lease=1)
        await team.approved(**slow)
        await desk.crash(**slow)
        await asyncio.sleep(2)
        team.configure(policy=Policy(approve=True, rerun_after_crash=True, confirm=True))
        assert (await desk.leg(await desk.token(**slow), YES, **slow)).reason is None


class TestWindow:
    @pytest.fixture(autouse=True)
    async def approved(self, team):
        team.configure(policy=Policy(approve=True, repeat_window=60))
        await team.approved(**ONCE)

    async def test_a_call_that_waited_is_no_earlier_call(self, desk):
        assert (await desk.leg(**ONCE)).text == "effect 0"

    async def test_the_yes_to_a_repeat_answers_the_window(self, desk, team):
        await desk.leg(**ONCE)
        await team.approved(**ONCE)
        assert (await desk.leg(**ONCE)).text == "effect 1"

    async def test_a_yes_answers_for_no_run_that_its_approver_was_not_told_of(self, desk, team):
        await desk.leg(**ONCE)
        await team.approved(**ONCE)
        await asyncio.sleep(61)
        await desk.leg(**ONCE, on=desk.worker(policy=Policy(repeat_window=60)))
        assert (list((await desk.leg(**ONCE)).questions), len(desk.effects)) == (["confirm"], 2)

    async def test_the_windows_code_is_no_second_yes(self, desk):
        replies = await asyncio.gather(*(desk.leg(call=MUTE, on=on, **ONCE) for on in (desk.a, desk.b)))
        (code,) = [code_of(reply) for reply in replies if reply.reason]
        assert ((await desk.leg(call=MUTE, **ONCE, confirmation_code=code)).reason, len(desk.effects)) == (WAITING, 1)
