"""A flow whose worker dies where a test tells it to."""

import asyncio

from mrtr_state import Flow, interactive
from mrtr_state.core.ledger import operator
from mrtr_state.guard import endpoints_of
from tests.desk import says


class Refund:
    """Three steps. The first run dies in `stall`, after that step's effect."""

    def __init__(self, desk, how="step", *, resume=True, stall="pay", key="k"):
        self.desk, self.effects, self.stall, self.failures = desk, [], stall, {}

        @interactive(resume=resume)
        async def refund(flow: Flow):
            await flow.step("hold", self.act, "hold")
            await self.pause("between")
            paid = await getattr(flow, how)("pay", self.act, "pay")
            await flow.step("mail", self.act, "mail")
            return f"paid {paid}"

        self.use(refund, key)

    def use(self, fn, key="k"):
        async def handler(call):
            return says(await fn())

        self.leg = {"handler": handler, "idempotency_key": key}

    async def act(self, what: str) -> int:
        if what in self.failures:
            raise self.failures.pop(what)
        self.effects.append(what)
        await self.pause(what)
        return 7

    async def pause(self, where):
        if where == self.stall:
            self.stall = None
            await asyncio.sleep(100)

    async def crash(self, *sent):
        await self.desk.crash(*sent, **self.leg)
        await asyncio.sleep(31)
        return self

    def retry(self, *sent, **options):
        return self.desk.leg(*sent, **self.leg, **options)

    @property
    def record(self):
        return endpoints_of(self.desk.a).config.ledger.records, bytes.fromhex(self.desk.writes[0].id)

    @property
    def now(self):
        return int(self.desk.clock.wall() * 1000)

    def settle(self, step="pay", result=None, rerun_handler=False):
        return operator.settle(*self.record, step, result, self.now, rerun_handler=rerun_handler)

    def show(self):
        return operator.show(*self.record, self.now)


ONCE, TWICE = ["hold", "pay", "mail"], ["hold", "pay", "pay", "mail"]
