"""The record of the latest call with a binding. It is claimed and renewed like a flow's, and holds no question."""

import asyncio
from collections.abc import Callable
from typing import Any

from ..core.ledger.claims import Claim
from ..core.ledger.endings import encode_reply
from ..core.ledger.ledger import LOOKS, Ledger
from ..core.ledger.moves import LegResult
from ..core.ledger.records import Record, StoredRecord
from ..core.protocol import Effect, Json, Refused, Value, jsontext, outcomes, replace
from ..core.request import Proceed
from ..core.tokens import Binding, digest, milliseconds, pack

WindowRecord = Record
"""Its `expires` is when the latest call ended."""


class PreviousCall(Value, frozen=True):
    """What became of the latest call. `version` is empty if there was none."""

    version: bytes = b""
    seconds_ago: float = float("inf")
    succeeded: bool = False
    content: tuple[Any, ...] = ()
    became_task: bool = False
    is_unfinished: bool = False
    """Whether it acted, and then asked a question."""
    flow: bytes = b""

    def is_of(self, seed: bytes | None) -> bool:
        return seed is not None and self.flow == _flow_digest(seed)


class Window:
    def __init__(self, ledger: Ledger, binding: Binding, seconds: float, seed: bytes, *, keeps_content: bool) -> None:
        """As the flow with this `seed` sees it."""
        self._flow = _flow_digest(seed)
        self._ledger, self._seconds, self._keeps_content = ledger, seconds, keeps_content
        self._id = digest("repeat window", pack(binding).hex())
        # It outlives the window by as long as a question does, whose yes must find what ran meanwhile.
        retain = seconds + ledger.ttl
        self._running = WindowRecord(
            "running", binding, retain, lease=ledger.lease, is_window=True, last_flow=self._flow
        )

    async def look(self, *, wait: bool = True) -> PreviousCall:
        seen = await self._ledger.records.read(self._id)
        return self._previous(await self._at_rest(seen, self._deadline()) if wait else seen)

    async def claim(self, may_follow: Callable[[PreviousCall], bool]) -> Claim | PreviousCall:
        """Wait for a call that is running, and take its place if `may_follow` says so."""
        seen, deadline = None, self._deadline()
        for _ in range(LOOKS):
            seen = await self._at_rest(seen, deadline)
            if seen and not may_follow(previous := self._previous(seen)):
                return previous
            claim = self._ledger.new_claim(self._id, seen and self._as_ended(seen), self._running)
            if (found := await claim.acquire(despite_doubt=True)) is True:
                return claim
            seen = found
        raise Refused("in_progress")

    async def claim_again(self, saw: bytes | None) -> Claim | PreviousCall:
        """For a later leg. Its flow gives way if another has made the same call since the version that it `saw`."""

        def may_follow(previous: PreviousCall) -> bool:
            is_known = saw in (None, previous.version) or previous.flow == self._flow
            return is_known or self.has_passed(previous)

        return await self.claim(may_follow)

    async def hold(self, claim: Claim, run: Proceed, *, has_answers: bool) -> LegResult:
        """Unlike a flow's leg, this one can be cancelled: the user may mean it."""

        def last_record(result: LegResult | None) -> WindowRecord | None:
            if result and not _may_have_acted(result, has_answers=has_answers):
                return None
            return replace(self._running, phase="ended", lease=0, expires=self._ledger.now(), reply=self._kept(result))

        result, version = await self._ledger.run_under(claim, run, last_record)
        self._ledger.records.let_shrink(self._id, _without_content)
        if not result.continuation:
            return result
        return replace(result, continuation=replace(result.continuation, saw=version))

    def has_passed(self, previous: PreviousCall) -> bool:
        return previous.seconds_ago >= self._seconds

    def _kept(self, result: LegResult | None) -> bytes | None:
        """What a repeat is told of this call."""
        if not (result and result.reply and "result" in result.reply):
            return None
        if result.continuation:
            return jsontext.dumps({"result": {"isError": True, "unfinished": True}})
        reply = result.reply["result"]
        kept = {"isError": bool(reply.get("isError")), "task": outcomes.is_task(result.reply) or "task" in reply}
        if self._keeps_content and isinstance(reply.get("content"), list):
            return encode_reply({"result": {**kept, "content": reply["content"]}}) or encode_reply({"result": kept})
        return encode_reply({"result": kept})

    def _deadline(self) -> float:
        return asyncio.get_running_loop().time() + self._ledger.wait

    async def _at_rest(self, seen: StoredRecord | None, deadline: float) -> StoredRecord | None:
        while seen and seen.alive:
            seen = await self._ledger.waiting.change(self._id, seen, deadline)
        return seen

    def _as_ended(self, seen: StoredRecord) -> StoredRecord:
        """A dead call ended with its lease. `expires` holds the time of the end."""
        record = seen.record or replace(self._running, lease=0)
        if record.phase != "ended":
            ended_at = milliseconds(self._ledger.clock() - max(0, seen.age - record.lease))
            record = replace(record, phase="ended", expires=ended_at)
        return replace(seen, record=record)

    def _previous(self, seen: StoredRecord | None) -> PreviousCall:
        if seen is None:
            return PreviousCall()
        record = self._as_ended(seen).record
        assert record
        result: Json = jsontext.loads(record.reply)["result"] if record.reply else {"isError": True}
        content = tuple(result.get("content", ())) if self._keeps_content else ()
        return PreviousCall(
            seen.version,
            max(0, self._ledger.clock() - record.expires / 1000),
            not result["isError"],
            content,
            bool(result.get("task")),
            bool(result.get("unfinished")),
            record.last_flow,
        )


def _flow_digest(seed: bytes) -> bytes:
    return digest("repeat window", seed.hex())[:16]


def _without_content(record: WindowRecord) -> WindowRecord:
    """The window holds without the earlier reply, which is only a courtesy."""
    if record.reply is None:
        return record
    kept = jsontext.loads(record.reply)
    kept["result"].pop("content", None)
    return replace(record, reply=encode_reply(kept))


def _may_have_acted(result: LegResult, *, has_answers: bool) -> bool:
    """A hand-written handler is trusted to do nothing before its first question, and only before that one."""
    if result.continuation and result.effect is Effect.UNKNOWN:
        return has_answers
    return result.effect > Effect.NONE
