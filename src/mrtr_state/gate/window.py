"""The record of the latest call with a binding. It is claimed and renewed like a flow's, and holds no question."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import Any

from ..ledger.claims import Claim
from ..ledger.ledger import LOOKS, Ledger
from ..ledger.moves import Ending
from ..ledger.records import Record, Seen
from ..protocol import Effect, Json, Refused, Value, jsontext, limits, outcomes, replace
from ..tokens import Binding, digest, milliseconds, pack


class Earlier(Value, frozen=True):
    """What became of the latest call. `version` is empty if there was none."""

    version: bytes = b""
    seconds_ago: float = float("inf")
    succeeded: bool = False
    content: tuple[Any, ...] = ()
    became_task: bool = False


class Window:
    def __init__(self, ledger: Ledger, binding: Binding, seconds: float, *, keeps_content: bool) -> None:
        self._ledger, self.seconds, self._keeps_content = ledger, seconds, keeps_content
        self._id = digest("repeat window", pack(binding).hex())
        # It outlives the window by as long as a question does, whose yes must find what ran meanwhile.
        self._running = Record("running", binding, seconds + ledger.ttl, lease=ledger.lease, is_window=True)

    async def look(self, *, wait: bool = True) -> Earlier:
        seen = await self._ledger.records.read(self._id)
        return self._earlier(await self._at_rest(seen, self._deadline()) if wait else seen)

    async def claim(self, may_follow: Callable[[Earlier], bool]) -> Claim | Earlier:
        """Wait for a call that is running, and take its place if `may_follow` says so."""
        seen, deadline = None, self._deadline()
        for _ in range(LOOKS):
            seen = await self._at_rest(seen, deadline)
            if seen and not may_follow(earlier := self._earlier(seen)):
                return earlier
            claim = Claim(self._ledger.keeper, self._id, seen and self._as_ended(seen), self._running)
            if (found := await claim.stake(despite_doubt=True)) is True:
                return claim
            seen = found
        raise Refused("in_progress")

    async def claim_again(self, saw: bytes | None) -> Claim | Earlier:
        """For a later leg. Its flow gives way if the same call has ended since its last one."""
        return await self.claim(lambda each: saw in (None, each.version) or each.seconds_ago >= self.seconds)

    async def hold(self, claim: Claim, run: Callable[[], Awaitable[Ending]]) -> Ending:
        """Unlike a flow's leg, this one can be cancelled: the user may mean it."""
        ending = None
        try:
            ending = await claim.hold(run, None)
            if not ending.continuation:
                return ending
            saw = claim.before.version if claim.before else b""
            return replace(ending, continuation=replace(ending.continuation, saw=saw))
        finally:
            closing = self._ledger.background.start(self._close(claim, ending))
            if ending:
                await asyncio.shield(closing)

    async def _close(self, claim: Claim, ending: Ending | None) -> None:
        ended = replace(self._running, phase="ended", lease=0, expires=milliseconds(self._ledger.clock()))
        with contextlib.suppress(Refused):  # The reply is true whether or not it gets recorded.
            if ending and (ending.continuation or ending.effect <= Effect.NONE):
                await claim.finish(*claim.restored())
            else:
                await claim.finish(os.urandom(16), replace(ended, reply=self._kept(ending)))

    def _kept(self, ending: Ending | None) -> bytes | None:
        if not (ending and ending.reply and "result" in ending.reply):
            return None
        result = ending.reply["result"]
        kept = {"isError": bool(result.get("isError")), "task": outcomes.is_task(ending.reply) or "task" in result}
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            if self._keeps_content and isinstance(content := result.get("content"), list):
                whole = jsontext.dumps({"result": {**kept, "content": content}})
                if len(whole) <= limits.REPLY_BYTES:
                    return whole
        return jsontext.dumps({"result": kept})

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._ledger.wait

    async def _at_rest(self, seen: Seen | None, deadline: float) -> Seen | None:
        while seen and seen.alive:
            seen = await self._ledger.waiting.change(self._id, seen, deadline)
        return seen

    def _as_ended(self, seen: Seen) -> Seen:
        """A dead call ended with its lease. `expires` holds the time of the end."""
        record = seen.record or replace(self._running, lease=0)
        if record.phase != "ended":
            ended_at = milliseconds(self._ledger.clock() - max(0, seen.age - record.lease))
            record = replace(record, phase="ended", expires=ended_at)
        return replace(seen, record=record)

    def _earlier(self, seen: Seen | None) -> Earlier:
        if seen is None:
            return Earlier()
        record = self._as_ended(seen).record
        assert record
        result: Json = jsontext.loads(record.reply)["result"] if record.reply else {"isError": True}
        content = tuple(result.get("content", ())) if self._keeps_content else ()
        return Earlier(
            seen.version,
            max(0, self._ledger.clock() - record.expires / 1000),
            not result["isError"],
            content,
            bool(result.get("task")),
        )
