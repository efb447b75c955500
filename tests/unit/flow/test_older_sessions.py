"""A flow whose questions go out as server requests, all in one leg."""

import asyncio

import pytest

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Flow, Refused, interactive
from mrtr_state.core.protocol.errors import CannotAsk
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.desk import says


async def serve(desk, fn, send, **arguments):
    async def handler(call):
        return says(str(await fn()))

    transport = FunctionTransport(handler)
    transport.send = send
    call = Call("tools/call", "book", arguments, protocol_version="2025-11-25", capabilities={"elicitation": {}})
    return Reply(await endpoints_of(desk.a).for_functions.serve(call, transport))


@pytest.fixture
def book(play):
    @interactive
    async def book(flow: Flow):
        await flow.step("hold", play.act, "hold")
        if await flow.confirm("sure", "Sure?"):
            await flow.step("pay", play.act, "pay")

    return book


async def test_three_bad_answers_end_the_flow(desk, play, book):
    asked = []

    async def nonsense(request):
        asked.append(request)
        return accept(sure="perhaps")

    assert ((await serve(desk, book, nonsense)).reason, len(asked), play.effects) == ("invalid_answer", 3, ["hold"])


async def test_a_client_that_does_not_know_the_method_declines(desk, play, book):
    async def unknown_method(request):
        raise CannotAsk

    assert ((await serve(desk, book, unknown_method)).reason, play.effects) == ("declined", ["hold"])


async def test_a_hang_up_ends_the_wait_for_an_answer(desk, clock, play, book):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(serve(desk, book, lambda request: asyncio.Future()), 1)
    assert (round(clock()), play.effects) == (1, ["hold"])


async def test_an_unknown_outcome_without_a_claim_names_no_record(desk):
    @interactive
    async def unsure(flow: Flow):
        raise Refused("outcome_unknown", "The bank hung up.")

    reply = await serve(desk, unsure, None)
    assert (reply.reason, "The bank hung up." in reply.text, "record" in reply.text) == ("outcome_unknown", True, False)


async def yes(request):
    return accept(sure=True)


@pytest.mark.parametrize("key", [None, "k"])
@pytest.mark.parametrize("said", [False, "perhaps"])
async def test_a_flow_that_gets_no_yes_runs_its_undo_once(desk, play, key, said):
    @interactive
    async def book(flow: Flow):
        await flow.step("hold", play.act, "hold")
        flow.on_failure(flow.step, "release", play.act, "release")
        await flow.confirm("sure", "Sure?")

    async def answer(request):
        return accept(sure=said)

    await serve(desk, book, answer, idempotency_key=key)
    assert play.effects == ["hold", "release"]


class TestAnAnswerThatTheRequiredAuditDidNotTake:
    @pytest.fixture(autouse=True)
    def fails_once(self, desk):
        failures = [OSError()]

        def hook(event):
            if event.kind == "answer" and failures:
                raise failures.pop()

        desk.configure(audit=hook, audit_required=True)

    @staticmethod
    def booking(play, *, holds=True, resume=False):
        @interactive(resume=resume)
        async def book(flow: Flow):
            if holds:
                await flow.step("hold", play.act, "hold")
                flow.on_failure(flow.step, "release", play.act, "release")
            await flow.confirm("sure", "Sure?")
            await flow.step("pay", play.act, "pay")

        return book

    @pytest.mark.parametrize("key", [None, "k"])
    async def test_a_flow_that_has_not_acted_can_be_sent_again(self, desk, play, key):
        book = self.booking(play, holds=False)
        assert ((await serve(desk, book, yes, idempotency_key=key)).reason, play.effects) == ("store_unavailable", [])
        await serve(desk, book, yes, idempotency_key=key)
        assert play.effects == ["pay"]

    async def test_a_flow_that_can_resume_goes_on_when_it_is_sent_again(self, desk, play):
        book = self.booking(play, resume=True)
        reasons = [(await serve(desk, book, yes, idempotency_key="k")).reason for _ in range(2)]
        assert (reasons, play.effects) == (["in_progress", None], ["hold", "pay"])

    async def test_a_flow_without_a_key_that_has_acted_invites_no_second_call(self, desk, play):
        reply = await serve(desk, self.booking(play), yes)
        assert ("same request again" in reply.text, play.effects) == (False, ["hold", "release"])
