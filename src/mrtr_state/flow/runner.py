"""Runs an `@interactive` handler for one leg, and turns its end into a report."""

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from ..core.callbacks import despite_cancellation
from ..core.handler import as_failure, without_effect
from ..core.ledger.ledger import unknown
from ..core.leg import ask_at_once
from ..core.protocol import (
    CannotAsk,
    Declined,
    Effect,
    Json,
    NoEffect,
    Refused,
    limits,
    missing_capabilities,
    outcomes,
    replace,
)
from ..core.questions import Asking
from ..core.request import FlowReport, Leg
from ..core.telemetry import log
from .flow import Flow
from .journal import FlowError, Journal
from .replayer import Replayer
from .sequencer import Halt, Pending
from .steps import Steps

_WHY = {
    "decline": "the user declined",
    "cancel": "the user dismissed it",
    "cannot_ask": "this client cannot be asked",
    "no_options": "there is nothing to choose from",
    "gave_up": "it was asked too often, or the call has used up its questions",
}


class FlowRunner:
    """The handler's one run in a leg, or its several runs on an older session."""

    def __init__(self, leg: Leg, name: str, call: Callable[[Flow], Awaitable[Any]], *, resume: bool) -> None:
        self._resume = resume
        self._leg, self._name, self._call = leg, name, call
        self._journal = Journal(crashed=True)  # until the real one is read

    async def run_unclaimed(self) -> Any:
        """A hang-up stops a handler only before its first step. Between two, it would leave half of the work."""
        task, over = asyncio.create_task(self.run()), asyncio.Event()
        task.add_done_callback(lambda _: over.set())
        try:
            await over.wait()
        except asyncio.CancelledError:
            if self._leg.request.asker:
                self._leg.request.asker.hang_up()
            if not self._journal.steps():
                task.cancel()
            with self._leg.request.transport.shield():
                await despite_cancellation(over)
            _ = task.cancelled() or task.exception()  # Left unread, asyncio would log its text.
            raise
        finally:
            if self._resume and self._journal.steps():
                _warn_unclaimed(self._name)
        return task.result()

    async def run(self) -> Any:
        leg, replayer, steps, rounds = self._leg, None, None, itertools.count()
        report, cause = FlowReport(Effect.STARTED), None
        try:
            journal = self._journal = self._load()
            steps = Steps(leg, journal, resume=self._resume)
            while not report.asking:
                replayer = Replayer(self._leg, journal, steps, last_round=next(rounds) == limits.ROUNDS)
                try:
                    result = await _run(replayer, self._call)
                finally:
                    report = replace(report, rejected=report.rejected or replayer.rejected)
                if isinstance(result, Halt):
                    raise result.why
                if not isinstance(result, Pending):
                    return result
                report = replace(report, asking=await self._consult(result.asking))
            report = replace(report, reply=outcomes.question(report.asking.shown, journal.dump()))
        except Exception as error:
            if replayer and isinstance(replayer.sequencer.pending, Halt):
                report = replace(report, halt=replayer.sequencer.pending.why)
            elif steps:
                harmless = error is steps.harmless and self._journal.effect() is Effect.NONE
                resumable = error is steps.repeatable and not harmless
                report = replace(report, failed_without_effect=harmless, resumable=resumable)
            if not isinstance(error, Declined | NoEffect | Refused | FlowError):
                raise
            if isinstance(error, FlowError):  # Its text has the flow's keys, which may be made of arguments.
                log.error("The handler %s broke a rule of Flow. Its reply says which.", self._name)
            reply = outcomes.crash() if report.halt else self._failure(error, replayer.offered if replayer else {})
            report, cause = replace(report, reply=reply), error
        finally:
            self._leg.report = replace(report, effect=self._journal.effect())
            if steps:
                steps.note()
        assert report.reply
        return leg.request.transport.leave(report.reply, cause)

    def _load(self) -> Journal:
        start, call = self._leg.start, self._leg.call
        journal, so_far = Journal.load(call.state), start.continuation
        journal.crashed |= so_far.effect is Effect.STARTED and not journal.steps()
        journal.crashed |= start.is_blind
        journal.receive(call.answers, so_far.tries)
        return journal

    async def _consult(self, asking: Asking) -> Asking | None:
        """Ask at once, if the session allows it. Otherwise the question ends the leg."""
        leg = self._leg
        if not leg.request.asker:
            return asking
        try:
            answered = await ask_at_once(leg, asking, leg.request.policy)
            self._journal.receive(answered.kept, answered.tries)
        except CannotAsk:
            lacking = missing_capabilities(asking.requests, {})
            left = {name: value for name, value in (leg.request.call.capabilities or {}).items() if name not in lacking}
            leg.request.call = replace(leg.request.call, capabilities=left)
            self._journal.receive(None, 0)
        return None

    def _failure(self, error: Exception, offered: dict[str, list[str]]) -> Json:
        call, history, effect = self._leg.call, self._journal.history(), self._journal.effect()
        if isinstance(error, NoEffect):
            return without_effect(call, error, effect).reply or {}
        if isinstance(error, Refused):
            refused = as_failure(error)
            if refused.reason == "outcome_unknown":
                effect = Effect.UNKNOWN
                if self._leg.claim:
                    refused = unknown(self._leg.claim.flow, "its handler said so", refused.detail)
            return outcomes.failure(call, f"{refused} {history}", effect, refused.reason)
        if isinstance(error, Declined):
            detail = f"Question {error.key!r}: {_WHY[error.reason]}. {history}"
            if error.reason == "cannot_ask" and error.key in offered:
                choices = ", ".join(offered[error.key])
                detail += f" Ask the user yourself, and call again with their choice of: {choices}."
            return outcomes.refusal(call, Refused("declined", detail), effect)
        return outcomes.failure(call, f"{error} {history}", effect)


@functools.cache
def _warn_unclaimed(name: str) -> None:
    log.warning(
        "A step of %s ran in a first leg without an idempotency key, where nothing can resume. Require a key.", name
    )


async def _run(replayer: Replayer, call: Callable[[Flow], Awaitable[Any]]) -> Any:
    """The handler's result, or what ended its leg: once a question is out or the leg is halted,
    whatever else the handler did is discarded."""
    try:
        result = await call(Flow(replayer))
    except (Exception, Pending, Halt, BaseExceptionGroup):
        if not replayer.sequencer.pending:
            raise
    finally:
        await replayer.sequencer.close()
    if replayer.sequencer.pending:
        return replayer.sequencer.pending
    replayer.check_return()
    return result
