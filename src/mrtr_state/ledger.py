"""The state machine of a flow's record. `decide` is this table, and `Ledger.enter` carries it out.

| record                  | a leg with a token                        | a first leg with a key         |
| ----------------------- | ----------------------------------------- | ------------------------------ |
| none                    | invalid token                             | claim                          |
| open                    | its ticket: claim. A resend: replay       | the open question again        |
| running, lease alive    | a resend: wait                            | wait                           |
| running, lease dead     | a resend: outcome_unknown, or take over   | outcome_unknown, or take over  |
| ended                   | a resend: replay                          | replay                         |
| freed                   | a resend: replay                          | claim                          |
| unreadable              | outcome_unknown                           | outcome_unknown                |

A resend has the ticket and the answers of the latest leg. Any other token gets `already_answered`, and a key with
other arguments gets `key_conflict`. An expired token never claims. Nothing claims a doubtful record.

A record lists what was issued, not what was spent. So a store that loses it refuses its token, and cannot revive it.
"""

import asyncio
import contextlib
import json
import os
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal

from msgspec.structs import replace

from . import jsontext, outcomes
from .claims import Claim, Keeper
from .continuations import FLOW_BYTES, TICKET_BYTES, Continuations, Token
from .errors import InvalidState, Refused
from .jsontext import Json
from .records import Continuation, Record, Records, Seen, open_version
from .tasks import Tasks
from .telemetry import log
from .tokens import Binding, expiry, has_passed

_SPENT_TICKETS = 32  # An older opaque token is invalid, not `already_answered`.
_LOOKS = 100  # Each follows another request's write or poll. Past them, the answer is `in_progress`.


@dataclass(frozen=True, slots=True, repr=False)
class Attempt:
    """A verified and authorized leg. Without a token, it is the first leg of a keyed flow."""

    flow: bytes
    binding: Binding
    retain: float
    may_rerun: bool
    token: Token | None = None
    answers: Any = None
    answered: bytes = b""
    """The digest of `answers`."""


class Move(Enum):
    CLAIM = auto()
    TAKE_OVER = auto()
    ASK_AGAIN = auto()
    REPLAY = auto()
    WAIT = auto()


def decide(attempt: Attempt, seen: Seen | None) -> Move:
    token = attempt.token
    expired = token is not None and has_passed(token.expires)
    if seen is None:
        if token:
            raise InvalidState("expired" if expired else "no record")
        return Move.CLAIM
    record = seen.record
    if record is None:
        raise unknown(attempt.flow, "it is unreadable")

    claims = record.ticket == token.ticket if token else record.phase == "freed"
    if seen.doubtful and (claims or record.phase == "open"):
        raise unknown(attempt.flow, "the store may have rolled it back")
    if token is None:
        if not claims and record.binding != attempt.binding:
            raise Refused("key_conflict")
    elif (record.spent[-1:], record.answered) != ((token.ticket,), attempt.answered):
        if expired:
            raise InvalidState("expired")
        if not claims:
            raise Refused("already_answered")
    if claims:
        return Move.CLAIM

    if record.phase != "running":
        return Move.ASK_AGAIN if record.phase == "open" and token is None else Move.REPLAY
    if seen.alive:
        return Move.WAIT
    if attempt.may_rerun and record.answers is not None and not expired and not seen.doubtful:
        return Move.TAKE_OVER
    raise unknown(attempt.flow, "its leg stopped without a reply")


def unknown(flow: bytes, cause: str) -> Refused:
    log.warning("The outcome of record %s is unknown: %s.", flow.hex(), cause)
    return Refused("outcome_unknown", f"The server's operator knows it as record {flow.hex()}.")


class Ledger:
    def __init__(self, records: Records, tokens: Continuations, *, ttl: float, lease: float, wait: float) -> None:
        self.records = records
        self.tasks = Tasks()
        self._tokens = tokens
        self._keeper = Keeper(records, self.tasks, ttl)
        self._ttl, self._lease, self._wait = ttl, lease, wait
        self._polls: dict[tuple[asyncio.AbstractEventLoop, bytes, bytes], asyncio.Task[Seen | None]] = {}

    async def enter(self, attempt: Attempt, seen: Seen | None) -> Claim | Json:
        """Win the right to run the leg, or return the reply to repeat. Call it from a task that is not cancelled.

        `seen` is a belief about the record. A wrong one only fails its swap, which brings back the truth.
        """
        if seen is None and attempt.token:
            seen = await self.records.read(attempt.flow)
        deadline = asyncio.get_running_loop().time() + self._wait
        for _ in range(_LOOKS):
            move = decide(attempt, seen)
            found: Literal[True] | Seen | None
            if move in (Move.CLAIM, Move.TAKE_OVER):
                claim = self._claim(attempt, seen, take_over=move is Move.TAKE_OVER)
                if (found := await claim.stake()) is True:
                    return claim
                seen = found
                continue
            assert seen and seen.record
            if move is Move.ASK_AGAIN:
                record, reply = self._ask_again(attempt.flow, seen.record)
                found = await self.records.swap(attempt.flow, seen.version, seen.version, record, claim=True)
                if found is True:
                    return reply
            elif move is Move.WAIT:
                found = await self._next(attempt.flow, seen, deadline)
            elif seen.record.reply is None:
                raise Refused("already_done")
            else:
                return dict(jsontext.loads(seen.record.reply))
            seen = found
        raise Refused("in_progress")

    async def begin(self, binding: Binding, continuation: Continuation, reply: Json) -> Json:
        """Record the first question of a flow without a key, and return it with its token."""
        flow = os.urandom(FLOW_BYTES)
        record = Record("open", binding, 0, os.urandom(TICKET_BYTES), continuation=continuation)
        record, reply = self._with_token(flow, record, reply)
        if await self.records.swap(flow, None, open_version(record.ticket), record) is not True:
            raise Refused("store_unavailable")
        return reply

    async def ask(self, claim: Claim, continuation: Continuation, reply: Json) -> Json:
        """End a claimed leg in a question, which goes out only once it is recorded."""
        ticket = os.urandom(TICKET_BYTES)
        record = replace(claim.record, phase="open", ticket=ticket, continuation=continuation, lease=0, answers=None)
        record, reply = self._with_token(claim.flow, record, reply)
        try:
            if await claim.finish(open_version(ticket), record):
                return reply
        except Refused:
            raise Refused("in_progress") from None
        raise unknown(claim.flow, "its worker lost the claim")

    def _claim(self, attempt: Attempt, seen: Seen | None, *, take_over: bool) -> Claim:
        before = seen.record if seen else None
        record = Record("running", attempt.binding, attempt.retain, lease=self._lease)
        continuation, answers = None, attempt.answers
        if before and take_over:  # It runs what the dead worker ran, whichever request found it dead.
            assert before.answers
            record = replace(before, lease=self._lease)
            continuation, answers = before.continuation, json.loads(before.answers)
        elif before and attempt.token:
            continuation = attempt.token.continuation
            spent = (*before.spent, attempt.token.ticket)[-_SPENT_TICKETS:]
            record = replace(record, expires=attempt.token.expires, spent=spent, answered=attempt.answered)
        continuation = continuation or Continuation(os.urandom(16))
        if attempt.may_rerun:
            record = replace(record, continuation=continuation, answers=json.dumps(answers).encode())
        return Claim(self._keeper, attempt.flow, seen, record, continuation, answers, take_over)

    def _ask_again(self, flow: bytes, record: Record) -> tuple[Record, Json]:
        if record.reply:
            return self._with_token(flow, record, jsontext.loads(record.reply))
        # A claim that was given back restored the record from its token, which holds only the questions.
        assert record.continuation
        questions, kept = jsontext.loads(record.continuation.questions), jsontext.loads(record.continuation.kept)
        return self._with_token(flow, record, outcomes.question({k: v for k, v in questions.items() if k not in kept}))

    def _with_token(self, flow: bytes, record: Record, reply: Json) -> tuple[Record, Json]:
        record = replace(record, expires=expiry(self._ttl))
        reply = {"result": {**reply["result"], "requestState": self._tokens.issue(flow, record)}}
        # The record keeps only what a later request can need.
        kept_reply = jsontext.dumps(reply) if record.retain or record.spent else None
        continuation = record.continuation if record.retain or self._tokens.opaque else None
        return replace(record, reply=kept_reply, continuation=continuation), reply

    async def _next(self, flow: bytes, seen: Seen, deadline: float) -> Seen | None:
        """The record once its running leg has ended or died, or a poll has. Duplicates in one process share one."""
        loop = asyncio.get_running_loop()
        key = (loop, flow, seen.version)
        if (patience := deadline - loop.time()) > 0:
            if key not in self._polls:
                self._polls[key] = self.tasks.start(self._poll(flow, seen.version, deadline))
                self._polls[key].add_done_callback(lambda _: self._polls.pop(key))
            done, _ = await asyncio.wait([self._polls[key]], timeout=patience)
            with contextlib.suppress(Refused):  # The leg is running, so "nothing ran" would be untrue.
                for poll in done:
                    return poll.result()
        raise Refused("in_progress")

    async def _poll(self, flow: bytes, version: bytes, deadline: float) -> Seen | None:
        pause = 0.004
        while True:
            await asyncio.sleep(pause)
            found = await self.records.read(flow)
            running = found is not None and found.version == version and found.alive
            if not running or asyncio.get_running_loop().time() >= deadline:
                return found
            pause = min(2 * pause, 0.1)
