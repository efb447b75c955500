"""The promises, held to the facts alone. `failure_rules.py` has those of undos, and `history.py` that of no dead end.

A method whose name begins with `_excused` is an exception that SECURITY.md states under "Not promised".
"""

import itertools
import json
import re
from collections.abc import Iterator

from .facts import Answer, Effect, Facts, Order, Question, Reply, Request
from .settings import UNDOS, Settings
from .world import RETAIN, TTL, WINDOW

SLACK = 200
"""Seconds that a request may take to get from the client to its effect, with a pause on the way."""
_NOT_TAKEN = ("store_unavailable", "already_answered", "key_conflict", "invalid_request_state", "awaiting_approval")
_NOTHING_RAN = re.compile("did not run|has not run|[Nn]othing ran|did not act|not acted on|No step ran|had no effect")
_OF_THIS_REQUEST = re.compile("this request|same request|may have|used this code|other arguments")


class Broken(AssertionError):
    def __init__(self, rule: str, how: str) -> None:
        super().__init__(f"{rule}: {how}")
        self.rule = rule


class Judge:
    def __init__(self, settings: Settings, facts: Facts) -> None:
        self._settings, self._facts = settings, facts

    def check(self) -> None:
        for rule, findings in [
            ("Once", self._once()),
            ("Once", self._once_in_a_window()),
            ("Yes", self._yes()),
            ("Truth", self._truth()),
            ("Owner", self._owner()),
        ]:
            for finding in findings:
                raise Broken(rule, finding)

    def flow(self, request: Request) -> object:
        """The same for all requests that may have only one effect between them."""
        return request.order if self._settings.key else request.chain

    def effects_of(self, request: Request) -> list[Effect]:
        """Those of its flow, but for an earlier flow under the same key that has since been forgotten."""
        effects = [each for each in self._facts.effects if self.flow(each.run.request) == self.flow(request)]
        return [each for each in effects if not self._excused_as_forgotten(each, request.replied)]

    # Once

    def _once(self) -> Iterator[str]:
        for first, second in self._pairs_of_one_step():
            if self.flow(first.run.request) != self.flow(second.run.request):
                continue
            same_chain = first.run.request.chain == second.run.request.chain
            if self._excused_as_rerun(first, second) or self._excused_as_a_queues_retry(first, second):
                continue
            if not same_chain and self._excused_as_forgotten(first, second.at):
                continue
            yield f"{first.step} ran twice, by #{first.run.request.number} and #{second.run.request.number}."

    def _pairs_of_one_step(self) -> Iterator[tuple[Effect, Effect]]:
        for first, second in itertools.combinations(self._facts.effects, 2):
            is_deduplicated = first.downstream_key is not None and first.downstream_key == second.downstream_key
            if first.step == second.step and not is_deduplicated:
                yield first, second

    def _excused_as_rerun(self, first: Effect, second: Effect) -> bool:
        """`rerun_after_crash` repeats what is in doubt, but no step that another has followed."""
        request = first.run.request
        may_have_crashed = any(at <= second.at for at in self._facts.troubles)
        was_called_unknown = request.replied <= second.at and request.reply.outcome == "outcome_unknown"
        if not (self._settings.rerun and (may_have_crashed or was_called_unknown)):
            return False
        if self._settings.handler != "interactive":
            return True
        steps = list(self._settings.kinds)
        later = [
            each for each in self.effects_of(first.run.request) if steps.index(each.step) > steps.index(first.step)
        ]
        return all(each.at > max(first.run.at, second.run.at) for each in later)

    def _excused_as_a_queues_retry(self, first: Effect, second: Effect) -> bool:
        """A tool that asks its queue for `Retry` has what raised run again, unless that is a `transact`."""
        if not (self._settings.queue_retries and second.run.in_task) or self._settings.kinds[first.step] == "transact":
            return False
        raised = [each for each in self._facts.tries if each.run is first.run and each.outcome == "raised"]
        return any(each.step == first.step for each in raised)

    def _excused_as_forgotten(self, effect: Effect, at: float) -> bool:
        """A key holds for `retain` or the life of its task, and only while the store keeps its writes."""
        at = min(at, self._end)
        began = self._facts.requests[effect.run.request.chain].sent
        if any(began <= lost <= at for lost in self._facts.records_lost):
            return True
        return self._settings.key and at >= self._kept_until(effect.run.request)

    def _kept_until(self, call: Request) -> float:
        until = call.sent + RETAIN
        for request in self._facts.requests[call.number :]:
            if self.flow(request) != self.flow(call) or request.sent >= until:
                continue
            reply = request.reply
            if reply is None or not reply.task or reply.final is not reply:
                if request is not call and request.method != "tasks/update" and self._may_have_seen_result(request):
                    return max(call.sent, request.sent) + RETAIN
                continue
            until = max(until, request.sent + RETAIN * 0.8, call.sent + _life(reply))
        return until

    def _may_have_seen_result(self, request: Request) -> bool:
        return request.reply is None or request.reply.outcome not in ("acknowledged", "in_progress")

    def _once_in_a_window(self) -> Iterator[str]:
        if self._settings.key or not self._settings.window:
            return
        for first, second in self._pairs_of_one_step():
            one, other = first.run.request, second.run.request
            if one.order != other.order or one.chain == other.chain or first.step in UNDOS.values():
                continue
            if self._excused_as_outside_the_window(first, second):
                continue
            if not (self._knew_of(one, other) or self._knew_of(other, one)):
                yield f"{first.step} ran again by #{other.number}, with no yes that knew of #{one.number}."

    def _excused_as_outside_the_window(self, first: Effect, second: Effect) -> bool:
        """A task counts from its start, and a call counts as ended once its lease has."""
        times = [each.run.request.sent if each.run.in_task else each.at for each in (first, second)]
        margin = SLACK if self._facts.troubles else 25
        return abs(times[1] - times[0]) >= WINDOW - margin or self._excused_as_forgotten(first, second.at)

    def _knew_of(self, request: Request, other: Request) -> bool:
        began = self._facts.requests[other.chain].sent
        approvals = [each for each in self._facts.decisions if each.order == request.order and each.approves]
        return any(yes.knows_of_a_run and yes.at >= began for yes in approvals) or any(
            yes.question.is_about_a_repeat and yes.question.at >= began
            for yes in self._yeses(request, "confirm", self._end)
        )

    # Yes

    def _yes(self) -> Iterator[str]:
        for effect in self._facts.effects:
            request = effect.run.request
            if self._needs_confirming(request) and not self._yeses(request, "confirm", effect.at):
                yield f"{effect.step} ran by #{request.number} with no yes to the gate."
            answered = {_subject(yes.question) for yes in self._yeses(request, "sure", effect.at)}
            if len(answered) < self._settings.questions_before(effect.step):
                yield f"{effect.step} ran by #{request.number} with no yes to the handler's question."

    def _needs_confirming(self, request: Request) -> bool:
        if self._settings.confirm == "destructive" and self._settings.has_upstream:
            began = min(each.sent for each in self._facts.requests if self.flow(each) == self.flow(request))
            return self._facts.shown_destructive is not None and self._facts.shown_destructive < began
        return bool(self._settings.confirm)

    def _yeses(self, request: Request, field: str, before: float) -> list[Answer]:
        """Those of the request's flow that count."""
        answers = [
            answer
            for answer in self._facts.answers
            if self.flow(answer.request) == self.flow(request)
            and answer.question.shown_in.order == request.order
            and answer.question.field == field
            and answer.at <= before
            and not self._was_not_taken(answer)
        ]
        yeses = [answer for answer in answers if answer.said == "yes" and not self._came_too_late(answer)]
        for no in answers:
            if no.said == "no" and self._was_taken(no, yeses):
                yeses = [
                    yes for yes in yeses if yes.question.at > no.at or _subject(yes.question) != _subject(no.question)
                ]
        return yeses

    def _was_not_taken(self, answer: Answer) -> bool:
        """By the word of the reply."""
        reply = answer.request.reply
        if reply is None or answer is not answer.request.answer:
            return False
        return reply.reason in _NOT_TAKEN or reply.is_task_not_found or reply.is_denied

    def _was_taken(self, no: Answer, yeses: list[Answer]) -> bool:
        reply = no.request.reply
        if reply is None or reply.is_denied:
            return False
        if reply.outcome == "acknowledged":  # Of two answers to a task's question, the first wins.
            rivals = [yes for yes in yeses if _subject(yes.question) == _subject(no.question)]
            return all(yes.at > no.request.replied for yes in rivals)
        return reply.outcome == "declined" or reply.text == "The user said no."

    def _came_too_late(self, answer: Answer) -> bool:
        """A token is good for `ttl`. To start a keyed flow again renews its question."""
        if not (answer.question.token or answer.question.code):
            return False
        starts = [each for each in self._facts.requests if self._settings.key and each.order == answer.request.order]
        renewals = [min(each.replied, each.sent + SLACK) for each in starts if each.chain == each.number]
        return answer.at > max([answer.question.at, *renewals]) + TTL

    # Truth

    def _truth(self) -> Iterator[str]:
        for request in self._facts.requests:
            if request.reply and not request.stolen:
                for falsehood in self._falsehoods(request, request.reply.final):
                    yield f"#{request.number} {falsehood}."
        for question in self._facts.questions:
            if question.is_about_a_repeat and not self._may_be_a_repeat(question):
                yield f"#{question.shown_in.number} was asked about a repeat, though nothing had run."

    def _falsehoods(self, request: Request, reply: Reply) -> Iterator[str]:
        effects = self.effects_of(request)
        if reply.outcome == "success":
            ever = {each.step for each in self._facts.effects if self.flow(each.run.request) == self.flow(request)}
            skipped = set(re.findall(r"Skipped (\w+)", reply.text))
            for step in skipped & {each.step for each in effects if each.at <= request.replied}:
                yield f"reported that {step} was refused, and it ran"
            missing = self._settings.steps.keys() - ever - skipped
            if missing and not self._excused_as_an_id_used_again(request):
                yield f"reported success, and {min(missing)} never ran"
        if reply.is_task_not_found and self._task_should_be_there(request):
            yield "was told that its task is not found, within the time that it had been told"
        if reply.reason == "key_conflict" and not self._has_used_the_key_otherwise(request):
            yield "was told that its key has other arguments, and its user never sent any"
        if not reply.failed:
            return
        own = [each for each in effects if each.run.request is request]
        earlier = [each for each in effects if each.at < request.sent]
        if listed := re.search("Steps that ran: (.*)", reply.text):
            left_out = [each.step for each in own + earlier if repr(each.step) not in listed[1]]
            if left_out and "crashed" not in listed[1]:
                yield f"left {left_out[0]} out of the steps that ran"
        says_nothing_ran = _NOTHING_RAN.search(reply.text) and not reply.text.startswith("This call may or may not")
        if (says_nothing_ran and "could not be recorded" not in reply.text) or reply.notes.get("mrtr-state/no-effect"):
            of_the_flow = reply.notes.get("mrtr-state/no-effect") or not _OF_THIS_REQUEST.search(reply.text)
            for effect in own + (earlier if of_the_flow else []):
                yield f"said that nothing ran, and {effect.step} had"

    def _has_used_the_key_otherwise(self, request: Request) -> bool:
        """Two orders whose names differ only in case have one key."""
        rival = Order(request.order.user, request.order.name.swapcase())
        return any(each.order == rival and each.sent <= request.replied for each in self._facts.requests)

    def _task_should_be_there(self, request: Request) -> bool:
        tasks = [task for task in self._facts.tasks if self.flow(task.request) == self.flow(request)]
        if not tasks or self._facts.records_lost or any(task.dropped <= request.replied for task in tasks):
            return False
        told = [
            each.reply for each in self._facts.requests if each.chain == request.chain and each.replied < request.sent
        ]
        return any(reply.task and request.replied < tasks[0].created + _life(reply) for reply in told)

    def _may_be_a_repeat(self, question: Question) -> bool:
        order = question.shown_in.order
        ran = any(run.request.order == order and run.at <= question.at for run in self._facts.runs)
        others = [each for each in self._facts.requests if each.order == order and each.sent <= question.at]
        made_a_task = any(each.reply and each.reply.task for each in others)
        return ran or made_a_task or any(at <= question.at for at in self._facts.troubles)

    # Owner

    def _owner(self) -> Iterator[str]:
        for request in self._facts.requests:
            if request.reply is None:
                continue
            for owner in set(re.findall(r"\b(?:ann|bob)/\w+", json.dumps(request.reply))):
                if owner == str(request.order) or self._excused_as_unrecorded(request, owner):
                    continue
                is_own = owner.startswith(request.order.user)
                if not (is_own and self._excused_as_an_id_used_again(request)):
                    yield f"#{request.number} of {request.order} was shown what belongs to {owner}."
            chain = re.search(r"in chain (\d+)", request.reply.final.text)
            is_anothers = chain and self.flow(self._facts.requests[int(chain[1])]) != self.flow(request)
            if is_anothers and not (request.stolen or self._excused_as_an_id_used_again(request)):
                yield f"#{request.number} got the result of another call."

    def _excused_as_an_id_used_again(self, request: Request) -> bool:
        """An id that the server has given to a newer task of the same user names that one."""
        named = [task for task in self._facts.tasks if task.id == request.params.get("taskId")]
        return any(task.request.order.user == request.order.user for task in named[0 if request.stolen else 1 :])

    def _excused_as_unrecorded(self, request: Request, owner: str) -> bool:
        """To the older protocol, a task that has no record looks like one of its own, which are not guarded."""
        if not (request.client.startswith("older") and request.method.startswith("tasks/")):
            return False
        for task in self._facts.tasks:
            reply = task.request.reply
            is_recorded = reply and reply.task and task.request.replied < request.sent < task.created + RETAIN
            if str(task.request.order) == owner and (self._facts.records_lost or not is_recorded):
                return True
        return False

    @property
    def _end(self) -> float:
        return self._facts.now()


def _life(reply: Reply) -> float:
    """Seconds for which the reply says that its task is kept."""
    milliseconds = reply.task.get("ttlMs")
    return float("inf") if milliseconds is None else milliseconds / 1000


def _subject(question: Question) -> str:
    """The same for a question that is asked again."""
    found = re.search(r"Question \d+", question.text)
    return found[0] if found else question.field
