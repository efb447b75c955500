"""The life of an approval: requested, decided, and spent by one call. Each change is one swap."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from ..core.ledger.ledger import LOOKS, Ledger
from ..core.protocol import Refused, Value, replace
from .entries import ID_BYTES, Approval, EarlierRun, Entries, Slot, Stored
from .index import Index

_HOUR, _DAY = 3600, 86_400


class Found(Value, frozen=True):
    """An approval that can be trusted."""

    stored: Stored[Approval]
    approval: Approval

    @property
    def id(self) -> bytes:
        return self.stored.id


class ApprovalRequests:
    """Those of one page."""

    def __init__(self, ledger: Ledger, page: str) -> None:
        self.page, self.now, self.entries = page, ledger.now, Entries(ledger.records)
        self.index, self._ttl = Index(self.entries, page, ledger.now), ledger.ttl

    async def get(self, id: bytes) -> Found | None:
        """One that is unreadable, or may be rolled back, is as good as none."""
        return self._trusted(await self.entries.read(id, Approval))

    async def in_slot(self, slot: bytes) -> Found | None:
        named = await self.entries.read(slot, Slot)
        return await self.get(named.entry.approval) if named and named.entry else None

    async def request(self, slot: bytes, new: Approval, last_spent: bytes) -> tuple[Found, bool]:
        """The approval that stands for this slot, and whether it is new.

        One that was spent after `last_spent` is returned too: a copy of the caller's own request may have run on it.
        """
        for _ in range(LOOKS):
            named = await self.entries.read(slot, Slot)
            latest = await self.entries.read(named.entry.approval, Approval) if named and named.entry else None
            found = self._trusted(latest)
            if found and found.approval.stands(self.now()):
                if found.approval.is_for(new.text, may_have_begun=new.may_have_begun):
                    return found, False
                await self._withdraw(found)
                continue
            if found and found.approval.is_spent and found.id != last_spent:
                return found, False
            if latest and not found:  # Nobody can decide it any more, so it must not count as open.
                await self.index.remove(latest.id)
            await self.index.check_room(new)
            approval = replace(new, earlier=_earlier_run(latest, new))
            stored = await self.entries.write(os.urandom(ID_BYTES), None, approval, self._lifetime(approval))
            assert stored
            outlives_a_decision = 2 * self._lifetime(approval) + self._ttl + _DAY
            if await self.entries.write(slot, named, Slot(stored.id), outlives_a_decision):
                return Found(stored, approval), True
            await self.entries.remove(stored)
        raise Refused("store_unavailable")

    async def change(self, found: Found, **changes: Any) -> Found | None:
        """`None` if someone else has changed it first, or it may be rolled back."""
        approval = replace(found.approval, **changes)
        seconds = self._lifetime(approval)
        stored = await self.entries.write(found.id, found.stored, approval, seconds, unless_doubtful=True)
        return Found(stored, approval) if stored else None

    async def try_to_update(self, id: bytes, changes: Callable[[Approval], dict[str, Any]]) -> None:
        """For what no call relies on. It leaves an approval alone for which there are no `changes`."""
        with contextlib.suppress(Refused):
            while (found := await self.get(id)) and (wanted := changes(found.approval)):
                if await self.change(found, **wanted):
                    return

    async def run_before(self, approval: Approval) -> tuple[EarlierRun, str] | None:
        """With its fate: `ran`, or `may have run`. A yes that was given back is no run, but may know of one."""
        earlier = approval.earlier
        while earlier:
            found = await self.get(earlier.id)
            if found is None or found.approval.is_spent or found.approval.may_have_begun:
                return earlier, "ran" if found and found.approval.state == "ran" else "may have run"
            earlier = found.approval.earlier
        return None

    async def _withdraw(self, found: Found) -> None:
        """It lapses before another takes its place, so that no call runs on it unknown to that one."""
        if lapsed := await self.change(found, until=0):
            with contextlib.suppress(Refused):  # Its row counts as open until its own time is up.
                await self.index.close(found.id, replace(lapsed.approval, until=self.now()))

    def _trusted(self, stored: Stored[Approval] | None) -> Found | None:
        if stored is None or stored.entry is None or stored.is_doubtful or stored.entry.page != self.page:
            return None
        return Found(stored, stored.entry)

    def _lifetime(self, approval: Approval) -> float:
        """A run is remembered for a day, also where the slot has moved on to a request that only tells of it."""
        if approval.is_spent:
            return _DAY
        return max(0, approval.until - self.now()) / 1000 + (_DAY if approval.earlier else _HOUR)


def _earlier_run(latest: Stored[Approval] | None, new: Approval) -> EarlierRun | None:
    if latest is None or latest.entry is None:
        return None
    approval = latest.entry
    if approval.is_spent or latest.is_doubtful:  # The write that spent it may be lost.
        return EarlierRun(latest.id, approval.changed or approval.created, approval.seed)
    if approval.may_have_begun and not new.may_have_begun:  # It was for a flow that began without a yes.
        return approval.earlier or EarlierRun(latest.id, approval.created, b"")
    return approval.earlier
