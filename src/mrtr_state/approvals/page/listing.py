"""The requests that one view lists, and the wait for a change in them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

from ...core.tokens import digest
from ..decisions import Decisions
from ..entries import Approval
from ..requests import Found

PENDING, RECENT = 50, 10
_HOLD = 20  # seconds, within the idle time that proxies allow
_TICK = 0.4


@dataclass(frozen=True, repr=False)
class Listing:
    pending: list[Found]
    recent: list[Found]
    has_more: bool
    now: int

    @property
    def count(self) -> str:
        return f"{len(self.pending)}{'+' if self.has_more else ''}"

    @property
    def versions(self) -> dict[str, str]:
        return {found.id.hex(): version_of(found.approval, self.now) for found in (*self.pending, *self.recent)}

    @property
    def version(self) -> str:
        return digest(self.count, self.versions).hex()


def state_of(approval: Approval, now: int) -> str:
    has_lapsed = approval.state in ("pending", "approved") and not approval.stands(now)
    return "expired" if has_lapsed else approval.state


def version_of(approval: Approval, now: int) -> str:
    """It changes with what the page shows, and with nothing else."""
    return f"{state_of(approval, now)}.{approval.changed}.{approval.stands(now):d}"


async def listing_for(decisions: Decisions, approver: str) -> Listing:
    pending = await _first(PENDING + 1, decisions.pending(approver))
    recent = await _first(RECENT, decisions.recent(approver))
    decided = {found.id for found in recent}  # One may be decided between the two reads.
    waiting = [found for found in pending if found.id not in decided]
    return Listing(waiting[:PENDING], recent, len(waiting) > PENDING, decisions.requests.now())


async def next_listing(
    decisions: Decisions, approver: str, seen: str, has_left: Callable[[], Awaitable[bool]]
) -> Listing:
    """Once it differs from the version `seen`, or after a while. Between changes it reads little but the index."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + _HOLD
    rows, listing = await _rows(decisions), await listing_for(decisions, approver)
    while listing.version == seen and loop.time() < deadline and not await has_left():
        await asyncio.sleep(_TICK)
        before, rows = rows, await _rows(decisions)
        if rows != before or await _a_call_has_moved(decisions, listing):
            listing = await listing_for(decisions, approver)
    return listing


async def _rows(decisions: Decisions) -> list[object]:
    now = decisions.requests.now()
    return [(row, now < row.until) for row in await decisions.requests.index.rows()]


async def _a_call_has_moved(decisions: Decisions, listing: Listing) -> bool:
    """The index does not tell when a call starts or ends."""
    for before in listing.recent:
        if state_of(before.approval, listing.now) in ("approved", "running"):
            found = await decisions.requests.get(before.id)
            if found is None or found.approval.state != before.approval.state:
                return True
    return False


async def _first(count: int, requests: AsyncIterator[Found]) -> list[Found]:
    taken: list[Found] = []
    while len(taken) < count and (found := await anext(requests, None)):
        taken.append(found)
    return taken
