"""The promise of approvals: each flow that has an effect has a person's yes of its own."""

from collections import defaultdict

from .approver import EXPIRES
from .facts import Decision, Effect, Facts, Request
from .judge import SLACK, Broken, Judge
from .settings import Settings


class ApprovalRules:
    def __init__(self, settings: Settings, facts: Facts) -> None:
        self._settings, self._facts, self._judge = settings, facts, Judge(settings, facts)

    def check(self) -> None:
        if not self._settings.approve:
            return
        yeses = [self._yeses_for(effect) for effect in self._first_effects()]
        taken: dict[str, int] = {}
        for number, effect in enumerate(self._first_effects()):
            if not _finds_its_own(number, yeses, taken, set()):
                raise Broken("Approval", f"{effect.step} ran by #{effect.run.request.number} with no yes of its own.")

    def _first_effects(self) -> list[Effect]:
        """Of each flow. A key whose record was lost stands for a new flow once it repeats a step."""
        firsts: list[Effect] = []
        so_far: dict[object, list[Effect]] = defaultdict(list)
        for effect in self._facts.effects:
            earlier = so_far[self._judge.flow(effect.run.request)]
            if any(self._starts_anew(each, effect) for each in earlier):
                earlier.clear()
            firsts += [] if earlier else [effect]
            earlier.append(effect)
        return firsts

    def _starts_anew(self, first: Effect, second: Effect) -> bool:
        is_deduplicated = first.downstream_key is not None and first.downstream_key == second.downstream_key
        may_run_again = self._settings.rerun or self._settings.queue_retries
        return first.step == second.step and not (is_deduplicated or may_run_again)

    def _yeses_for(self, effect: Effect) -> set[str]:
        """The ids of those that its flow could have spent."""
        flow = self._judge.flow(effect.run.request)
        spans = [(run.at, run.at) for run in self._facts.runs if self._judge.flow(run.request) == flow]
        spans += [(each.sent, min(each.replied, each.sent + SLACK)) for each in self._cut_off(flow)]
        return {
            yes.id
            for yes in self._yeses_not_withdrawn()
            if yes.order == effect.run.request.order
            and yes.at <= effect.at
            and any(yes.at <= end and start <= min(yes.at + EXPIRES + SLACK, effect.at) for start, end in spans)
        }

    def _cut_off(self, flow: object) -> list[Request]:
        """Such a request may have spent a yes, though no handler ran. Its flow keeps that for a takeover."""
        if not (self._settings.rerun or self._settings.resume):
            return []
        requests = [each for each in self._facts.requests if self._judge.flow(each) == flow]
        return [each for each in requests if each.reply is None or each.reply.outcome == "outcome_unknown"]

    def _yeses_not_withdrawn(self) -> list[Decision]:
        """A no is taken only while the yes is unspent, so no flow can have had a yes that a no came after."""
        yeses: list[Decision] = []
        for decision in self._facts.decisions:
            if decision.approves:
                yeses.append(decision)
            else:
                yeses = [yes for yes in yeses if yes.id != decision.id]
        return yeses


def _finds_its_own(flow: int, yeses: list[set[str]], taken: dict[str, int], tried: set[str]) -> bool:
    """It takes a yes that is free, or one whose flow can move to another."""
    for id in sorted(yeses[flow] - tried):
        tried.add(id)
        if id not in taken or _finds_its_own(taken[id], yeses, taken, tried):
            taken[id] = flow
            return True
    return False
