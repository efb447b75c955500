"""Two worker processes of the teller on one store, and the effects that they really had."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack

from examples.rig import processes
from examples.rig.wire import accept
from tests.desk import KEY
from tests.programs import node

THREE = {"count": accept(count=3)}


def proxy(upstream, *options, env=None):
    return processes.python("mrtr_state", "proxy", upstream, "--audience", "teller", *options, env=env)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


class Tellers(ExitStack):
    def __init__(self, folder, store, kind="lowlevel", **options):
        super().__init__()
        self.kind, self._file, self._options = kind, folder / "effects", options
        self._file.touch()
        self.env = {"MRTR_STATE_KEYS": KEY, "MRTR_STATE_STORE": store, "TELLER_EFFECTS": str(self._file)}

    def __enter__(self):
        with ExitStack() as unless_ready:
            unless_ready.callback(self.close)
            if self.kind == "proxy":
                self.upstream = processes.Process(node(), "tests/js/teller.ts", "{port}", env=self.env)
                self.enter_context(self.upstream).ready()
            self.a, self.b = (worker.ready() for worker in [self.worker(), self.worker()])
            unless_ready.pop_all()
        return self

    def worker(self, **env):
        env = self.env | {"TELLER_GUARD": json.dumps(self._options)} | env
        if self.kind == "proxy":
            flags = [f"--{name}={value}" for name, value in self._options.items()]
            return self.enter_context(proxy(self.upstream.url, "--principal-header", "x-user", *flags, env=env))
        return self.enter_context(processes.python("tests.servers.teller", self.kind, env=env))

    def effects(self, tag):
        lines = (line.split() for line in self._file.read_text().splitlines())
        return [int(count) for each, count in lines if each == tag]

    def effects_by_tag(self):
        return Counter(self._file.read_text().split()[::2])

    def flow(self, wire, tag, tool="act", **arguments):
        return Flow(self, wire, {"tag": tag, **arguments}, tool)


class Flow:
    """The legs of one call of a tool. The first goes to worker a, and the others to b."""

    def __init__(self, tellers, wire, arguments, tool="act"):
        self.tellers, self.wire, self.arguments, self.tool, self.token = tellers, wire, arguments, tool, None

    @property
    def effects(self):
        return self.tellers.effects(self.arguments["tag"])

    async def start(self, on=None, **options):
        reply = await self.wire.call((on or self.tellers.a).url, self.tool, self.arguments, **options)
        self.token = reply.token or self.token
        return reply

    async def answer(self, answers=THREE, on=None, **options):
        return await self.wire.call(
            (on or self.tellers.b).url, self.tool, self.arguments, self.token, answers, **options
        )

    async def running(self, on=None):
        """Start the last leg, and return its task once the handler has had its effect."""
        await self.start()
        leg = asyncio.create_task(self.answer(on=on))
        await until(lambda: self.effects)
        return leg
