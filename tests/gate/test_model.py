"""The gate under random clients and faults. Every run must be paid for by a yes, or by an empty window."""

import asyncio
from contextvars import ContextVar
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from mrtr_state import Policy
from tests.desk import Desk, VirtualTime, says
from tests.gate.calls import MUTE, NO, YES, code_of

WINDOW, LEASE = 20, 6
workers, recent = st.integers(0, 1), st.sampled_from([-1, -1, -2, -3, 0])
pauses = st.sampled_from([0, 0.0015, 0.01, 1, 3])
current = ContextVar("request")


class Gate(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.loop = pytest.MonkeyPatch(), asyncio.new_event_loop()
        self.desk = Desk(VirtualTime(self.loop, self.patches), ttl=60, lease=LEASE, wait=4)
        self.requests, self.questions, self.runs = [], [], []

    @initialize(confirm=st.booleans())
    def begin(self, confirm):
        self.confirm = confirm
        self.desk.configure(policy=Policy(confirm=confirm, repeat_window=WINDOW, relay=True))
        self.workers = [self.desk.worker(backend=backend) for backend in ("sealed", "opaque")]

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    async def handler(self, call):
        assert (call.answers, call.state, call.arguments) == (None, None, {})
        self.runs.append(SimpleNamespace(request=current.get(), at=self.desk.clock()))
        await asyncio.sleep(2)
        return says("done")

    def send(self, worker, mute, asked=None, answers=None):
        request = SimpleNamespace(mute=mute, asked=asked, answers=answers, reply=None, sent=self.desk.clock())

        async def go():
            current.set(request)
            options = {"on": self.workers[worker], "handler": self.handler, "call": MUTE if mute else {}}
            options |= {"confirmation_code": code_of(asked.reply)} if asked and mute else {}
            request.reply = await self.desk.leg(asked and asked.reply.token, answers, **options)
            request.received = self.desk.clock()
            if request.reply.token or request.reply.reason == "needs_confirmation":
                self.questions.append(request)

        request.task, request.guard = self.loop.create_task(go()), self.workers[worker]
        self.requests.append(request)

    @rule(callers=st.lists(st.tuples(workers, st.booleans()), min_size=1, max_size=3), pause=pauses)
    def call(self, callers, pause):
        for worker, mute in callers:
            self.send(worker, mute)
        self.wait(pause)

    @precondition(lambda self: self.questions)
    @rule(
        copies=st.lists(st.tuples(workers, recent, st.sampled_from([YES, YES, NO, {}])), min_size=1, max_size=3),
        pause=pauses,
    )
    def answer(self, copies, pause):
        for worker, which, answers in copies:
            asked = self.questions[which % len(self.questions)]
            self.send(worker, asked.mute, asked, YES if asked.mute else answers)
        self.wait(pause)

    @rule(seconds=st.sampled_from([3, LEASE + 1, WINDOW + 1]))
    def time_passes(self, seconds):
        self.wait(seconds)

    @precondition(lambda self: self.requests)
    @rule(which=recent)
    def a_client_hangs_up(self, which):
        self.requests[which % len(self.requests)].task.cancel()

    @rule(worker=workers, faults=st.lists(st.sampled_from([None, "lost request", "lost reply"]), max_size=4))
    def the_store_falters(self, worker, faults):
        self.workers[worker].link.faults[:] = faults

    @rule(worker=workers)
    def a_worker_dies(self, worker):
        for request in self.requests:
            if request.guard is self.workers[worker]:
                request.task.cancel()
        self.loop.run_until_complete(self.desk.clock.kill(self.workers[worker]))
        self.workers[worker] = self.desk.worker()

    @invariant()
    def each_run_has_a_yes_to_a_question_that_knew_of_the_last_run_or_an_empty_window(self):
        for before, run in zip([None, *self.runs], self.runs, strict=False):
            if asked := run.request.asked:
                assert run.request.answers == YES and (before is None or before.at <= asked.received)
            else:
                assert not self.confirm and (before is None or run.at - before.at >= WINDOW)

    @invariant()
    def a_success_is_never_reported_for_a_call_that_did_not_run(self):
        ran = [run.request for run in self.runs]
        for each in self.requests:
            assert not each.task.done() or each.task.cancelled() or each.task.exception() is None
            if each.reply and not each.reply.token and not each.reply.reason:
                assert any(each is other for other in ran) or (each.reply.replayed and each.asked and not each.mute)

    def teardown(self):
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.wait(1)
        self.loop.run_until_complete(self.desk.close())
        self.loop.close()
        self.patches.undo()


TestGate = Gate.TestCase
TestGate.settings = settings(max_examples=2 * settings.default.max_examples, stateful_step_count=30)
