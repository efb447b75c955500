"""Waiting for an older client, in virtual time. tests/integration/adapters has the real ones."""

import asyncio
import contextlib

import pytest

from mrtr_state import Call, Declined, Flow, interactive
from mrtr_state.core.transport import FunctionTransport
from mrtr_state.guard import endpoints_of
from tests.desk import says


@pytest.mark.parametrize(
    ("key", "patience", "questions", "seconds"), [("", None, 2, 1200), ("k", None, 1, 540), ("k", 1, 1, 1)]
)
async def test_the_wait_ends_at_ttl_before_the_claim_does_or_when_the_client_hangs_up(
    desk, clock, key, patience, questions, seconds
):
    asked, reasons = [], []

    async def silence(request):
        asked.append(request)
        await asyncio.Future()

    @interactive
    async def persist(flow: Flow):
        for key in ("first", "second"):
            try:
                await flow.confirm(key, "Sure?")
            except Declined as declined:
                reasons.append(declined.reason)

    async def handler(call):
        return says(await persist())

    transport = FunctionTransport(handler)
    transport.send = silence
    call = Call("tools/call", "book", {"idempotency_key": key}, protocol_version="2025-11-25")
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(endpoints_of(desk.a).for_functions.serve(call, transport), patience)
    await asyncio.sleep(1)
    assert (len(asked), round(clock()), set(reasons)) == (questions, seconds + 1, {"cancel"})
