"""A call's wait for a person. It holds no claim."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator
from functools import partial

from ..core.audit import Audit
from ..core.callbacks import off_loop
from ..core.ledger.ledger import LOOKS
from ..core.ledger.moves import LegResult
from ..core.protocol import Effect, Refused, outcomes
from ..core.request import Request
from ..core.telemetry import log
from ..core.tokens import milliseconds
from . import wording
from .approvals import Page
from .needs import Need
from .requests import Found

_POLL = 0.25  # seconds
_POLLS_PER_BEAT = 4
_NOTIFY_PATIENCE = 1  # seconds. After that it goes on beside the wait.
_PROGRESS_STEP = 1e-9  # Progress must rise, and the tool's own follows ours.


class Waiters:
    """Of identical calls on one worker, the latest goes first. An earlier one's client may have timed out unseen."""

    def __init__(self) -> None:
        self._by_slot: dict[bytes, list[object]] = {}

    @contextlib.contextmanager
    def joined(self, slot: bytes, waiter: object) -> Iterator[None]:
        self._by_slot.setdefault(slot, []).append(waiter)
        try:
            yield
        finally:
            self._by_slot[slot].remove(waiter)
            if not self._by_slot[slot]:
                del self._by_slot[slot]

    def is_latest(self, slot: bytes, waiter: object) -> bool:
        return self._by_slot[slot][-1] is waiter


class Wait:
    def __init__(self, page: Page, waiters: Waiters, request: Request) -> None:
        self._page, self._waiters, self._request = page, waiters, request
        self._deadline = asyncio.get_running_loop().time() + page.wait
        self._polls, self._yeses = itertools.count(), itertools.count(1)

    async def for_a_yes(self, need: Need, last_spent: bytes) -> LegResult | None:
        """`None` once there is one. Otherwise the reply. `last_spent` is the approval that its leg found spent."""
        try:
            return await self._wait(need, last_spent)
        except Refused as refused:
            if need.may_have_begun:
                raise wording.after_earlier_parts(refused) from None
            raise

    async def _wait(self, need: Need, last_spent: bytes) -> LegResult | None:
        requests = self._page.decisions.requests
        found = await self._ask(need, last_spent)
        with self._waiters.joined(need.slot, self), self._request.transport.watching_for_hang_up():
            while found.approval.state == "pending" and found.approval.stands(requests.now()) and self._has_time():
                await self._show_life(found)
                await asyncio.sleep(min(_POLL, self._time_left()))
                found = await requests.get(found.id) or await self._ask(need, last_spent)
            if found.approval.state == "approved" and not self._waiters.is_latest(need.slot, self):
                await asyncio.sleep(2 * _POLL)
        if found.approval.state == "denied":
            return self._reply("declined", await wording.denied(requests, found.approval, need.may_have_begun))
        is_decided = found.approval.state != "pending"  # One that another call has spent sends this one back, too.
        if is_decided and not self._request.transport.has_hung_up():
            if next(self._yeses) >= LOOKS:
                raise Refused("store_unavailable")
            return None
        earlier = await wording.about_the_earlier_run(requests, found.approval)
        directions = await self._page.directions(found.id)
        return self._reply("awaiting_approval", wording.awaiting(need.may_have_begun, earlier, directions))

    async def _ask(self, need: Need, last_spent: bytes) -> Found:
        page, requests, config = self._page, self._page.decisions.requests, self._request.config
        new = need.new_approval(page, page.server_name(config), requests.now())
        found, is_new = await requests.request(need.slot, new, last_spent)
        if is_new and config.audit:
            await Audit(config.audit, found.id, self._request.call).tell(kind="request", text=need.text)
        if found.approval.state == "pending":
            await requests.index.add(found.id, found.approval)  # Again, in case its first worker died.
            await self._notify(found)
            await page.call_waits(found.id)
        return found

    async def _notify(self, found: Found) -> None:
        """One worker wins the right to, for a lease."""
        ledger, requests, due = self._request.config.ledger, self._page.decisions.requests, found.approval.notify_at
        if not (ledger and self._page.notify) or due is None or requests.now() < due:
            return
        if await requests.change(found, notify_at=requests.now() + milliseconds(ledger.lease)):
            await asyncio.wait([ledger.background.start(self._tell_approvers(found))], timeout=_NOTIFY_PATIENCE)

    async def _tell_approvers(self, found: Found) -> None:
        assert self._page.notify
        due = None
        try:
            await off_loop(partial(self._page.notify, await self._page.described(found)))
        except Exception as error:
            log.error("Notifying the approvers raised %s. The next call tries again.", type(error).__name__)
            due = 0
        await self._page.decisions.requests.try_to_update(found.id, lambda _: {"notify_at": due})

    async def _show_life(self, found: Found) -> None:
        beats, rest = divmod(next(self._polls), _POLLS_PER_BEAT)
        if rest:
            return
        await self._page.call_waits(found.id)
        if isinstance(token := self._request.call.meta.get("progressToken"), str | int):
            progress = {"progressToken": token, "progress": beats * _PROGRESS_STEP, "message": wording.PROGRESS}
            await self._request.transport.notify("notifications/progress", progress)

    def _time_left(self) -> float:
        return self._deadline - asyncio.get_running_loop().time()

    def _has_time(self) -> bool:
        return self._time_left() > 0 and not self._request.transport.has_hung_up()

    def _reply(self, reason: str, text: str) -> LegResult:
        return LegResult(outcomes.failure(self._request.call, text, reason=reason), Effect.NOT_REACHED)
