"""Approvals on the core's seam. They stand on both sides of the gate: a yes is needed before it, and spent after it.

A leg that lacks its yes gives its claim back. Its request then waits, and is admitted anew once there is one.
"""

import asyncio
import contextlib
import os
from collections.abc import Awaitable
from contextvars import ContextVar
from dataclasses import dataclass

from ..core.ledger.background import Background
from ..core.ledger.moves import LegResult
from ..core.protocol import Effect, Refused, outcomes, replace
from ..core.request import Extension, Leg, Proceed, Request
from .approvals import Page
from .entries import Approval, State
from .needs import Need, applies_to, mark_of, need_of
from .requests import Found
from .waiting import Wait, Waiters


@dataclass(frozen=True, repr=False)
class _Spend:
    """One leg's try at spending a yes."""

    yes: Found
    leg: Leg
    ticket: bytes

    @property
    def stopped_with_its_request(self) -> bool:
        """After a cancellation. A leg with a claim goes on by itself."""
        return self.leg.claim is None and self.leg.stage == "before the handler"

    async def may_serve_a_takeover(self) -> bool:
        """Whether another worker could run on this leg's mark, or may have."""
        if (claim := self.leg.claim) is None:
            return False
        seen = await claim.records.read(claim.flow)
        is_unmarked = seen is None or (seen.record is not None and seen.record.approved_by != self.yes.id)
        is_still_held = seen and seen.record and seen.record.lease and seen.version == claim.version
        may_yet_be_marked = bool(is_still_held) and claim.record.approved_by == self.yes.id  # by a write that is late
        return claim.lost or may_yet_be_marked or not is_unmarked


@dataclass(repr=False)
class _Visit:
    """What a request shares with its leg, which may run in a task of its own."""

    has_left: bool = False
    has_looked: bool = False
    need: Need | None = None
    yes: Found | None = None
    last_spent: bytes = b""
    spend: _Spend | None = None


class _Unapproved(Exception):
    """Gives a leg's claim back."""


_visit: ContextVar[_Visit] = ContextVar("mrtr_state.visit")


class RequireApproval(Extension):
    """Before the gate, so that nobody is asked to confirm what is not approved."""

    def __init__(self, page: Page) -> None:
        self._page = page

    def around_request(self, request: Request, proceed: Proceed) -> Awaitable[LegResult]:
        request.needs_tool = request.needs_tool and not applies_to(request)
        return proceed()

    def around_leg(self, leg: Leg, proceed: Proceed) -> Awaitable[LegResult]:
        if mark := mark_of(leg):  # The gate may ask a takeover again.
            return _with_mark(mark, proceed)
        answers_the_gate = leg.start.continuation.is_of_an_extension  # A no to that needs no approval.
        return self._check(leg, proceed) if _is_unmarked(leg) and not answers_the_gate else proceed()

    async def _check(self, leg: Leg, proceed: Proceed) -> LegResult:
        visit = await _look(self._page, leg)
        if visit.need and not visit.yes:
            raise _Unapproved
        if visit.yes and visit.yes.approval.earlier:
            leg.may_repeat = visit.yes.approval.earlier.seed
        return await proceed()


class SpendApproval(Extension):
    """After the gate, just before the handler."""

    def __init__(self, page: Page) -> None:
        self._page, self._waiters = page, Waiters()

    def around_request(self, request: Request, proceed: Proceed) -> Awaitable[LegResult]:
        return self._until_decided(request, proceed) if applies_to(request) else proceed()

    def around_leg(self, leg: Leg, proceed: Proceed) -> Awaitable[LegResult]:
        if _is_unmarked(leg):
            return self._spend(leg, proceed)
        return self._run_marked(mark_of(leg), leg, proceed) if mark_of(leg) else proceed()

    async def _until_decided(self, request: Request, proceed: Proceed) -> LegResult:
        visit, wait = _Visit(), Wait(self._page, self._waiters, request)
        reset = _visit.set(visit)
        try:
            while isinstance((result := await proceed()).error, _Unapproved):
                assert visit.need
                if refusal := await wait.for_a_yes(visit.need, visit.last_spent):
                    return refusal
                visit.has_looked, visit.spend = False, None
        except asyncio.CancelledError:
            if visit.spend and visit.spend.stopped_with_its_request:
                self._background.start(self._give_back(visit.spend))
            raise
        finally:
            visit.has_left = True
            _visit.reset(reset)
        if visit.spend and result.effect is Effect.NOT_REACHED:
            await asyncio.shield(self._background.start(self._give_back(visit.spend)))
        return result

    async def _spend(self, leg: Leg, proceed: Proceed) -> LegResult:
        try:
            spent = await self._try_to_spend(leg)
        except Exception as error:  # Raised, it would count for the gate's window as a call that was cut off.
            return LegResult(None, Effect.NOT_REACHED, error=error)
        return await (self._run_marked(spent, leg, proceed) if spent else proceed())

    async def _try_to_spend(self, leg: Leg) -> bytes | None:
        """The id of the approval, or `None` if the leg needs none."""
        visit, requests = _visit.get(), self._page.decisions.requests
        if not visit.has_looked:
            await _look(self._page, leg)
        if visit.need is None:
            return None
        yes = visit.yes
        if yes is None or not yes.approval.stands(requests.now()):
            raise _Unapproved
        if visit.has_left or leg.request.transport.has_hung_up():
            raise _Unapproved
        spend = visit.spend = _Spend(yes, leg, os.urandom(16))  # Before the swap, which may land though it fails.
        if not await requests.change(yes, state="running", changed=requests.now(), seed=leg.seed, ticket=spend.ticket):
            raise _Unapproved
        if leg.request.audit:
            await leg.request.audit.require(kind="approval", key=yes.id.hex(), text=visit.need.text, by=yes.approval.by)
        return yes.id

    async def _run_marked(self, id: bytes, leg: Leg, proceed: Proceed) -> LegResult:
        if leg.claim:
            leg.claim.record = replace(leg.claim.record, approved_by=id)
        result = await _with_mark(id, proceed)
        if state := _ending_of(result):
            await self._note_ending(id, state)
        return result

    async def _note_ending(self, id: bytes, state: State) -> None:
        """The reply does not wait long for this, which only the page needs."""

        def ended(approval: Approval) -> dict[str, object]:
            """`ran` stays: a worker that was taken over may wake, and fail on what its successor did."""
            return {"state": state} if approval.state in ("running", "failed") else {}

        noting = self._page.decisions.requests.try_to_update(id, ended)
        await asyncio.wait([self._background.start(noting)], timeout=1)

    async def _give_back(self, spend: _Spend) -> None:
        """Nothing ran, so the yes is good again."""

        def as_before(approval: Approval) -> dict[str, object]:
            if approval.ticket != spend.ticket:  # Another leg has spent it.
                return {}
            return {"state": "approved", "changed": spend.yes.approval.changed, "seed": b"", "ticket": b""}

        with contextlib.suppress(Refused):
            if not await spend.may_serve_a_takeover():
                await self._page.decisions.requests.try_to_update(spend.yes.id, as_before)

    @property
    def _background(self) -> Background:
        assert self._page.config and self._page.config.ledger
        return self._page.config.ledger.background


async def _with_mark(id: bytes, proceed: Proceed) -> LegResult:
    """A question carries the mark to the flow's next leg."""
    result = await proceed()
    return replace(result, continuation=replace(result.continuation, approved_by=id)) if result.continuation else result


def _ending_of(result: LegResult) -> State | None:
    """`None` while the call may go on, and if nobody knows how it ended."""
    if result.continuation or result.resumable or result.effect is Effect.NOT_REACHED:
        return None
    if result.reply is None or outcomes.is_unknown(result.reply):
        return None
    if outcomes.is_task(result.reply) or "task" in result.reply.get("result", ()):
        return None
    return "ran" if outcomes.is_success(result.reply) else "failed"


def _is_unmarked(leg: Leg) -> bool:
    return applies_to(leg.request) and not (mark_of(leg) or leg.failure)


async def _look(page: Page, leg: Leg) -> _Visit:
    """Find what the leg needs, and whether a yes to that stands."""
    visit, requests = _visit.get(), page.decisions.requests
    need = visit.need = await need_of(page, leg)
    found = await requests.in_slot(need.slot) if need else None
    is_yes = found is not None and found.approval.state == "approved" and found.approval.stands(requests.now())
    is_its_own = need and found and found.approval.is_for(need.text, may_have_begun=need.may_have_begun)
    visit.yes, visit.has_looked = found if is_yes and is_its_own else None, True
    visit.last_spent = found.id if found and found.approval.is_spent else b""
    return visit
