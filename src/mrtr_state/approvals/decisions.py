"""Who may see a request and decide it. The page and `Approvals.decide` both come here."""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

from ..core.audit import Audit, Trail
from ..core.callbacks import awaited
from ..core.ledger.ledger import LOOKS
from ..core.protocol import Call, Refused, limits
from ..core.telemetry import log
from ..core.tokens import milliseconds
from .entries import ID_BYTES, Approval
from .requests import ApprovalRequests, Found

MayApprove = Callable[[str, Call], Awaitable[bool] | bool]
Cause = Literal["unknown", "own", "spent", "expired", "overruled", "reason"]

_WHY_NOT: dict[Cause, str] = {
    "unknown": "There is no such request, or it is not yours to decide.",
    "own": "You made this call, so someone else must decide it.",
    "spent": "The call has already started, so the decision can no longer change.",
    "expired": "This request has expired. If the call is sent again, it makes a new one.",
    "overruled": "Someone else has denied this since you loaded it. Read their reason before you approve it.",
    "reason": f"A reason may have {limits.NOTE_CHARACTERS} characters.",
}


class NotDecided(ValueError):
    """Nothing was changed. Its text is for the approver."""

    def __init__(self, cause: Cause) -> None:
        super().__init__(_WHY_NOT[cause])
        self.cause = cause


@dataclass(frozen=True, repr=False)
class Decisions:
    requests: ApprovalRequests
    may_approve: MayApprove
    self_approval: bool
    yes_lasts: float
    no_lasts: float
    trail: Trail | None

    async def find(self, id: str, approver: str) -> Found | None:
        """The request, if this person may see it."""
        if not re.fullmatch(f"[0-9a-fA-F]{{{2 * ID_BYTES}}}", id := id.strip()):
            return None
        found = await self.requests.get(bytes.fromhex(id))
        return found if found and await self._may_see(approver, found.approval) else None

    async def pending(self, approver: str | None) -> AsyncIterator[Found]:
        """The oldest first. Without an approver, all of them."""
        now = self.requests.now()
        for row in await self.requests.index.rows():
            found = await self.requests.get(row.id) if row.is_open(now) else None
            is_pending = found is not None and found.approval.state == "pending" and found.approval.stands(now)
            if found and is_pending and (approver is None or await self._may_see(approver, found.approval)):
                yield found

    async def recent(self, approver: str) -> AsyncIterator[Found]:
        """Those that are decided or have expired, the latest first."""
        now = self.requests.now()
        for row in reversed(await self.requests.index.rows()):
            if not row.is_open(now) and (found := await self.find(row.id.hex(), approver)):
                yield found

    def is_own(self, approver: str, approval: Approval) -> bool:
        return not self.self_approval and _folded(approver) in map(_folded, _names_of(approval.principal))

    async def decide(self, id: str, by: str, *, approve: bool, reason: str, saw_a_denial: bool = True) -> None:
        """Raises `NotDecided`, or `Refused` if the store or a required audit fails."""
        reason = reason.strip().encode(errors="backslashreplace").decode()
        if len(reason) > limits.NOTE_CHARACTERS:
            raise NotDecided("reason")
        for _ in range(LOOKS):
            found = self._decidable(await self.find(id, by), by)
            if approve and found.approval.state == "denied" and found.approval.by != by and not saw_a_denial:
                raise NotDecided("overruled")
            if await self._record(found, "approved" if approve else "denied", by, reason):
                return
        raise Refused("store_unavailable")

    def _decidable(self, found: Found | None, by: str) -> Found:
        if found is None:
            raise NotDecided("unknown")
        if self.is_own(by, found.approval):
            raise NotDecided("own")
        if not found.approval.stands(self.requests.now()):
            raise NotDecided("spent" if found.approval.is_spent else "expired")
        return found

    async def _record(self, found: Found, state: str, by: str, reason: str) -> bool:
        audit = Audit(self.trail, found.id, found.approval.call()) if self.trail else None
        event = {"kind": "decision", "text": found.approval.text, "outcome": state, "by": by, "note": reason or None}
        is_told_first = state == "approved" and self.trail is not None and self.trail.is_required
        if audit and is_told_first:
            await audit.require(**event)
        now = self.requests.now()
        until = now + milliseconds(self.yes_lasts if state == "approved" else self.no_lasts)
        decided = await self.requests.change(found, state=state, by=by, reason=reason, changed=now, until=until)
        if decided is None:
            return False
        if audit and not is_told_first:
            await audit.tell(**event)
        with contextlib.suppress(Refused):  # The decision stands. Its row counts as open until it lapses.
            await self.requests.index.close(found.id, decided.approval)
        return True

    async def _may_see(self, approver: str, approval: Approval) -> bool:
        try:
            return bool(approver.strip() and await awaited(self.may_approve(approver, approval.call())))
        except Exception as error:
            log.error("Asking may_approve raised %s, which counts as a no.", type(error).__name__)
            return False


def _names_of(principal: str | None) -> list[str]:
    """The default principal is the JSON list of a client, an issuer and a subject."""
    if principal is None:
        return []
    with contextlib.suppress(ValueError, RecursionError):
        match json.loads(principal):
            case [_, _, str(subject) | int(subject)]:
                return [principal, str(subject)]
    return [principal]


def _folded(name: str) -> str:
    return name.strip().casefold()
