"""One run of a handler: a `Turn` goes in, and from an `@interactive` handler a `Report` comes out."""

import asyncio
from contextvars import ContextVar

from ..callbacks import is_cancelled
from ..gate import codes
from ..ledger.claims import Claim
from ..ledger.ledger import Ledger, Start
from ..ledger.moves import Ending
from ..protocol import (
    Call,
    Effect,
    Handler,
    InnerRefusal,
    Json,
    NoEffect,
    NotRun,
    Refused,
    Value,
    jsontext,
    limits,
    outcomes,
    replace,
)
from ..telemetry import log
from ..tokens import Continuation, encode_state
from ..validation.answers import check_questions
from ..validation.schemas import BadQuestion
from .audit import Audit
from .bridge import Bridge, Judge
from .host import Host
from .questions import Asking, cut_short

# The other reasons speak of a record. From inside a handler, that is not this call's record.
_A_HANDLERS_OWN = ("forbidden", "declined", "invalid_answer", "too_large")


class Turn(Value, frozen=True):
    call: Call
    host: Host
    start: Start
    ledger: Ledger | None
    """`None` if the flow is not single-use."""
    bridge: Bridge | None
    """On an older session that can be asked."""
    judge: Judge
    audit: Audit | None

    @property
    def claim(self) -> Claim | None:
        return self.start.claim

    @property
    def seed(self) -> bytes:
        return self.start.continuation.seed

    @property
    def deadline(self) -> float | None:
        return self.claim.last_start if self.claim else None


class Report(Value, frozen=True):
    effect: Effect
    reply: Json | None = None
    """Replaces whatever the framework makes of the handler's end."""
    asking: Asking | None = None
    """The question in `reply`."""
    rejected: bool = False
    harmless: bool = False
    """Whether the handler failed in a step that did not act, whatever the framework makes of that."""
    resumable: bool = False
    """Whether it failed in a step that a retry may try again."""
    halt: Refused | None = None
    """Why it was stopped, to be left as a crash would leave it."""


class Handover:
    """Frameworks pass nothing of ours to a handler or back, so the turn and its report travel beside them."""

    def __init__(self, turn: Turn) -> None:
        self.turn, self.over = turn, False
        self.report: Report | None = None


current: ContextVar[Handover | None] = ContextVar("mrtr_state.turn", default=None)


async def run(turn: Turn, handler: Handler) -> Ending:
    handover = Handover(turn)
    reset = current.set(handover)
    try:
        outcome: Json | Exception = await handler(turn.call)
    except Exception as error:
        outcome = error
    except asyncio.CancelledError:
        if not turn.claim or is_cancelled():
            raise
        outcome = RuntimeError("The handler raised CancelledError, though its leg was not cancelled.")
    finally:
        handover.over = True
        current.reset(reset)
    report = handover.report or Report(max(turn.start.continuation.effect, Effect.UNSEEN))
    if report.halt:
        return Ending(None, max(report.effect, Effect.UNSEEN), error=report.halt)
    ending = _ending(turn, report, report.reply or outcome, untouched=handover.report is None)
    if report.harmless or report.resumable:
        return replace(ending, effect=report.effect, resumable=report.resumable)
    return ending


def _ending(turn: Turn, report: Report, reply: Json | Exception, *, untouched: bool) -> Ending:
    if isinstance(reply, Exception):
        return _raised(turn, reply, report.effect)
    if not (isinstance(reply, dict) and len(reply) == 1 and isinstance(reply.get("result", reply.get("error")), dict)):
        return _raised(turn, TypeError('A handler must return {"result": {...}} or {"error": {...}}.'), report.effect)
    if outcomes.is_question(reply):
        reply["result"].pop(codes.META, None)  # Only the gate hands out codes.
        return _question(turn, reply, report)
    if outcomes.is_rejection(reply) and (untouched or report.effect is Effect.NONE):
        return _rejected(turn, reply, untouched=untouched)
    effect = on_its_word(report.effect) if outcomes.says_no_effect(reply) else max(report.effect, Effect.UNSEEN)
    return Ending(reply, effect, rejected=report.rejected, untouched=untouched)


def _rejected(turn: Turn, reply: Json, *, untouched: bool) -> Ending:
    """The corrected request must work, unless the handler may have acted on an answer before its next question."""
    if untouched and turn.claim and turn.call.answers and outcomes.rejects_a_question(reply):
        detail = "Its next question needs a capability that the client did not declare."
        return Ending(None, Effect.UNSEEN, error=Refused("outcome_unknown", detail))
    return Ending(reply, Effect.NOT_REACHED, untouched=untouched)


def on_its_word(effect: Effect) -> Effect:
    """What is known once a handler says that it did nothing."""
    return effect if effect is Effect.BEGUN else Effect.NONE


def as_failure(refused: Refused) -> Refused:
    """What a refusal from inside a handler means for the call around it."""
    if isinstance(refused, InnerRefusal):
        return Refused("outcome_unknown", str(refused))
    if refused.reason in (*_A_HANDLERS_OWN, "outcome_unknown"):
        return refused
    return as_failure(InnerRefusal(refused.reason))


def _raised(turn: Turn, error: Exception, effect: Effect) -> Ending:
    if isinstance(error, NotRun):
        return Ending(None, Effect.NOT_REACHED, error=error)
    if isinstance(error, NoEffect):
        effect = max(effect, Effect.UNSEEN) if error.inner else on_its_word(effect)
        return Ending(outcomes.failure(turn.call, str(error) or "The call failed.", effect), effect)
    effect = max(effect, Effect.UNSEEN)
    if not isinstance(error, Refused):
        if turn.claim:
            log.error("A handler raised %s. A resend will get an internal error.", type(error).__name__)
        return Ending(outcomes.crash(), effect, error=error)
    if (refused := as_failure(error)).reason == "outcome_unknown":
        return Ending(None, effect, error=refused)
    return Ending(outcomes.refusal(turn.call, refused), effect)


def _question(turn: Turn, reply: Json, report: Report) -> Ending:
    asking = report.asking or Asking(reply["result"].get("inputRequests") or {})
    state = reply["result"].get("requestState")
    try:
        if len(questions := jsontext.dumps(asking.requests)) > limits.REPLY_BYTES:
            raise Refused("too_large", "The questions of one leg may take 1 MiB.")
        check_questions(asking.requests)
        if not isinstance(state, str | None):
            raise BadQuestion("requestState must be a string.")
        encoded = None if state is None else encode_state(state)
    except BadQuestion as bad:
        log.error("A handler's question was not sent. %s", bad)
        return Ending(outcomes.crash(), max(report.effect, Effect.UNSEEN))
    except Refused as refused:
        return cut_short(turn.call, refused, report.effect)
    continuation = Continuation(turn.seed, encoded, questions, tries=asking.tries).after(report.effect)
    return Ending(reply, report.effect, continuation, rejected=report.rejected)
