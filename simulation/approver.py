"""The person at the page of approvals, on a process of their own that never fails."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from mrtr_state import Guard
from mrtr_state.approvals import ApprovalRequest, Approvals
from mrtr_state.approvals.approvals import page_of
from mrtr_state.approvals.wording import about_the_earlier_run

from .facts import Decision, Order

if TYPE_CHECKING:
    from .world import World

EXPIRES = 3600


class Approver:
    def __init__(self, world: "World") -> None:
        self._world = world
        self._latest: dict[Order, str] = {}

    def new_page(self) -> Approvals:
        return Approvals(
            url="https://ops.example.com/approvals",
            approver=lambda _: None,
            may_approve=lambda name, _: name == "manager",
            notify=self._notified,
            wait=self._world.lease / 15,
            expires=EXPIRES,
        )

    async def decide(self, order: Order, *, approve: bool) -> None:
        """Its open requests. If there is none, they try to change their latest decision."""
        page = self.new_page()
        Guard(keys=self._world.keys, store=self._world.store, clock=self._world.now, approvals=page)
        ids = [each.id for each in await page.pending("manager") if _order_of(each) == order]
        for id in ids or [self._latest.get(order, "")]:
            with contextlib.suppress(ValueError):
                warning = await _warning_on(page, id)
                await page.decide(id, approve=approve, by="manager")
                self._latest[order] = id
                self._world.facts.decisions.append(Decision(order, id, approve, self._world.now(), bool(warning)))
                self._world.tell(f"the approver says {'yes' if approve else 'no'} to {order}, {id[:6]}. {warning}")

    async def _notified(self, request: ApprovalRequest) -> None:
        async def click() -> None:
            await asyncio.sleep(self._world.lease / 30)
            await self.decide(_order_of(request), approve=True)

        if self._world.settings.approve == "during the wait" and not self._world.over:
            self._world.clients.start(click())


async def _warning_on(page: Approvals, id: str) -> str:
    """What the page says of an earlier run."""
    decisions = page_of(page).decisions
    found = await decisions.find(id, "manager")
    return await about_the_earlier_run(decisions.requests, found.approval) if found else ""


def _order_of(request: ApprovalRequest) -> Order:
    return Order(request.call.principal, request.call.arguments["order"])
