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
    is_unfinished: bool = False
    """Whether it acted, and then asked a question."""
    flow: bytes = b""


class Window:
    def __init__(self, ledger: Ledger, binding: Binding, seconds: float, seed: bytes, *, keeps_content: bool) -> None:
        """As the flow with this `seed` sees it."""
        self._flow = digest("repeat window", seed.hex())[:16]
        self._ledger, self.seconds, self._keeps_content = ledger, seconds, keeps_content
        self._id = digest("repeat window", pack(binding).hex())
        # It outlives the window by as long as a question does, whose yes must find what ran meanwhile.
        retain = seconds + ledger.ttl
        self._running = Record("running", binding, retain, lease=ledger.lease, is_window=True, last_flow=self._flow)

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
        """For a later leg. Its flow gives way if another has made the same call since the version that it `saw`."""

        def may_follow(earlier: Earlier) -> bool:
            is_known = saw in (None, earlier.version) or earlier.flow == self._flow
            return is_known or earlier.seconds_ago >= self.seconds

        return await self.claim(may_follow)

    async def hold(self, claim: Claim, run: Callable[[], Awaitable[Ending]], *, has_answers: bool = False) -> Ending:
        """Unlike a flow's leg, this one can be cancelled: the user may mean it."""
        ending, version, counts = None, os.urandom(16), True
        try:
            ending = await claim.hold(run, None)
            counts = _may_have_acted(ending, has_answers=has_answers)
            if not ending.continuation:
                return ending
            before = claim.before.version if claim.before else b""
            return replace(ending, continuation=replace(ending.continuation, saw=version if counts else before))
        finally:
            last_write = (version, self._ended(ending)) if counts else claim.restored()
            closing = self._ledger.background.start(self._close(claim, *last_write))
            if ending:
                await asyncio.shield(closing)

    async def _close(self, claim: Claim, version: bytes, record: Record | None) -> None:
        with contextlib.suppress(Refused):  # The reply is true whether or not it gets recorded.
            await claim.finish(version, record)

    def _ended(self, ending: Ending | None) -> Record:
        now = milliseconds(self._ledger.clock())
        return replace(self._running, phase="ended", lease=0, expires=now, reply=self._kept(ending))

    def _kept(self, ending: Ending | None) -> bytes | None:
        if not (ending and ending.reply and "result" in ending.reply):
            return None
        if ending.continuation:
            return jsontext.dumps({"result": {"isError": True, "unfinished": True}})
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
            bool(result.get("unfinished")),
            record.last_flow,
        )


def _may_have_acted(ending: Ending, *, has_answers: bool) -> bool:
    """A hand-written handler is trusted to do nothing before its first question, and only before that one."""
    if ending.continuation and ending.effect is Effect.UNSEEN:
        return has_answers
    return ending.effect > Effect.NONE
