"""Waiting for an older client, in virtual time. tests/adapters has the real ones."""

import asyncio
import contextlib

import pytest

from mrtr_state import Call, Declined, Flow, interactive
from mrtr_state.host import Host
from mrtr_state.leg import Leg
from tests.desk import says


@pytest.mark.parametrize("hangs_up", [True, False])
async def test_a_silent_client_is_waited_for_until_ttl_and_one_that_hung_up_is_asked_no_more(desk, clock, hangs_up):
    asked, reasons, host = [], [], Host()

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

    host.send = silence
    call = Call("tools/call", "book", {"idempotency_key": "k" * hangs_up}, protocol_version="2025-11-25")
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(Leg(desk.a._settings, call, handler, host).serve(), 1 if hangs_up else None)
    await asyncio.sleep(1)
    assert (len(asked), round(clock()), set(reasons)) == (*((1, 2) if hangs_up else (2, 1201)), {"cancel"})
