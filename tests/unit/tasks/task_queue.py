"""A queue in memory, whose worker is guarded. The test says when it delivers a run."""

import asyncio

import pytest

from examples.rig.wire import Reply
from mrtr_state import Call, Flow, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.tasks.worker import Delivery, deliver
from tests.desk import says
from tests.unit.tasks.office import DECLARED

GONE = {"error": {"code": -32602, "message": "Task not found"}}


class Queue:
    """Each of its tasks has an id of its own. `latest` is the one that a method acts on."""

    def __init__(self, office):
        self.office, self.desk, self.tasks = office, office.desk, office.endpoint().tasks
        self.accounts, self.effects, self.stalls = {}, [], True
        office.has_guarded_worker, office.request = True, self.request

    @property
    def latest(self):
        return f"T{self.office.made}"

    @property
    def records(self):
        return self.tasks.ledger.records

    @property
    def key(self):
        return bytes.fromhex(self.desk.writes[0].id)

    async def request(self, method, params):
        account = self.accounts.get(params.get("taskId", self.latest))
        return {"result": account} if account else GONE

    async def call(self, key="k", **arguments):
        async def make(call):
            self.office.made += 1
            self.accounts[self.latest] = {"taskId": self.latest, "status": "working", "ttlMs": 1000}
            return {"result": {"resultType": "task", **self.accounts[self.latest]}}

        call = Call(
            "tools/call", "book", {"idempotency_key": key, **arguments}, principal="alice", capabilities=DECLARED
        )
        return Reply(await self.office.endpoint().serve(call, self.office.running(make)))

    async def poll(self):
        call = Call("tasks/get", self.latest, {}, principal="alice", capabilities=DECLARED)
        return Reply(await self.office.endpoint().serve(call, self.office))

    async def run(self, number=1, state=None, answers=None, *, on=None, handler=None, **more):
        delivery = Delivery(self.latest, number, state, answers, **more)
        ending = await deliver(self.office.endpoint(on).tasks, delivery, self.office.running(handler or self.book))
        return ending.error or Reply(ending.reply)

    async def act(self, what: str) -> str:
        self.effects.append(what)
        await asyncio.sleep(5 * (what == "pay" and self.stalls))
        return what

    async def book(self, call):
        @interactive(resume=True)
        async def book(flow: Flow):
            for step in ("hold", "pay", "mail"):
                await flow.step(step, self.act, step)
            return "Booked."

        return says(await book())

    async def crash(self, **options):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self.run(**options), 1)
        self.stalls = False
        await asyncio.sleep(31)

    def end(self, reply):
        self.accounts[self.latest] |= {"status": "completed", **reply}

    async def die_in_a_step(self):
        await self.call()
        await self.crash()
        self.end(reply := await self.run())
        return reply

    async def settle(self, record=None):
        await operator.settle(
            self.records, record or self.key, "pay", b'"pay"', self.tasks.ledger.now(), rerun_handler=False
        )

    async def stuck(self):
        return [each for each in await self.desk.listing() if each["stuck"]]

    def run_key(self, number=1):
        return self.tasks.records.run_key(self.latest, number)

    def lose_the_tasks_record(self):
        del self.desk.store._rows[self.tasks.records.key(self.latest).hex()]
