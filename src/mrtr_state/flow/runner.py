"""Runs an `@interactive` handler for one leg, and turns its end into a report."""

import asyncio
import functools
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

from ..core.admission import with_tool_if_known
from ..core.callbacks import despite_cancellation
from ..core.leg import ask_at_once
from ..core.protocol import CannotAsk, Effect, NoEffect, Refused, limits, missing_capabilities, outcomes, replace
from ..core.request import FlowReport, Leg
from ..core.telemetry import log
from .archive import Archive, SegmentGone
from .failing import Failing
from .flow import Flow
from .journal import FlowError, Journal
from .replayer import Replayer
from .sequencer import Halt, Interruption, Pending
from .steps import Steps


class FlowRunner:
    """The handler's one run in a leg, or its several runs on an older session."""

    def __init__(self, leg: Leg, name: str, call: Callable[[Flow], Awaitable[Any]], *, resume: bool) -> None:
        self._resume = resume
        self._leg, self._name, self._call = leg, name, call
        self._journal = Journal(crashed=True)  # until the real one is read
        self._report = FlowReport(Effect.STARTED)
        self._rejected = False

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
        leg = self._leg
        try:
            archive = await self._load()
        except Halt as halt:
            leg.report = FlowReport(Effect.STARTED, halt=halt.why)
            return self._leave(leg.report, None)
        except FlowError as error:
            is_stuck = leg.start.continuation.needs_its_handler or leg.start.checkpoint is not None
            leg.report = FlowReport(Effect.STARTED, outcomes.failure(leg.call, str(error)), is_stuck=is_stuck)
            return self._leave(leg.report, error)
        steps = Steps(leg, archive, resume=self._resume)
        try:
            await with_tool_if_known(leg.request)
            return await (self._finish_failing(steps) if self._journal.failing else self._go_forward(steps))
        except asyncio.CancelledError:  # A framework's own time limit makes an ordinary error of it.
            if self._journal.effect() is Effect.STARTED:
                self._report = FlowReport(Effect.STARTED, halt=Refused("outcome_unknown", "It was cancelled."))
            raise
        finally:
            leg.report = replace(
                self._report,
                effect=self._report.effect if self._report.is_certain else self._journal.effect(),
                rejected=self._rejected,
                undos=self._journal.undos_left(),
                has_doubt=bool(self._journal.in_doubt()),
                has_steps=bool(self._journal.steps()),
            )
            steps.note()

    async def _load(self) -> Archive:
        start, call = self._leg.start, self._leg.call
        archive = await self._archive()
        journal, so_far = archive.journal, start.continuation
        journal.crashed |= so_far.effect is Effect.STARTED and not journal.steps()
        journal.crashed |= start.is_blind
        journal.receive(None if so_far.asked_outside_a_flow else call.answers, so_far.tries)
        self._journal = journal
        return archive

    async def _archive(self) -> Archive:
        claim, found, state = self._leg.claim, self._leg.start.checkpoint, self._leg.call.state
        if not (claim and state and found and found.segments):
            return Archive(Journal.load(state))
        try:
            return await Archive.load(claim, state, found.segments)
        except asyncio.CancelledError:
            claim.note(lambda: found)  # No code has run, so the operator's word is not used up.
            raise
        except Refused:
            claim.note(lambda: found)
            raise Halt(Refused("in_progress", "Its finished steps could not be read, so it did not go on.")) from None
        except SegmentGone:
            claim.note(found.summary)
            raise Halt(Refused("outcome_unknown", "A part of its journal is lost, so it cannot go on.")) from None

    async def _go_forward(self, steps: Steps) -> Any:
        for number in itertools.count():  # pragma: no branch - The last round cannot ask.
            replayer = Replayer(self._leg, self._journal, steps, last_round=number == limits.ROUNDS)
            try:
                result = await self._replay(replayer)
                if isinstance(result, Pending):
                    result = await self._consult(result)
                    if result is None:
                        continue
            except Exception as error:
                self._report = await Failing(replayer, self._name).after(error)
                if not (self._report.reply or self._report.halt):
                    raise
                return self._leave(self._report, error)
            return self._interrupted(result) if isinstance(result, Halt | Pending) else result

    async def _finish_failing(self, steps: Steps) -> Any:
        """The handler runs only to add its undos again. However it ends, the flow has failed as the journal says."""
        assert self._journal.failing
        replayer = Replayer(self._leg, self._journal, steps, last_round=False)
        cause: Exception = FlowError(self._journal.failing.text)
        try:
            await self._replay(replayer)
        except Exception as error:
            cause = error
        self._report = await Failing(replayer, self._name).go_on()
        return self._leave(self._report, cause)

    async def _replay(self, replayer: Replayer) -> Any:
        """The handler's result, or what interrupted it. After that, whatever else the handler did is discarded."""
        sequencer = replayer.sequencer
        try:
            result = await self._call(Flow(replayer))
        except (Exception, Interruption, BaseExceptionGroup):
            if not sequencer.pending:
                raise
        finally:
            unheard_of = replayer.running_step
            await sequencer.close()
            self._rejected |= replayer.rejected
        if sequencer.pending:
            return sequencer.pending
        if (failure := replayer.steps.failure) and failure.key == unheard_of:
            raise FlowError(f"The handler returned without waiting for step {failure.key!r}, which then failed.")
        replayer.check_return()
        return result

    async def _consult(self, pending: Pending) -> Pending | Halt | None:
        """Ask at once, if the session allows it. Otherwise the question ends the leg."""
        leg, asking = self._leg, pending.asking
        if not leg.request.asker:
            return pending
        try:
            answered = await ask_at_once(leg, asking, leg.request.policy)
            self._journal.receive(answered.kept, answered.tries)
        except CannotAsk:
            lacking = missing_capabilities(asking.requests, {})
            left = {name: value for name, value in (leg.request.call.capabilities or {}).items() if name not in lacking}
            leg.request.call = replace(leg.request.call, capabilities=left)
            self._journal.receive(None, 0)
        except Refused as refused:
            if refused.reason != "store_unavailable":
                raise
            return self._unrecorded(refused)
        return None

    def _unrecorded(self, refused: Refused) -> Halt:
        """The audit hook has not taken an answer. Without a claim, to send the call again would repeat its steps."""
        if self._journal.effect() is Effect.NONE:
            return Halt(refused)
        detail = "The answer could not be recorded, so it was not acted on."
        if not self._leg.claim:
            raise NoEffect(detail)
        return Halt(Refused("in_progress", detail))

    def _interrupted(self, interruption: Halt | Pending) -> Any:
        if isinstance(interruption, Halt) and interruption.why.reason == "store_unavailable":
            refusal = outcomes.refusal(self._leg.call, interruption.why)
            self._report = FlowReport(Effect.NOT_REACHED, refusal, is_certain=True)
            return self._leave(self._report, interruption.why)
        if isinstance(interruption, Halt):
            self._report = FlowReport(Effect.STARTED, halt=interruption.why)
        else:
            question = outcomes.question(interruption.asking.shown, self._journal.dump())
            self._report = FlowReport(Effect.STARTED, question, asking=interruption.asking)
        return self._leave(self._report, None)

    def _leave(self, report: FlowReport, cause: Exception | None) -> object:
        return self._leg.request.transport.leave(report.reply or outcomes.crash(), report.halt or cause)


@functools.cache
def _warn_unclaimed(name: str) -> None:
    log.warning(
        "A step of %s ran in a first leg without an idempotency key, where nothing can resume. Require a key.", name
    )
