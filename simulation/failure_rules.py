"""The promises about `@interactive` flows that fail: their undos, and that none is out of sight."""

import itertools
from collections.abc import Iterator

from .facts import Effect, Facts, Request, Ruling, Run, Trace
from .judge import Broken, Judge
from .settings import UNDOS, Settings
from .world import RETAIN

_KEPT_IF_STUCK = 30 * 86_400
_UNDONE_BY = {undo: step for step, undo in UNDOS.items()}


class FailureRules:
    def __init__(self, settings: Settings, facts: Facts) -> None:
        self._settings, self._facts = settings, facts
        self._flow = Judge(settings, facts).flow

    def check(self) -> None:
        for trace in self._facts.traces.values():
            for rule, findings in [
                ("No way forward", self._no_way_forward(trace)),
                ("Undo in order", self._undo_in_order(trace)),
                ("Once", self._stuck_key_stays_shut(trace)),
            ]:
                for finding in findings:
                    raise Broken(rule, finding)
        for finding in self._truth():
            raise Broken("Truth", finding)
        for finding in self._due_undos_run():
            raise Broken("Undo in order", finding)

    def missing_from(self, listed: list[Request]) -> str | None:
        """An account of a flow that needs a person, and is not that of any of these calls."""
        flows, now = set(map(self._flow, listed)), self._facts.now()
        for trace in self._facts.traces.values():
            is_dealt_with = self._rulings(trace, ("free", "resolve"), now)
            if is_dealt_with or self._flow(trace.request) in flows or self._excused_as_without_a_record(trace, now):
                continue
            if why := self._why_it_needs_a_person(trace, now):
                return f"#{trace.request.number} {why}"
        return None

    # Undo in order

    def _undo_in_order(self, trace: Trace) -> Iterator[str]:
        steps = list(self._settings.steps)
        for undo in _first_effects(trace):
            if undo.step not in _UNDONE_BY:
                continue
            step, ran = _UNDONE_BY[undo.step], f"{undo.step} ran by #{undo.run.request.number}"
            done = _done(trace, undo.at)
            if step not in done:
                yield f"{ran}, and {step} had not."
            for later in steps[steps.index(step) + 1 :]:
                if later in done and UNDOS.get(later) not in done:
                    yield f"{ran} while {later} stood."
            for doubt in self._in_doubt(trace, undo.at) - {undo.step}:
                yield f"{ran} while {doubt} was in doubt."

    def _due_undos_run(self) -> Iterator[str]:
        """A flow with nothing in doubt ends with its undos left only if they do not cover a step that was done."""
        for request in self._facts.requests:
            text = request.reply.final.text if request.reply and not request.stolen else ""
            if "has not all been undone" not in text or "unfinished" in text:
                continue
            if all(_done(each, request.replied) <= self._settings.undos.keys() for each in self._traces_of(request)):
                yield f"#{request.number} ended without the undos that were due."

    def _in_doubt(self, trace: Trace, at: float) -> set[str]:
        """The steps that no caller can know the end of. A receipt always tells that of a `transact`."""
        tries = [each for each in trace.tries if each.began <= at]
        known = {each.step for each in tries if each.outcome == "returned" and each.ended <= at}
        settled = self._rulings(trace, ("settle",), at)
        return {
            each.step
            for each in tries
            if self._settings.kinds[each.step] != "transact"
            and each.step not in known
            and not (each.outcome == "refused" and each.ended <= at)
            and not any(ruling.step == each.step and ruling.at >= each.began for ruling in settled)
        }

    # No way forward

    def _no_way_forward(self, trace: Trace) -> Iterator[str]:
        undo = next((each for each in trace.tries if each.step in _UNDONE_BY), None)
        if undo is None:
            return
        for attempt in trace.tries[trace.tries.index(undo) :]:
            # A worker that was paused may repeat an `ensure`. The loop below sees to it that this has no effect.
            if attempt.step not in _UNDONE_BY and attempt.run.at >= undo.run.at:
                yield f"{attempt.step} was tried by #{attempt.run.request.number} after {undo.step} had begun."
        for effect in _first_effects(trace):
            is_late = effect.step not in _UNDONE_BY and effect.at > undo.began
            if is_late and not self._excused_as_overtaken(effect, undo.run):
                yield f"{effect.step} ran by #{effect.run.request.number} after {undo.step} had begun."

    def _excused_as_overtaken(self, effect: Effect, undoing: Run) -> bool:
        """`rerun_after_crash` goes on past a plain step in doubt, which a paused worker can still finish."""
        return self._settings.rerun and self._settings.kinds[effect.step] == "step" and effect.run.at < undoing.at

    # Truth

    def _truth(self) -> Iterator[str]:
        for request in self._facts.requests:
            if request.stolen or not request.reply:
                continue
            reply, traces = request.reply.final, self._traces_of(request)
            if "has been undone" in reply.text and not any(_is_undone(each, request.replied) for each in traces):
                yield f"#{request.number} said that all has been undone, and it had not."
            if reply.outcome == "success" and traces and all(_has_an_undo(each, request.replied) for each in traces):
                yield f"#{request.number} reported success, and a step had been undone."
            if reply.outcome == "retry_later" and not self._settings.key:
                yield f"#{request.number} invited a retry, and has no key."

    def _traces_of(self, request: Request) -> list[Trace]:
        """A key has several if it was freed or forgotten. A reply may be the replay of any."""
        traces = [each for each in self._facts.traces.values() if self._flow(each.request) == self._flow(request)]
        return [each for each in traces if each.began <= request.replied]

    # What needs a person

    def _stuck_key_stays_shut(self, trace: Trace) -> Iterator[str]:
        if not (self._settings.key and trace.effects):
            return
        effect = trace.effects[0]
        for earlier in itertools.takewhile(lambda each: each is not trace, self._traces_of(effect.run.request)):
            resolved = self._rulings(earlier, ("resolve",), effect.at - RETAIN)
            if resolved or self._rulings(earlier, ("free",), effect.at):
                continue
            why = self._why_it_needs_a_person(earlier, effect.at)
            if why and not self._excused_as_without_a_record(earlier, effect.at):
                yield f"{effect.step} ran by #{effect.run.request.number}, though #{earlier.request.number} {why}."

    def _why_it_needs_a_person(self, trace: Trace, at: float) -> str | None:
        if doubts := self._in_doubt(trace, at):
            return f"left {min(doubts)} in doubt"
        done = _done(trace, at)
        left = [undo for step, undo in self._settings.undos.items() if step in done and undo not in done]
        if left and not trace.is_kept and self._has_failed(trace, at):
            return f"failed without {left[0]}"
        return None

    def _has_failed(self, trace: Trace, at: float) -> bool:
        """One that is abandoned at a question has not."""
        if "returned" in trace.endings:
            return False
        replies = [each for each in self._facts.requests if each.reply and trace.began <= each.sent <= at]
        gave_up = [
            each for each in replies if each.reply.outcome == "invalid_answer" and not self._is_at_the_gate(each)
        ]
        return trace.endings[-1] == "raised" or any(self._traces_of(each)[-1:] == [trace] for each in gave_up)

    def _is_at_the_gate(self, request: Request) -> bool:
        """Such a flow has no trace yet, though a forgotten one with its key may have."""
        asked = [each for each in self._facts.questions if self._flow(each.shown_in) == self._flow(request)]
        fields = [each.field for each in asked if each.at <= request.replied]
        return fields[-1:] == ["confirm"]

    def _excused_as_without_a_record(self, trace: Trace, at: float) -> bool:
        """A first leg without a key never has one. A stuck record is kept for 30 days, if the store keeps it."""
        began = self._facts.requests[trace.request.chain].sent
        if at >= began + _KEPT_IF_STUCK or any(began <= lost <= at for lost in self._facts.records_lost):
            return True
        is_first_leg = [run.request.chain == run.request.number and not run.in_task for run in trace.runs]
        return not self._settings.key and all(is_first_leg)

    def _rulings(self, trace: Trace, commands: tuple[str, ...], until: float) -> list[Ruling]:
        rulings = [each for each in self._facts.rulings if self._flow(each.request) == self._flow(trace.request)]
        return [each for each in rulings if each.command in commands and trace.began <= each.at <= until]


def _first_effects(trace: Trace) -> list[Effect]:
    """Without those that a provider drops, since it has seen their key."""
    keys = [each.downstream_key for each in trace.effects]
    return [each for at, each in enumerate(trace.effects) if keys[at] is None or keys[at] not in keys[:at]]


def _done(trace: Trace, at: float) -> set[str]:
    return {each.step for each in trace.effects if each.at <= at}


def _has_an_undo(trace: Trace, at: float) -> bool:
    return not _done(trace, at).isdisjoint(_UNDONE_BY)


def _is_undone(trace: Trace, at: float) -> bool:
    done = _done(trace, at)
    return bool(done) and all(UNDOS.get(step) in done for step in done - _UNDONE_BY.keys())
