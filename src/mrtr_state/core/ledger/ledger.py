"""Carries out the moves of `moves.py` on the store: enter, hold, and close."""

import asyncio
import contextlib
import json
import os
from collections.abc import Awaitable, Callable
from hmac import compare_digest
from typing import Literal

from msgspec.structs import replace

from ..protocol import Closed, Effect, InvalidState, Json, Refused, jsontext, outcomes
from ..telemetry import log
from ..tokens import TICKET_BYTES, Binding, Clock, Continuation, Issuer, Pointer, Token, milliseconds
from .background import Background, Waiting
from .claims import Claim, LegStart
from .endings import (
    answer_in_doubt,
    last_record,
    leaves_answers,
    refuse_if_reply_may_mislead,
    summary_of,
    try_to_finish,
)
from .moves import Attempt, Close, LegResult, Move, close, decide, may_go_on, standing
from .rate import Rate
from .records import AssumedRecord, Known, Record, RecordInfo, Records, StoredRecord, open_version

_SPENT_TICKETS = 32  # An older opaque token is invalid, not `already_answered`.
LOOKS = 100  # Each follows another request's write or poll. Past them, the answer is `in_progress`.
_DOUBTS = {"unreadable": "it is unreadable", "dead": "its leg stopped without a reply"}


Work = Callable[[LegStart], Awaitable[LegResult]]
OnEnd = Callable[[LegResult], Awaitable[None]]
"""Hears how a leg ended, also if its caller has left."""
LastRecord = Callable[[LegResult | None], Record | None]
"""What to write when work has ended, or has been cancelled. `None` gives the claim back."""


def unknown(flow: bytes, cause: str, detail: str = "") -> Refused:
    """Every `outcome_unknown` of a record names it."""
    log.warning("The outcome of record %s is unknown: %s.", flow.hex(), cause)
    return Refused("outcome_unknown", f"{detail} {known_as(flow)}".lstrip())


def known_as(flow: bytes) -> str:
    return f"The server's operator knows it as record {flow.hex()}."


def progress(record: Record | None) -> str:
    """For the caller, and not for the log: a step's key may be made of arguments."""
    if not (record and (checkpoint := record.checkpoint)):
        return ""
    doubt = "" if checkpoint.doubt is None else f" Step in doubt: {checkpoint.doubt!r}."
    if checkpoint.earlier_doubts:
        doubt = f" Steps in doubt: {', '.join(map(repr, (*checkpoint.earlier_doubts, checkpoint.doubt)))}."
    earlier = f"{checkpoint.unnamed} earlier ones, then " if checkpoint.unnamed else ""
    return f"Steps that finished: {earlier}{', '.join(map(repr, checkpoint.finished)) or 'none'}.{doubt}"


class Ledger:
    def __init__(
        self, records: Records, issuer: Issuer, clock: Clock, ttl: float, lease: float, wait: float, rate: Rate | None
    ) -> None:
        self.records, self.background, self._rate = records, Background(), rate
        self.waiting = Waiting(records, self.background)
        self._issuer, self.clock, self.ttl, self.lease, self.wait = issuer, clock, ttl, lease, wait

    async def resolve(self, token: Token | Pointer, binding: Binding) -> tuple[Token, Known]:
        """The whole token, and what is known of its record without another trip."""
        if isinstance(token, Token):
            return token, None if self._expired(token) else AssumedRecord.of(token)
        seen = await self.records.read(token.flow)
        if seen is None:
            raise InvalidState("no record")
        if seen.record is None:
            raise unknown(token.flow, _DOUBTS["unreadable"])
        if not any(compare_digest(token.ticket, issued) for issued in (seen.record.ticket, *seen.record.spent)):
            raise InvalidState("altered")
        seen.record.binding.verify(binding)
        return seen.record.token(*token), seen

    async def run(self, attempt: Attempt, work: Work, on_end: OnEnd | None = None) -> LegResult:
        """Do `work` if this attempt wins the claim, else repeat the winner's reply. A cancellation stops neither."""
        ended = asyncio.get_running_loop().create_future()

        def overdue() -> None:
            if not ended.done():
                ended.set_exception(unknown(attempt.flow, "its leg is past its time", "It is still running."))

        return await self.background.run_detached(self.run_here(attempt, work, overdue, on_end), ended)

    async def begin(
        self, flow: bytes, binding: Binding, about: RecordInfo, continuation: Continuation, reply: Json
    ) -> Json:
        """Record the first question of a flow without a key, and return it with its token."""
        if self._rate and not self._rate.take(binding.principal) and continuation.effect is not Effect.STARTED:
            raise Refused("rate_limited")
        record = Record(
            "open",
            binding,
            0,
            os.urandom(TICKET_BYTES),
            continuation=continuation,
            about=replace(about, began=self.now()),
        )
        record, reply = self._with_token(flow, record, reply)
        with contextlib.suppress(Refused):
            if await self.records.swap(flow, None, open_version(record.ticket), record) is True:
                return reply
        if continuation.effect is Effect.STARTED:
            raise Refused("outcome_unknown", "It began, and could not be recorded.")
        raise Refused("store_unavailable")

    async def run_here(
        self, attempt: Attempt, work: Work, overdue: Callable[[], None] | None = None, on_end: OnEnd | None = None
    ) -> LegResult:
        """In the caller's own task, where a cancellation is a crash. Without `overdue` there is no limit of time."""
        start = await self._enter(attempt)
        if isinstance(start, LegStart):
            assert start.claim
            try:
                result = await start.claim.hold(lambda: work(start), overdue)
            except Exception as error:
                result = LegResult(
                    None if isinstance(error, Refused) else outcomes.crash(), Effect.UNKNOWN, error=error
                )
            try:
                result = await self._close(start, result)
            except Refused as refused:
                result = LegResult(None, result.effect, error=refused)
        else:
            result = LegResult(start, Effect.UNKNOWN, replayed=True)
        if on_end:
            await on_end(result)
        return result

    def new_claim(self, flow: bytes, before: Known, record: Record) -> Claim:
        return Claim(self.records, self.background, self.ttl, flow, before, record)

    async def run_under(
        self, claim: Claim, work: Callable[[], Awaitable[LegResult]], record_for: LastRecord
    ) -> tuple[LegResult, bytes]:
        """Do `work` under an extension's own claim, and end that. Also returns the version that this leaves."""
        result = None
        try:
            result = await claim.hold(work, None)
        finally:
            record = record_for(result)
            version, record = (os.urandom(16), record) if record else claim.restored()
            closing = self.background.start(try_to_finish(claim, version, record))
        await asyncio.shield(closing)
        return result, version if record else b""

    async def _enter(self, attempt: Attempt) -> LegStart | Json:
        """Win the claim, or return the reply to repeat. A swap that fails brings back what is really there."""
        flow, known = attempt.flow, attempt.known
        if known is None and attempt.token:
            known = await self.records.read(flow)
        deadline = asyncio.get_running_loop().time() + self.wait
        for _ in range(LOOKS):
            move = decide(attempt, known, self.now())
            match move, known:
                case Move.CLAIM | Move.TAKE_OVER, _:
                    start = self._start(attempt, known, taken_over=move is Move.TAKE_OVER)
                    if (found := await self._acquire(start, attempt, known)) is True:
                        return start
                case Move.REISSUE, StoredRecord(version, Record() as record):
                    record, reply = self._with_token(flow, record, _open_question(record))
                    if (found := await self.records.swap(flow, version, version, record, claim=True)) is True:
                        return reply
                case Move.WAIT, StoredRecord() as seen:
                    found = await self.waiting.change(flow, seen, deadline)
                case Move.REPLAY, StoredRecord(_, Record(reply=bytes(kept))):
                    return dict(jsontext.loads(kept))
                case _:
                    raise _refusal(move, flow, known, expired=self._expired(attempt.token))
            known = found
        raise Refused("in_progress")

    async def _acquire(self, start: LegStart, attempt: Attempt, known: Known) -> Literal[True] | StoredRecord | None:
        assert start.claim
        if not (self._rate and attempt.limited) or start.dead:
            try:
                return await start.claim.acquire()
            except Refused:
                if leaves_answers(start):
                    raise answer_in_doubt() from None
                raise
        if not self._rate.take(attempt.binding.principal):
            if known is None and (seen := await self.records.read(attempt.flow)):  # A retry is no new flow.
                return seen
            raise Refused("rate_limited")
        if (found := await start.claim.acquire()) is not True:
            self._rate.give_back(attempt.binding.principal)
        return found

    def _start(self, attempt: Attempt, known: Known, *, taken_over: bool) -> LegStart:
        before = known.record if known else None
        if before and taken_over:
            return self._take_over(attempt.flow, known, before)
        record = Record(
            "running",
            attempt.binding,
            attempt.retain,
            answered=attempt.answered,
            lease=self.lease,
            resumes=attempt.resumes,
        )
        if before and attempt.token:
            asked = before.continuation or attempt.token.continuation  # An opaque token knows only what it once read.
            assert asked
            continuation, spent = asked, (*before.spent, attempt.token.ticket)[-_SPENT_TICKETS:]
            record = replace(record, expires=attempt.token.expires, spent=spent)
        else:
            continuation = Continuation.new()
        if attempt.about:
            acted = attempt.about.acted or continuation.begun
            about = replace(attempt.about, began=continuation.began or self.now(), acted=acted)
            record = replace(record, about=about)
        if attempt.may_rerun or attempt.resumes:
            record = replace(record, continuation=continuation, answers=json.dumps(attempt.answers).encode())
        return LegStart(continuation, attempt.answers, self.new_claim(attempt.flow, known, record))

    def _take_over(self, flow: bytes, known: Known, dead: Record) -> LegStart:
        """It goes on from the dead leg's checkpoint, or from that leg's start, whichever request found it dead."""
        record = replace(dead, lease=self.lease)
        if checkpoint := dead.checkpoint:
            if checkpoint.ruling and not dead.resumes:  # It was for one run of the code outside the steps.
                record = replace(record, checkpoint=replace(checkpoint, ruling=None, repeatable=False))
            elif checkpoint.ruling and checkpoint.ruling.is_of_a_queue:  # It was for one try of the step.
                record = replace(record, checkpoint=replace(checkpoint, ruling=None))
            continuation, answers = Continuation(checkpoint.seed, checkpoint.state, undos=checkpoint.undos), None
        else:
            assert dead.answers and dead.continuation
            continuation, answers = dead.continuation, json.loads(dead.answers)
        return LegStart(continuation.after(Effect.STARTED), answers, self.new_claim(flow, known, record), dead)

    async def _close(self, start: LegStart, result: LegResult) -> LegResult:
        """End a flow's claim in the way that `close` decides."""
        claim = start.claim
        assert claim
        how, effect = close(result, start.continuation.effect, blind=start.is_blind)
        if how is Close.ASK:
            assert result.continuation and result.reply
            return LegResult(await self._ask(claim, result.continuation.after(effect), result.reply), effect)
        record = last_record(claim, how, result)
        last_write = claim.restored() if how is Close.GIVE_BACK else (os.urandom(16), record)
        if not await try_to_finish(claim, *last_write):
            refuse_if_reply_may_mislead(start, how, result, record)
        if how is Close.ABANDON:
            raise self._abandoned(claim.flow, record, result)
        return replace(result, effect=result.effect if how is Close.GIVE_BACK else effect, untouched=False)

    def _abandoned(self, flow: bytes, record: Record, result: LegResult) -> Refused:
        error = result.error
        if not isinstance(error, Refused):
            return unknown(flow, "its leg crashed, and that leg's answers no longer hold", progress(record))
        if error.reason == "in_progress" and may_go_on(record, self.now()):
            return error
        return unknown(flow, _DOUBTS["dead"], f"{error.detail} {progress(record)}".strip())

    async def _ask(self, claim: Claim, continuation: Continuation, reply: Json) -> Json:
        """A question goes out only once it is recorded."""
        ticket = os.urandom(TICKET_BYTES)
        record = replace(claim.record, phase="open", ticket=ticket, continuation=continuation, lease=0, answers=None)
        record = replace(record, checkpoint=summary_of(claim.latest()), is_stuck=continuation.has_doubt)
        record, reply = self._with_token(claim.flow, record, reply)
        try:
            if await claim.finish(open_version(ticket), record):
                return reply
        except Refused:
            raise Refused("in_progress") from None
        raise Refused("in_progress") if record.resumes else unknown(claim.flow, "its worker lost the claim")

    def _with_token(self, flow: bytes, record: Record, reply: Json) -> tuple[Record, Json]:
        assert record.continuation
        continuation = replace(record.continuation, began=record.about.began if record.about else 0)
        record = replace(record, expires=milliseconds(self.clock() + self.ttl), continuation=continuation)
        reply = outcomes.with_state(reply, self._issuer.issue(record.token(flow, record.ticket)))
        # The record keeps only what a later request can need.
        kept = jsontext.dumps(reply) if record.retain or record.spent else None
        needed = record.retain or self._issuer.points_to(continuation)
        return replace(record, reply=kept, continuation=continuation if needed else None), reply

    def now(self) -> int:
        return milliseconds(self.clock())

    def _expired(self, token: Token | None) -> bool:
        return token is not None and token.has_expired(self.now())


def _refusal(move: Move, flow: bytes, known: Known, *, expired: bool) -> Exception:
    if move is Move.INVALID:
        return InvalidState("expired" if expired else "no record")
    if move is Move.UNKNOWN:
        sound = isinstance(known, StoredRecord) and not known.doubtful
        cause = _DOUBTS.get(standing(known), "the store may have rolled it back")
        return unknown(flow, cause, progress(known.record) if known and sound else "")
    if move is Move.REPLAY and standing(known).startswith("freed"):
        return Refused("declined", "It had no effect, and its reply could not be kept.")
    if move is Move.REPLAY:
        return Closed() if known and known.record and known.record.closure else Refused("already_done")
    return Refused("key_conflict" if move is Move.CONFLICT else "already_answered")


def _open_question(record: Record) -> Json:
    if reply := record.kept_reply():
        return reply
    # A claim that was given back restored the record from its token, which holds only the questions.
    assert record.continuation
    questions, kept = jsontext.loads(record.continuation.questions), jsontext.loads(record.continuation.kept)
    return outcomes.question({key: request for key, request in questions.items() if key not in kept})
