"""The end of a leg whose handler has raised: its fate by the table of failures, its undos, and its report."""

from ..core.handler import UNFINISHED, as_failure
from ..core.ledger.failures import Failure, Fate, fate
from ..core.protocol import Declined, Effect, NoEffect, Refused, outcomes, replace
from ..core.request import FlowReport
from ..core.telemetry import log
from . import wording
from .journal import Apology, FlowError, JournalEntry
from .replayer import Replayer
from .sequencer import Halt

OURS = (Declined, NoEffect, Refused, FlowError)
"""The guard puts these into words. Any other exception is left to the framework."""


class Failing:
    def __init__(self, replayer: Replayer, name: str) -> None:
        """`replayer` is of the handler's last run."""
        self._replayer, self._name = replayer, name
        self._leg, self._journal, self._steps = replayer.leg, replayer.journal, replayer.steps

    async def after(self, error: Exception) -> FlowReport:
        if isinstance(error, FlowError):  # Its text has the flow's keys, which may be made of arguments.
            log.error("The handler %s broke a rule of Flow. Its reply says which.", self._name)
        verdict, apology = fate(self._facts(error)), self._apology(error)
        if verdict is Fate.UNDO:
            self._steps.record_caught_refusal()
            self._journal.begin_failing(apology)
            report = await self._undo()
        else:
            report = self._report(verdict)
        if isinstance(error, OURS):
            tells_steps = verdict in (Fate.STAY, Fate.UNDO) or not isinstance(error, NoEffect)
            return self._with_reply(report, apology, tells_steps=tells_steps, may_have_acted=_is_of_an_action(error))
        if verdict in (Fate.STAY, Fate.UNDO):
            return replace(report, remark=wording.sentences(self._journal.history(), report.remark))
        return report

    async def go_on(self) -> FlowReport:
        """For a leg that has taken a failing flow over, and has replayed its handler."""
        assert self._journal.failing
        report = await self._undo() if self._replayer.undos.are_at_hand else self._report(Fate.STAY)
        return self._with_reply(report, self._journal.failing, tells_steps=True)

    def _facts(self, error: Exception) -> Failure:
        replayer, journal, request = self._replayer, self._journal, self._leg.request
        step = self._steps.failure
        is_taken_over = self._leg.start.dead is not None
        has_replayed = not replayer.has_skipped_a_step
        had_no_effect = step is not None and not step.may_have_acted
        may_pass = step is not None and step.may_pass and request.retried_by == "its client"
        says_unknown = isinstance(error, Refused) and as_failure(error).reason == "outcome_unknown"
        undos = replayer.undos
        return Failure(
            has_acted=is_taken_over or journal.effect() is Effect.STARTED,
            is_refusal=not says_unknown and (had_no_effect or isinstance(error, OURS)) and not _is_of_an_action(error),
            sent_nothing=may_pass and step is not None and step.was_not_sent and not self._steps.has_run,
            stopped_short=is_taken_over and not has_replayed,
            is_in_doubt=says_unknown or bool(journal.in_doubt()),
            may_try_again=may_pass and self._steps.can_resume,
            queue_will_retry=request.retried_by == "a queue" and not isinstance(error, OURS),
            undos_are_due=bool(journal.undos_left())
            and has_replayed
            and undos.are_at_hand
            and undos.follow_the_last_step,
        )

    async def _undo(self) -> FlowReport:
        """An undo that fails stays as a step in doubt would, and those after it wait."""
        self._steps.failure = None
        try:
            await self._steps.checkpoint("It has failed, and could not be recorded, so nothing is undone yet.")
            await self._replayer.undo()
        except Halt as halt:
            return FlowReport(Effect.STARTED, halt=halt.why)
        except Exception as error:
            log.error("An undo of %s raised %s.", self._name, type(error).__name__)
        if not self._journal.undos_left():
            return FlowReport(Effect.STARTED, remark=wording.UNDONE)
        step = self._steps.failure
        if step and not step.may_have_acted:  # So that the operator can do it by hand, and settle it.
            self._journal.notes[step.key] = JournalEntry("step", how="ensure", is_vain=True)
        may_pass = step is not None and step.may_pass and self._leg.request.retried_by == "its client"
        report = self._report(Fate.RETRY if may_pass and self._steps.can_resume else Fate.STAY)
        return replace(report, remark=wording.sentences(wording.NOT_UNDONE, report.remark))

    def _report(self, verdict: Fate) -> FlowReport:
        claim, journal = self._leg.claim, self._journal
        self._steps.rule_out_a_rerun()
        is_keyed = bool(claim and claim.record.retain) and self._leg.request.retried_by == "its client"
        if verdict is Fate.GIVE_BACK:
            remark = "" if is_keyed else wording.NOT_SENT
            return FlowReport(Effect.NOT_REACHED, is_certain=True, invites_retry=is_keyed, remark=remark)
        if verdict is Fate.FREE:
            return FlowReport(Effect.NONE, is_certain=self._steps.failure is not None)
        if verdict is Fate.RETRY and is_keyed:
            return FlowReport(Effect.STARTED, resumable=True, invites_retry=True)
        if verdict is Fate.RETRY and self._leg.request.retried_by == "a queue":
            return FlowReport(Effect.STARTED, resumable=True)
        if verdict is Fate.END and not journal.undos_left():
            return FlowReport(journal.effect())
        remark = wording.sentences(
            wording.doubt(journal.in_doubt()),
            wording.NOT_UNDONE if verdict is Fate.END else "",
            UNFINISHED if verdict in (Fate.STAY, Fate.RETRY) else "",
        )
        self._log_stuck(verdict)
        return FlowReport(Effect.STARTED, resumable=verdict in (Fate.STAY, Fate.RETRY), is_stuck=True, remark=remark)

    def _log_stuck(self, verdict: Fate) -> None:
        if not self._leg.claim:
            text = "A call of %s has failed, and needs a person. It has no idempotency key, so no record lists it."
            log.error(text, self._name)
        elif verdict is Fate.STAY and not self._journal.failing:
            log.error(
                "The handler %s raised before it had replayed the steps of record %s. If it checks something that "
                "its own steps change, read that with flow.remember.",
                self._name,
                self._leg.claim.flow.hex(),
            )

    def _apology(self, error: Exception) -> Apology:
        if isinstance(error, Refused):
            refused = as_failure(error)
            return Apology(str(refused), refused.reason)
        if isinstance(error, Declined):
            return Apology(str(wording.declined(error, self._replayer.offered)), "declined")
        words = str(error) if isinstance(error, OURS) else self._leg.request.transport.words_of(error)
        return Apology(words or "The call failed.")

    def _with_reply(
        self, report: FlowReport, apology: Apology, *, tells_steps: bool, may_have_acted: bool = False
    ) -> FlowReport:
        is_unknown = apology.reason == "outcome_unknown"
        effect = Effect.UNKNOWN if may_have_acted or is_unknown else self._journal.effect()
        text = wording.sentences(apology.text, self._journal.history() if tells_steps else "")
        reply = outcomes.failure(self._leg.call, text, effect, apology.reason)
        return replace(report, reply=reply, is_stuck=report.is_stuck or is_unknown)


def _is_of_an_action(error: Exception) -> bool:
    """A `NoEffect` that has left a `Guard.once` says nothing of the handler around it."""
    return isinstance(error, NoEffect) and error.inner
