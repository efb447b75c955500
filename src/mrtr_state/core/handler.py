"""One run of a handler, and what its end says of its effect."""

import asyncio
from contextvars import ContextVar

from .callbacks import is_cancelled
from .idempotency import as_accepted
from .ledger.claims import LegStart
from .ledger.ledger import known_as, progress
from .ledger.moves import LegResult
from .ledger.records import Checkpoint
from .protocol import Effect, InnerRefusal, Json, NoEffect, NotRun, Refused, jsontext, limits, outcomes, replace
from .questions import Asking, refuse
from .request import FlowReport, Leg
from .telemetry import log
from .tokens import Continuation, encode_state
from .validation.answers import check_questions
from .validation.schemas import BadQuestion

# The other reasons speak of a record. From inside a handler, that is not this call's record.
_A_HANDLERS_OWN = ("forbidden", "declined", "invalid_answer", "too_large", "outcome_unknown")

UNFINISHED = "The call is unfinished."

current_leg: ContextVar[Leg | None] = ContextVar("mrtr_state.leg", default=None)
"""Frameworks pass nothing of ours to a handler or back, so the leg travels beside them."""


def running_leg() -> Leg | None:
    """The leg whose handler is running here."""
    leg = current_leg.get()
    return leg if leg and leg.stage == "in the handler" else None


async def run_handler(leg: Leg) -> LegResult:
    if leg.failure:
        return leg.failure
    if leg.start.continuation.is_of_an_extension:  # The handler would take a no as an answer that it can ignore.
        raise RuntimeError("No extension knows the question that was answered.")
    if leg.call.tool:
        leg.call = as_accepted(leg.call)
    leg.stage = "in the handler"
    reset = current_leg.set(leg)
    try:
        returned: Json | Exception = await leg.request.transport.forward(leg.call)
    except Exception as error:
        returned = error
    except asyncio.CancelledError:
        if not leg.claim or is_cancelled():
            raise
        returned = RuntimeError("The handler raised CancelledError, though its leg was not cancelled.")
    finally:
        leg.stage = "after the handler"
        current_leg.reset(reset)
    report = leg.report or FlowReport(max(leg.start.continuation.effect, Effect.UNKNOWN))
    if report.halt:
        return LegResult(None, max(report.effect, Effect.UNKNOWN), error=report.halt)
    result = _result(leg, report, report.reply or leg.raised or returned)
    if report.is_certain or report.resumable:
        result = replace(result, effect=report.effect, resumable=report.resumable)
    if leg.report is None and (result.reply is None or outcomes.is_failure(result.reply)):
        _keep_the_ruling(leg.start)
    if result.reply and outcomes.is_failure(result.reply):
        return _with_remarks(leg, result, report)
    # A wrapper around the handler may have made a plain result of its failure. Only a tool's has room for a remark.
    if (report.is_stuck or report.invites_retry) and leg.call.method == "tools/call":
        return _with_remarks(leg, result, report)
    return replace(result, is_stuck=True) if report.is_stuck else result


def _keep_the_ruling(start: LegStart) -> None:
    """The leg has failed before its flow, so the operator's word is not used up. Without a journal there is no flow."""
    found = start.checkpoint
    if start.claim and found and found.state and found.ruling and not found.ruling.is_of_a_queue:
        start.claim.note(lambda: found)


def _with_remarks(leg: Leg, failed: LegResult, report: FlowReport) -> LegResult:
    """The framework's words for a failure stay. What the flow knows of it follows them."""
    assert failed.reply
    could_not_ask = report.asking is not None
    is_stuck = report.is_stuck or (could_not_ask and (report.undos > 0 or report.has_doubt))
    remarks, reason, error = [report.remark], None, failed.error
    if report.invites_retry:
        remarks.append(str(Refused("retry_later")))
        reason = "retry_later"
        error = error if leg.request.transport.raises else None
    elif is_stuck and leg.claim:
        log.warning("Record %s has failed, and is stuck.", leg.claim.flow.hex())
        remarks.append(known_as(leg.claim.flow))
    reply = outcomes.with_remark(failed.reply, " ".join(filter(None, remarks)), reason)
    return replace(failed, reply=reply, error=error, is_stuck=is_stuck)


def without_its_flow(start: LegStart, result: LegResult) -> LegResult:
    """No `@interactive` handler has run in this leg, so its reply has dealt with nothing that earlier legs left."""
    if not (start.claim and result.reply) or outcomes.is_question(result.reply) or outcomes.is_task(result.reply):
        return result
    has_failed = outcomes.is_failure(result.reply)
    if start.checkpoint and start.checkpoint.state:
        if not has_failed:  # It must end, since a tool that is no longer `@interactive` would run on each retry.
            return replace(result, is_stuck=True)
        remark = f"{UNFINISHED} {progress(start.dead)} {known_as(start.claim.flow)}"
        return replace(result, reply=outcomes.with_remark(result.reply, remark, None), resumable=True)
    if not start.continuation.needs_its_handler:
        return result
    start.claim.note(lambda: Checkpoint(b"", None, undos=start.continuation.undos))
    remark = known_as(start.claim.flow) if has_failed else ""
    return replace(result, reply=outcomes.with_remark(result.reply, remark, None), is_stuck=True)


def _result(leg: Leg, report: FlowReport, reply: Json | Exception) -> LegResult:
    if isinstance(reply, Exception):
        return _raised(leg, reply, report.effect)
    if not outcomes.is_reply(reply):
        return _raised(leg, TypeError('A handler must return {"result": {...}} or {"error": {...}}.'), report.effect)
    if outcomes.is_question(reply):
        if leg.report is None and _has_a_journal(leg.start):
            return _wrappers_question(leg, reply)
        if leg.report and not report.asking and (report.has_steps or report.effect is Effect.STARTED):
            return _not_sent(report.effect)  # The handler has run, so no state that a wrapper holds has all its steps.
        return _question(leg, reply, report)
    is_hand_written = leg.report is None
    if outcomes.is_rejection(reply) and (is_hand_written or report.effect is Effect.NONE):
        return _rejected(leg, reply, is_hand_written=is_hand_written)
    effect = _on_its_word(report.effect) if outcomes.says_no_effect(reply) else max(report.effect, Effect.UNKNOWN)
    return LegResult(reply, effect, rejected=report.rejected, untouched=is_hand_written)


def _rejected(leg: Leg, reply: Json, *, is_hand_written: bool) -> LegResult:
    """The corrected request must work, unless the handler may have acted on an answer before its next question."""
    had_answers = leg.claim is not None and bool(leg.call.answers)
    if is_hand_written and had_answers and outcomes.rejects_a_question(reply):
        detail = "Its next question needs a capability that the client did not declare."
        return LegResult(None, Effect.UNKNOWN, error=Refused("outcome_unknown", detail))
    return LegResult(reply, Effect.NOT_REACHED, untouched=is_hand_written)


def _raised(leg: Leg, error: Exception, effect: Effect) -> LegResult:
    if isinstance(error, NotRun) and leg.report is None:
        return LegResult(None, Effect.NOT_REACHED, error=error)
    if isinstance(error, NoEffect):
        effect = max(effect, Effect.UNKNOWN) if error.inner else _on_its_word(effect)
        return LegResult(outcomes.failure(leg.call, str(error) or "The call failed.", effect), effect)
    effect = max(effect, Effect.UNKNOWN)
    if not isinstance(error, Refused):
        if leg.claim:
            log.error("A handler raised %s. A resend will get an internal error.", type(error).__name__)
        return LegResult(outcomes.crash(), effect, error=error)
    refused = as_failure(error)
    if refused.reason == "outcome_unknown":
        return LegResult(None, effect, error=refused)
    return LegResult(outcomes.refusal(leg.call, refused), effect)


def _on_its_word(effect: Effect) -> Effect:
    """What is known once a handler says that it did nothing."""
    return effect if effect is Effect.STARTED else Effect.NONE


def as_failure(refused: Refused) -> Refused:
    """What a refusal from inside a handler means for the call around it."""
    if isinstance(refused, InnerRefusal):
        return Refused("outcome_unknown", str(refused))
    if refused.reason in _A_HANDLERS_OWN:
        return refused
    return as_failure(InnerRefusal(refused.reason))


def _has_a_journal(start: LegStart) -> bool:
    is_resuming = bool(start.checkpoint and start.checkpoint.state)
    return is_resuming or start.continuation.has_steps or start.continuation.needs_its_handler


def _wrappers_question(leg: Leg, reply: Json) -> LegResult:
    """It was asked in place of the `@interactive` handler, whose journal must reach the next leg whole."""
    so_far, checkpoint = leg.start.continuation, leg.start.checkpoint
    effect = max(so_far.effect, Effect.UNKNOWN)
    state_lacks_some = checkpoint and (checkpoint.segments or checkpoint.ruling)
    if reply["result"].get("requestState") != leg.call.state or state_lacks_some:
        return _not_sent(effect)
    has_doubt = so_far.has_doubt or bool(checkpoint and checkpoint.doubt is not None)
    return _question(leg, reply, FlowReport(effect, undos=so_far.undos, has_doubt=has_doubt, has_steps=True))


def _not_sent(effect: Effect) -> LegResult:
    log.error("A question from outside an @interactive handler was not sent. It would have lost the flow's steps.")
    return LegResult(outcomes.crash(), effect)


def _question(leg: Leg, reply: Json, report: FlowReport) -> LegResult:
    asking = report.asking or Asking(reply["result"].get("inputRequests") or {})
    state = reply["result"].get("requestState")
    try:
        questions = jsontext.dumps(asking.requests)
        if len(questions) > limits.REPLY_BYTES:
            raise Refused("too_large", "The questions of one leg may take 1 MiB.")
        check_questions(asking.requests)
        if not isinstance(state, str | None):
            raise BadQuestion("requestState must be a string.")
        encoded = None if state is None else encode_state(state)
    except BadQuestion as bad:
        log.error("A handler's question was not sent. %s", bad)
        return LegResult(outcomes.crash(), max(report.effect, Effect.UNKNOWN))
    except Refused as refused:
        return refuse(leg.call, refused, report.effect)
    continuation = Continuation(
        leg.seed,
        encoded,
        questions,
        tries=asking.tries,
        undos=report.undos,
        has_doubt=report.has_doubt,
        has_steps=report.has_steps,
        asked_outside_a_flow=report.asking is None,
    )
    return LegResult(reply, report.effect, continuation.after(report.effect), rejected=report.rejected)
