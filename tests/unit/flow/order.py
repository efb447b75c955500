"""A flow whose steps fail, or kill their worker, where a test tells them to."""

import asyncio
from collections import defaultdict

import sqlalchemy as sa

from examples.rig.wire import accept
from mrtr_state import Flow, NoEffect, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.core.ledger.records import Closure
from mrtr_state.guard import endpoints_of
from tests.desk import says

DAY = 86_400
DIES_BEFORE, DIES_AFTER = "dies before", "dies after"


class Order:
    """Each of a step's `mishaps` decides one try. A `NoEffect` comes before the effect, any other exception after."""

    def __init__(self, desk, folder):
        self.desk, self.effects, self.mishaps = desk, [], defaultdict(list)
        self.books = sa.create_engine(f"sqlite:///{folder}/books.db")
        self.no_books = sa.create_engine(f"sqlite:///{folder}/later/books.db")
        self.use(self.checkout)

    async def checkout(self, flow: Flow):
        await flow.ensure("hold", self.act, "hold")
        flow.on_failure(flow.ensure, "release", self.act, "release")
        await flow.step("book", self.act, "book")
        flow.on_failure(flow.step, "void", self.act, "void")
        await flow.ensure("pay", self.act, "pay")
        flow.keep()
        await flow.step("mail", self.act, "mail")
        return "Ordered."

    def use(self, fn, *, resume=True, key="k"):
        flow = interactive(fn, resume=resume)

        async def raising(call):
            return says(str(await flow()))

        async def as_a_framework(call):
            try:
                return await raising(call)
            except Exception as error:
                return says(f"Failed: {error}.", isError=True)

        self.raising, self.leg = raising, {"handler": as_a_framework, "idempotency_key": key}

    def goes_wrong(self, **mishaps):
        for step, mishap in mishaps.items():
            self.mishaps[step].append(mishap)

    async def act(self, what: str) -> str:
        mishap = self.mishaps[what].pop(0) if self.mishaps[what] else None
        if isinstance(mishap, NoEffect):
            raise mishap
        await asyncio.sleep(100 * (mishap == DIES_BEFORE))
        self.effects.append(what)
        await asyncio.sleep(100 * (mishap == DIES_AFTER))
        if isinstance(mishap, Exception):
            raise mishap
        return what

    def write(self, connection, what: str) -> str:
        if self.mishaps[what]:
            raise self.mishaps[what].pop(0)
        self.effects.append(what)
        return what

    def send(self, *sent, **options):
        return self.desk.leg(*sent, **self.leg | options)

    def answer(self, question, said=True):
        return self.send(question.token, answers(question, said))

    async def crash(self, *sent):
        await self.desk.crash(*sent, **self.leg)
        await asyncio.sleep(31)

    @property
    def ledger(self):
        return endpoints_of(self.desk.a).config.ledger

    @property
    def record(self):
        return self.ledger.records, bytes.fromhex(self.desk.writes[0].id)

    def show(self):
        return operator.show(*self.record, self.ledger.now())

    async def is_stuck(self):
        return (await self.show())["stuck"]

    def settle(self, step, result=None):
        return operator.settle(*self.record, step, result, self.ledger.now(), rerun_handler=True)

    def resolve(self):
        return operator.resolve(*self.record, Closure("olga", "Paid by hand."), self.ledger.now())

    def free(self, **options):
        return operator.free(*self.record, self.ledger.now(), **options)


def answers(question, said):
    return {key: accept(**{key: said}) for key in question.questions}
