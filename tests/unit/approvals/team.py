"""The desk's workers with one page between them, and a manager who decides on a worker of her own."""

import asyncio

from mrtr_state import Policy
from mrtr_state.approvals import Approvals
from mrtr_state.approvals.approvals import page_of

URL = "https://ops.example/approvals"
WAITING = "awaiting_approval"
ONCE = {"rounds": 0}
KEYED = {"rounds": 0, "idempotency_key": "k"}


def approvals(**settings):
    return Approvals(**{"url": URL, "approver": lambda _: None, "may_approve": lambda *_: True, "wait": 0} | settings)


class Team:
    def __init__(self, desk):
        self.desk, self.notices, self._plain_worker = desk, [], desk.worker
        self._settings = {"notify": self.notices.append}
        desk.worker = self._worker
        self.configure(policy=Policy(approve=True))

    def _worker(self, page=None, **options):
        own = approvals(**self._settings | (page or {}))
        guard = self._plain_worker(approvals=own, **options)
        guard.approvals = own
        return guard

    def configure(self, page=None, **options):
        """`page` has the settings of `Approvals`."""
        self._settings |= page or {}
        self.desk.configure(**options)
        self.worker = self.desk.worker()
        self.approvals = self.worker.approvals
        self.decisions = page_of(self.approvals).decisions

    async def pending(self):
        return await self.approvals.pending()

    async def decide(self, approve=True, id=None, by="meg", reason=""):
        """Without an id, the one request that is pending. Returns its id."""
        if id is None:
            (id,) = [request.id for request in await self.pending()]
        await self.approvals.decide(id, approve=approve, by=by, reason=reason)
        return id

    async def approved(self, *sent, **leg):
        """Make the call, which must be told to wait, and approve it. Returns the request's id."""
        assert (await self.desk.leg(*sent, **leg)).reason == WAITING
        return await self.decide()

    async def state(self, id):
        return (await self.decisions.find(id, "meg")).approval.state


async def started(work):
    """A task that has had a virtual second."""
    task = asyncio.create_task(work)
    await asyncio.sleep(1)
    return task


def at_trip(worker, is_it, fault):
    """Once, `await fault(go)` takes the place of the first trip for which `is_it(method, id)` holds."""
    link, is_due = worker.link, [True]

    def spoiled(method):
        real = getattr(link, method)

        async def trip(id, *args, **kwargs):
            if is_due and is_it(method, id):
                is_due.clear()
                return await fault(lambda: real(id, *args, **kwargs))
            return await real(id, *args, **kwargs)

        return trip

    link.read, link.swap = spoiled("read"), spoiled("swap")


def at_write(worker, id, fault):
    at_trip(worker, lambda method, each: (method, each) == ("swap", id), fault)
