"""Real guards under random clients and faults, held to the promises in SECURITY.md and to nothing else."""

import asyncio
import itertools
from collections import Counter, defaultdict
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from examples.rig.wire import accept
from mrtr_state import Policy
from tests.desk import BASALT, CINDER, KEY, OTHER_KEY, Desk, VirtualTime, asks, says

TTL, LEASE, RETAIN = 60, 6, 200
RINGS = [[KEY], [KEY, OTHER_KEY], [OTHER_KEY, KEY], [OTHER_KEY]]

workers = st.integers(0, 2)
recent = st.sampled_from([-1, -1, -1, -2, -3, 0])
answers = st.sampled_from([CINDER, CINDER, CINDER, BASALT, {"room": accept(room="atlantis")}, {"other": accept()}])
pauses = st.sampled_from([0, 0.0015, 0.01, 0.01, 1])
current = ContextVar("request")


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.loop = pytest.MonkeyPatch(), asyncio.new_event_loop()
        self.clock = VirtualTime(self.loop, self.patches)
        self.desk = Desk(self.clock, ttl=TTL, lease=LEASE, wait=4, policy=Policy(retain=RETAIN))
        self.stages, self.numbers = [0, 0, 0], itertools.count()
        self.workers = [self.boot(number) for number in range(3)]
        self.requests, self.questions, self.runs = [], [], []
        self.saved, self.lost_writes_at = {}, []

    def boot(self, number):
        return self.desk.worker(keys=RINGS[self.stages[number]], backend=("sealed", "opaque")[number % 2])

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    async def handler(self, call):
        flow, asked = (call.state or f"{next(self.numbers)}:0").split(":")
        last = int(asked) == call.arguments["rounds"]
        run = SimpleNamespace(request=current.get(), call=call, flow=flow, leg=int(asked), last=last, at=self.clock())
        self.runs.append(run)
        await asyncio.sleep(call.arguments["seconds"])
        return says(f"{call.principal} {next(self.numbers)}") if last else asks(state=f"{flow}:{int(asked) + 1}")

    def send(self, worker, user, arguments, token=None, answers=None):
        request = SimpleNamespace(user=user, arguments=arguments, token=token, answers=answers, reply=None)
        request.sent, request.guard, request.key = self.clock(), self.workers[worker], arguments.get("idempotency_key")

        async def go():
            current.set(request)
            options = {"on": request.guard, "handler": self.handler, "call": {"principal": user}}
            request.reply = await self.desk.leg(token, answers, **options, **arguments)
            request.received = self.clock()
            if request.reply.token:
                self.questions.append(request)

        request.task = self.loop.create_task(go())
        self.requests.append(request)
        return request

    @initialize(keyed=st.booleans(), worker=workers, seconds=st.sampled_from([0, 2]))
    def begin(self, keyed, worker, seconds):
        self.start(worker, "ann", "1" if keyed else None, 1, seconds, 3)

    @rule(
        worker=workers,
        user=st.sampled_from(["ann", "bob"]),
        key=st.sampled_from([None, "1", "2"]),
        rounds=st.integers(0, 2),
        seconds=st.sampled_from([0, 0, 2, 2 * LEASE]),
        pause=pauses,
    )
    def start(self, worker, user, key, rounds, seconds, pause):
        self.send(worker, user, {"idempotency_key": key, "rounds": rounds, "seconds": seconds})
        self.wait(pause)

    @rule(worker=workers, which=recent, fresh=st.booleans(), pause=pauses)
    def resend_or_start_again(self, worker, which, fresh, pause):
        old = self.requests[which % len(self.requests)]
        self.send(worker, old.user, old.arguments, *(() if fresh else (old.token, old.answers)))
        self.wait(pause)

    @precondition(lambda self: self.questions)
    @rule(copies=st.lists(st.tuples(workers, answers), min_size=1, max_size=3), which=recent, pause=pauses)
    def answer(self, copies, which, pause):
        asked = self.questions[which % len(self.questions)]
        for worker, each in copies:
            self.send(worker, asked.user, asked.arguments, asked.reply.token, each)
        self.wait(pause)

    @precondition(lambda self: self.questions)
    @rule(worker=workers, which=recent, as_other_user=st.booleans())
    def misuse_a_token(self, worker, which, as_other_user):
        asked = self.questions[which % len(self.questions)]
        changed = asked.arguments | {"more": next(self.numbers)}
        user, arguments = (f"not-{asked.user}", asked.arguments) if as_other_user else (asked.user, changed)
        request = self.send(worker, user, arguments, asked.reply.token, CINDER)
        self.wait(5)
        assert request.reply.reason in ("invalid_request_state", "store_unavailable", "outcome_unknown")
        assert not [run for run in self.runs if run.request is request]

    @rule(seconds=st.sampled_from([1, LEASE + 1, LEASE + 1, TTL - 1, RETAIN]))
    def time_passes(self, seconds):
        self.wait(seconds)

    @rule(which=recent)
    def a_client_hangs_up(self, which):
        self.requests[which % len(self.requests)].task.cancel()

    @rule(worker=workers, faults=st.lists(st.sampled_from([None, "lost request", "lost reply", "hang"]), max_size=4))
    def the_store_falters(self, worker, faults):
        self.workers[worker].link.faults[:] = faults

    @precondition(lambda self: any(guard.link.late for guard in self.desk.guards))
    @rule()
    def a_write_lands_late(self):
        late = next(guard.link.late for guard in self.desk.guards if guard.link.late)
        self.loop.run_until_complete(late.pop(0)())

    @rule(worker=workers, rotate=st.booleans())
    def a_worker_dies_and_maybe_comes_back_with_the_next_keys(self, worker, rotate):
        dead = self.workers[worker]
        dead.link.down = True
        for request in self.requests:
            if request.guard is dead:
                request.task.cancel()
        self.loop.run_until_complete(self.clock.kill(dead))
        if rotate:
            self.stages[worker] = min(min(self.stages) + 1, 3)
        self.workers[worker] = self.boot(worker)

    @rule(roll_back=st.booleans())
    def the_store_saves_or_rolls_back(self, roll_back):
        if roll_back:
            self.desk.restore(self.saved)
            self.lost_writes_at.append(self.clock())
        else:
            self.saved = self.desk.snapshot()

    @precondition(lambda self: self.questions)
    @rule(worker=workers, other=workers, fault=st.sampled_from(["crash", "rollback"]), fresh=st.booleans())
    def a_fault_hits_a_leg_that_then_comes_again(self, worker, other, fault, fresh):
        """The single rules rarely line up like this."""
        self.the_store_saves_or_rolls_back(False)
        self.answer([(worker, CINDER)], -1, 1)
        if fault == "crash":
            self.a_worker_dies_and_maybe_comes_back_with_the_next_keys(worker, False)
        else:
            self.the_store_saves_or_rolls_back(True)
        self.wait(LEASE + 1)
        self.resend_or_start_again(other, -1, fresh, 1)

    @rule(first=workers, second=workers, keyed=st.booleans())
    def promise_6_a_correct_client_notices_nothing(self, first, second, keyed):
        for worker in (first, second):
            self.workers[worker].link.faults.clear()
        arguments = {"idempotency_key": (keyed and f"new {next(self.numbers)}") or None, "rounds": 1, "seconds": 0}
        asked = self.send(first, "cat", arguments)
        self.wait(0.1)
        done = self.send(second, "cat", arguments, asked.reply.token, CINDER)
        self.wait(0.1)
        assert (done.reply.text[:3], done.reply.replayed) == ("cat", False)

    @invariant()
    def promise_1_a_token_works_only_for_its_binding_and_until_its_expiry(self):
        first = {run.flow: run.request for run in self.runs if run.leg == 0}
        for run in (run for run in self.runs if run.leg):
            sent, began = run.request, first[run.flow]
            assert (sent.user, sent.arguments) == (began.user, began.arguments)
            issued = [each.received for each in self.questions if each.reply.token == sent.token][:1]
            # To start a keyed flow again renews its question.
            issued += [each.sent + 9 for each in self.requests if sent.key and each.key == sent.key and not each.token]
            assert run.at < max(issued) + TTL + 0.1
        for request in self.finished():
            assert request.reply.text.split()[0] == request.user

    @invariant()
    def promise_2_a_handler_sees_only_valid_answers_to_its_questions(self):
        assert all(run.call.answers in ([CINDER, BASALT] if run.leg else [None]) for run in self.runs)

    @invariant()
    def promises_3_and_5_each_question_is_answered_once_whatever_fails(self):
        assert set(Counter((run.flow, run.leg) for run in self.runs).values()) <= {1}
        texts = defaultdict(set)
        for request in self.finished():
            texts[request.token or id(request)].add((request.reply.text, str(request.answers)))
        assert all(len(each) == 1 for each in texts.values())

    @invariant()
    def promise_4_a_key_runs_once_while_the_store_keeps_its_writes(self):
        began = {}
        for run in (run for run in self.runs if run.leg == 0 and run.request.key):
            before = began.get(owner := (run.request.user, run.request.key), -RETAIN)
            assert run.at - before >= RETAIN - 0.1 or any(before - 5 <= at <= run.at for at in self.lost_writes_at)
            began[owner] = run.at

    @invariant()
    def store_unavailable_means_no_effect_and_nothing_else_escapes(self):
        for run in self.runs:
            assert not (run.last and run.request.reply and run.request.reply.reason == "store_unavailable")
        for request in self.requests:
            assert not request.task.done() or request.task.cancelled() or request.task.exception() is None

    def finished(self):
        return [each for each in self.requests if each.reply and not each.reply.token and not each.reply.reason]

    def teardown(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.wait(1)
        self.loop.run_until_complete(self.desk.close())
        self.loop.close()
        self.patches.undo()


TestFleet = Fleet.TestCase
TestFleet.settings = settings(max_examples=3 * settings.default.max_examples, stateful_step_count=40)
