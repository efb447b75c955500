"""Resuming handlers under crashes, pauses, lost and late writes, and an operator who settles."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from contextvars import ContextVar

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from mrtr_state import Call, Flow, interactive
from mrtr_state.guard.guard import doors_of
from mrtr_state.guard.keys import flow_id
from mrtr_state.ledger import operator
from tests.desk import Desk, VirtualTime, says

LEASE = 6
workers, keys, pauses = (
    st.integers(0, 2),
    st.sampled_from("aab"),
    st.sampled_from([0, 0.0015, 0.0025, 0.5, 1.5, 2.5, 3.5]),
)
awake = ContextVar("awake")


class Recovery(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.patches, self.loop = pytest.MonkeyPatch(), asyncio.new_event_loop()
        self.patches.setattr("mrtr_state.ledger.records._DEADLINE", 1000)  # A paused process has no timers.
        self.desk = Desk(VirtualTime(self.loop, self.patches), ttl=10_000, lease=LEASE, wait=2)
        self.workers = [self.boot() for _ in range(3)]
        self.effects, self.payments, self.requests = Counter(), defaultdict(set), []

    def boot(self):
        worker = self.desk.worker()
        worker.awake, worker.stalls, swap = asyncio.Event(), False, worker.link.swap
        worker.awake.set()

        async def pausable(id, expected, *args, claim=False, **kwargs):
            if claim and expected and worker.stalls:  # between its read of a dead leg and its takeover
                worker.awake.clear()
            await worker.awake.wait()
            return await swap(id, expected, *args, claim=claim, **kwargs)

        worker.link.swap = pausable
        return worker

    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    async def slowly(self):
        await asyncio.sleep(0.5)
        await awake.get().wait()

    async def act(self, key: str, step: str, downstream: str = "") -> str:
        await self.slowly()
        self.effects[key, step] += 1
        self.payments[key].update([downstream] if downstream else [])
        await self.slowly()
        return step

    @rule(worker=workers, key=keys, pause=pauses)
    def call(self, worker, key, pause):
        @interactive(resume=True)
        async def refund(flow: Flow):
            await flow.ensure("pay", self.act, key, "pay", flow.idempotency_key("pay"))
            await self.slowly()
            return [await flow.step(step, self.act, key, step) for step in ("book", "mail")]

        async def handler(call):
            return says(" ".join(await refund()))

        async def go(guard):
            awake.set(guard.awake)
            return await self.desk.leg(on=guard, handler=handler, idempotency_key=key)

        self.requests.append((key, self.workers[worker], self.loop.create_task(go(self.workers[worker]))))
        self.wait(pause)

    @rule(seconds=st.sampled_from([1, LEASE + 1]))
    def time_passes(self, seconds):
        self.wait(seconds)

    @rule(worker=workers, paused=st.booleans(), pause=pauses)
    def a_worker_pauses_or_wakes(self, worker, paused, pause):
        self.workers[worker].stalls = False
        self.workers[worker].awake.clear() if paused else self.workers[worker].awake.set()
        self.wait(pause)

    @rule(key=keys, first=pauses, second=pauses)
    def a_paused_worker_wakes_just_as_its_successor_takes_over(self, key, first, second):
        """The single rules rarely line up like this."""
        self.call(0, key, first)
        self.a_worker_pauses_or_wakes(0, True, LEASE + 1)
        self.workers[1].stalls = True
        self.call(1, key, 0.1)
        self.a_worker_pauses_or_wakes(0, False, second)
        self.a_worker_pauses_or_wakes(1, False, 5)

    @rule(worker=workers, faults=st.lists(st.sampled_from([None, "lost request", "lost reply", "hang"]), max_size=4))
    def the_store_falters(self, worker, faults):
        self.workers[worker].link.faults[:] = faults

    @rule(worker=workers)
    def a_write_lands_late(self, worker):
        if late := self.workers[worker].link.late:
            self.loop.run_until_complete(late.pop(0)())

    @rule(worker=workers)
    def a_worker_dies(self, worker):
        for _, guard, task in self.requests:
            if guard is self.workers[worker]:
                task.cancel()
        self.loop.run_until_complete(self.desk.clock.kill(self.workers[worker]))
        self.workers[worker] = self.boot()

    @rule(key=keys)
    def the_operator_stops_the_workers_and_settles_truthfully(self, key):
        for worker in range(3):
            self.a_worker_dies(worker)
        self.wait(LEASE + 1)
        ledger, call = doors_of(self.desk.a).config.ledger, Call("tools/call", "book", {}, principal="alice")
        for step in ("book", "mail"):
            result = f'"{step}"'.encode() if self.effects[key, step] else None
            with contextlib.suppress(ValueError):
                settling = operator.settle(
                    ledger.records, flow_id("desk", call, key), step, result, ledger.now(), rerun_handler=False
                )
                self.loop.run_until_complete(settling)

    @invariant()
    def a_step_runs_once_and_a_payment_keeps_its_key(self):
        assert all(count <= 1 for (_, step), count in self.effects.items() if step != "pay")
        assert all(len(each) <= 1 for each in self.payments.values())

    @invariant()
    def a_success_has_all_its_effects(self):
        for key, _, task in self.requests:
            if task.done() and not task.cancelled() and not (reply := task.result()).reason:
                assert reply.text == "book mail" and all(self.effects[key, step] for step in ("pay", "book", "mail"))

    def teardown(self):
        for worker in self.desk.guards:
            self.loop.run_until_complete(self.desk.clock.kill(worker))
        for task in asyncio.all_tasks(self.loop):
            task.cancel()
        self.wait(1)
        self.loop.close()
        self.patches.undo()


TestRecovery = Recovery.TestCase
TestRecovery.settings = settings(max_examples=2 * settings.default.max_examples, stateful_step_count=20)
