"""Carries out the moves of `moves.py` on the store: enter, hold, and close."""

import asyncio
import contextlib
import json
import os
from collections.abc import Awaitable, Callable
from hmac import compare_digest
from typing import Any, Literal

from ..protocol import Effect, InvalidState, Json, Refused, Value, jsontext, limits, outcomes, replace
from ..telemetry import log
from ..tokens import TICKET_BYTES, Binding, Clock, Continuation, Issuer, Pointer, Token, milliseconds
from .background import Background
from .claims import Claim, Keeper
from .moves import Attempt, Close, Ending, Move, close, decide, may_go_on, standing
from .rate import Rate
from .records import About, Checkpoint, Known, Presumed, Record, Records, Seen, open_version
from .waiting import Waiting

_SPENT_TICKETS = 32  # An older opaque token is invalid, not `already_answered`.
LOOKS = 100  # Each follows another request's write or poll. Past them, the answer is `in_progress`.
_DOUBTS = {"unreadable": "it is unreadable", "dead": "its leg stopped without a reply"}


class Start(Value, frozen=True):
    """What a leg begins from."""

    continuation: Continuation
    answers: Any = None
    claim: Claim | None = None
    dead: Record | None = None
    """The record of the leg that this one takes over."""


Work = Callable[[Start], Awaitable[Ending]]
Tell = Callable[[Ending], Awaitable[None]]
"""Hears how a leg ended, also if its caller has left."""


def unknown(flow: bytes, cause: str, detail: str = "") -> Refused:
    """Every `outcome_unknown` of a record names it."""
    log.warning("The outcome of record %s is unknown: %s.", flow.hex(), cause)
    return Refused("outcome_unknown", f"{detail} The server's operator knows it as record {flow.hex()}.".lstrip())


def progress(record: Record | None) -> str:
    """For the caller, and not for the log: a step's key may be made of arguments."""
    if not (record and (checkpoint := record.checkpoint)):
        return ""
    doubt = "" if checkpoint.doubt is None else f" Step in doubt: {checkpoint.doubt!r}."
    return f"Steps that finished: {', '.join(map(repr, checkpoint.finished)) or 'none'}.{doubt}"


def answer_in_doubt() -> Refused:
    """In place of `store_unavailable`, which would say that the answer is not acted on."""
    return Refused("in_progress", "The store failed, and may have recorded the answer.")


class Ledger:
    def __init__(
        self, records: Records, issuer: Issuer, clock: Clock, ttl: float, lease: float, wait: float, rate: Rate | None
    ) -> None:
        self.records, self.background, self._rate = records, Background(), rate
        self.keeper, self.waiting = Keeper(records, self.background, ttl), Waiting(records, self.background)
        self._issuer, self.clock, self.ttl, self.lease, self.wait = issuer, clock, ttl, lease, wait

    async def resolve(self, token: Token | Pointer, binding: Binding) -> tuple[Token, Known]:
        """The whole token, and what is known of its record without another trip."""
        if isinstance(token, Token):
            return token, None if self._expired(token) else Presumed.of(token)
        seen = await self.records.read(token.flow)
        if seen is None:
            raise InvalidState("no record")
        if seen.record is None:
            raise unknown(token.flow, _DOUBTS["unreadable"])
        if not any(compare_digest(token.ticket, issued) for issued in (seen.record.ticket, *seen.record.spent)):
            raise InvalidState("altered")
        seen.record.binding.verify(binding)
        return seen.record.token(*token), seen

    async def run(self, attempt: Attempt, work: Work, tell: Tell | None = None) -> Ending:
        """Do `work` if this attempt wins the claim, else repeat the winner's reply. A cancellation stops neither."""
        ended = asyncio.get_running_loop().create_future()

        def overdue() -> None:
            if not ended.done():
                ended.set_exception(unknown(attempt.flow, "its leg is past its time", "It is still running."))

        return await self.background.outlive(self.run_here(attempt, work, overdue, tell), ended)

    async def begin(self, flow: bytes, binding: Binding, about: About, continuation: Continuation, reply: Json) -> Json:
        """Record the first question of a flow without a key, and return it with its token."""
        if self._rate and not self._rate.take(binding.principal) and continuation.effect is not Effect.BEGUN:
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
        if continuation.effect is Effect.BEGUN:
            raise Refused("outcome_unknown", "It began, and could not be recorded.")
        raise Refused("store_unavailable")

    async def run_here(
        self, attempt: Attempt, work: Work, overdue: Callable[[], None] | None = None, tell: Tell | None = None
    ) -> Ending:
        """In the caller's own task, where a cancellation is a crash. Without `overdue` there is no limit of time."""
        start = await self._enter(attempt)
        if isinstance(start, Start):
            assert start.claim
            try:
                ending = await start.claim.hold(lambda: work(start), overdue)
            except Exception as error:
                ending = Ending(None if isinstance(error, Refused) else outcomes.crash(), Effect.UNSEEN, error=error)
            try:
                ending = await self._close(start.claim, start, ending)
            except Refused as refused:
                ending = Ending(None, ending.effect, error=refused)
        else:
            ending = Ending(start, Effect.UNSEEN, replayed=True)
        if tell:
            await tell(ending)
        return ending

    async def _enter(self, attempt: Attempt) -> Start | Json:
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
                    if (found := await self._stake(start, attempt, known)) is True:
                        return start
                case Move.ASK_AGAIN, Seen(version, Record() as record):
                    record, reply = self._with_token(flow, record, _open_question(record))
                    if (found := await self.records.swap(flow, version, version, record, claim=True)) is True:
                        return reply
                case Move.WAIT, Seen() as seen:
                    found = await self.waiting.change(flow, seen, deadline)
                case Move.REPLAY, Seen(_, Record(reply=bytes(kept))):
                    return dict(jsontext.loads(kept))
                case _:
                    raise _refusal(move, flow, known, expired=self._expired(attempt.token))
            known = found
        raise Refused("in_progress")

    async def _stake(self, start: Start, attempt: Attempt, known: Known) -> Literal[True] | Seen | None:
        assert start.claim
        if not (self._rate and attempt.limited) or start.dead:
            try:
                return await start.claim.stake()
            except Refused:
                if _leaves_answers(start):
                    raise answer_in_doubt() from None
                raise
        if not self._rate.take(attempt.binding.principal):
            if known is None and (seen := await self.records.read(attempt.flow)):  # A retry is no new flow.
                return seen
            raise Refused("rate_limited")
        if (found := await start.claim.stake()) is not True:
            self._rate.give_back(attempt.binding.principal)
        return found

    def _start(self, attempt: Attempt, known: Known, *, taken_over: bool) -> Start:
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
        continuation = Continuation(os.urandom(16), harmless=True)
        if before and attempt.token:
            asked = before.continuation or attempt.token.continuation  # An opaque token knows only what it once read.
            assert asked
            continuation, spent = asked, (*before.spent, attempt.token.ticket)[-_SPENT_TICKETS:]
            record = replace(record, expires=attempt.token.expires, spent=spent)
        if attempt.about:
            acted = attempt.about.acted or continuation.begun
            about = replace(attempt.about, began=continuation.began or self.now(), acted=acted)
            record = replace(record, about=about)
        if attempt.may_rerun or attempt.resumes:
            record = replace(record, continuation=continuation, answers=json.dumps(attempt.answers).encode())
        return Start(continuation, attempt.answers, Claim(self.keeper, attempt.flow, known, record))

    def _take_over(self, flow: bytes, known: Known, dead: Record) -> Start:
        """It goes on from the dead leg's checkpoint, or from that leg's start, whichever request found it dead."""
        record = replace(dead, lease=self.lease)
        if checkpoint := dead.checkpoint:
            if checkpoint.ruling and not dead.resumes:  # It was for one run of the code outside the steps.
                record = replace(record, checkpoint=replace(checkpoint, ruling=None, repeatable=False))
            continuation, answers = Continuation(checkpoint.seed, checkpoint.state), None
        else:
            assert dead.answers and dead.continuation
            continuation, answers = dead.continuation, json.loads(dead.answers)
        return Start(continuation.after(Effect.BEGUN), answers, Claim(self.keeper, flow, known, record), dead)

    async def _close(self, claim: Claim, start: Start, ending: Ending) -> Ending:
        """The only place where a claim ends."""
        how, effect = close(ending, start.continuation.effect, blind=bool(start.dead and not start.dead.resumes))
        if how is Close.ASK:
            assert ending.continuation and ending.reply
            return Ending(await self._ask(claim, ending.continuation.after(effect), ending.reply), effect)
        version, record = os.urandom(16), replace(claim.record, lease=0)
        if how is not Close.END or not outcomes.is_success(ending.reply):
            record = replace(claim.latest(), lease=0)
        if how in (Close.END, Close.FREE):
            record = _ended(record, "freed" if how is Close.FREE else "ended", ending.reply)
        if how is Close.ABANDON and ending.rejected:  # Its journal has forgotten the answer, and would ask anew.
            record = replace(record, checkpoint=_summary(record))
        recorded = False
        with contextlib.suppress(Refused):  # The ending is true whether or not it gets recorded.
            recorded = await claim.finish(*(claim.restored() if how is Close.GIVE_BACK else (version, record)))
        if how is Close.GIVE_BACK and _leaves_answers(start) and not recorded:
            raise answer_in_doubt()
        if ending.reply and outcomes.is_question(ending.reply) and not recorded:
            raise Refused("in_progress")  # It is a task's, whose next run must not begin beside this one's successor.
        if how is Close.FREE and record.resumes and not recorded:
            raise Refused("in_progress")  # "Nothing ran" may be untrue by now: a successor can have run it.
        if claim.lost and record.checkpoint and not (ending.reply and not outcomes.is_failure(ending.reply)):
            raise Refused("in_progress")  # It failed for the loss of its claim. A resend finds what became of that.
        if how is not Close.ABANDON:
            return Ending(ending.reply, ending.effect if how is Close.GIVE_BACK else effect, error=ending.error)
        if not isinstance(ending.error, Refused):
            raise unknown(claim.flow, "its leg crashed, and that leg's answers no longer hold", progress(record))
        if ending.error.reason == "in_progress" and may_go_on(record, self.now()):
            raise ending.error
        raise unknown(claim.flow, _DOUBTS["dead"], f"{ending.error.detail} {progress(record)}".strip())

    async def _ask(self, claim: Claim, continuation: Continuation, reply: Json) -> Json:
        """A question goes out only once it is recorded."""
        ticket = os.urandom(TICKET_BYTES)
        record = replace(claim.record, phase="open", ticket=ticket, continuation=continuation, lease=0, answers=None)
        record, reply = self._with_token(claim.flow, replace(record, checkpoint=_summary(claim.latest())), reply)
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
        kept_reply = jsontext.dumps(reply) if record.retain or record.spent else None
        needed = record.retain or self._issuer.points_to(continuation)
        return replace(record, reply=kept_reply, continuation=continuation if needed else None), reply

    def now(self) -> int:
        return milliseconds(self.clock())

    def _expired(self, token: Token | None) -> bool:
        return token is not None and self.now() >= token.expires


def _refusal(move: Move, flow: bytes, known: Known, *, expired: bool) -> Exception:
    if move is Move.INVALID:
        return InvalidState("expired" if expired else "no record")
    if move is Move.UNKNOWN:
        sound = isinstance(known, Seen) and not known.doubtful
        cause = _DOUBTS.get(standing(known), "the store may have rolled it back")
        return unknown(flow, cause, progress(known.record) if known and sound else "")
    if move is Move.REPLAY and standing(known).startswith("freed"):
        return Refused("declined", "It had no effect, and its reply could not be kept.")
    if move is Move.REPLAY:
        return Refused("already_done")
    return Refused("key_conflict" if move is Move.CONFLICT else "already_answered")


def _leaves_answers(start: Start) -> bool:
    """Whether its claim holds new answers, on which a takeover would act."""
    assert start.claim
    return bool(start.claim.record.answers and start.claim.record.spent and not start.dead)


def _open_question(record: Record) -> Json:
    if record.reply:
        return dict(jsontext.loads(record.reply))
    # A claim that was given back restored the record from its token, which holds only the questions.
    assert record.continuation
    questions, kept = jsontext.loads(record.continuation.questions), jsontext.loads(record.continuation.kept)
    return outcomes.question({key: request for key, request in questions.items() if key not in kept})


def _ended(record: Record, phase: Literal["ended", "freed"], reply: Json | None) -> Record:
    summary = None if outcomes.is_success(reply) else _summary(record)
    record = replace(record, continuation=None, answers=None, checkpoint=summary, task_in_doubt=False)
    return replace(record, phase=phase, reply=_kept(reply))


def _summary(record: Record) -> Checkpoint | None:
    return record.checkpoint.summary() if record.checkpoint else None


def _kept(reply: Json | None) -> bytes | None:
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        if reply is not None and len(data := jsontext.dumps(reply)) <= limits.REPLY_BYTES:
            return data
    return None
