"""The page that the test servers share, and a manager who decides on it from the test's own process."""

import asyncio
import contextlib

from mrtr_state import Guard
from mrtr_state.approvals import Approvals


def page(wait=120):
    return Approvals(url="https://ops.example/approvals", approver=lambda _: None, may_approve=anyone, wait=wait)


def anyone(approver, call):
    return True


class Manager(contextlib.AbstractAsyncContextManager):
    def __init__(self, fleet):
        self.approvals, env = page(), fleet.env
        self._guard = Guard(keys=env["MRTR_STATE_KEYS"], store=env["MRTR_STATE_STORE"], approvals=self.approvals)

    async def __aexit__(self, *_):
        await self._guard.aclose()

    async def request(self, tag):
        """The one that is pending for this tag, once there is one."""
        async with asyncio.timeout(60):
            while True:
                for request in await self.approvals.pending():
                    if request.call.arguments["tag"] == tag:
                        return request
                await asyncio.sleep(0.05)

    async def decide(self, tag, approve, by="meg", reason=""):
        await self.approvals.decide((await self.request(tag)).id, approve=approve, by=by, reason=reason)

    async def answer(self, tag, call, approve, **decision):
        """The reply to a call that waits for this decision."""
        reply, _ = await asyncio.gather(call, self.decide(tag, approve, **decision))
        return reply
