"""Real guards on one memory store in virtual time, with a handler that counts its effects."""

import asyncio
import itertools
from contextvars import ContextVar
from types import SimpleNamespace

from examples.rig.wire import Reply, accept
from mrtr_state import Call, Guard
from mrtr_state.core.ledger import operator
from mrtr_state.guard import endpoints_of
from mrtr_state.stores import MemoryStore, StoreError

KEY, OTHER_KEY = "11" * 32, "22" * 32
ROOM = {
    "type": "object",
    "properties": {"room": {"type": "string", "enum": ["basalt", "cinder"]}},
    "required": ["room"],
}
CINDER, BASALT = {"room": accept(room="cinder")}, {"room": accept(room="basalt")}
INVALID = {
    "error": {"code": -32602, "message": "Invalid or expired requestState", "data": {"reason": "invalid_request_state"}}
}
_worker = ContextVar("worker")


def form(schema=ROOM, message="Which?"):
    return {"method": "elicitation/create", "params": {"message": message, "requestedSchema": schema}}


def asks(requests=None, state=None, **extra):
    requests = {"room": form()} if requests is None else requests
    return {"result": {"resultType": "input_required", "inputRequests": requests, "requestState": state, **extra}}


def says(text, **extra):
    return {"result": {"resultType": "complete", "content": [{"type": "text", "text": text}], **extra}}


def unmarked(reply):
    """The reply without what a replay adds."""
    result = reply.result
    meta = {name: value for name, value in result.pop("_meta", {}).items() if name != "mrtr-state/replayed"}
    return reply.get("error"), result, meta


def nested(levels):
    value = 0
    for _ in range(levels):
        value = [value]
    return value


class VirtualTime:
    """The loop jumps to its next timer, and the wall clock with it."""

    def __init__(self, loop, monkeypatch, start=1_800_000_000.0):
        self.elapsed, self._start, self._owners = 0.0, start, {}
        select = loop._selector.select

        def jump(timeout):
            self.elapsed += timeout or 0
            return select(None if timeout is None else 0)

        async def inline(fn, deadline):  # Time would race ahead of a thread.
            return fn()

        monkeypatch.setattr("mrtr_state.core.callbacks.in_thread", inline)
        monkeypatch.setattr(loop._selector, "select", jump)
        monkeypatch.setattr(loop, "time", self)
        loop.set_task_factory(self._task)

    def __call__(self):
        return self.elapsed

    def wall(self):
        return self._start + self.elapsed

    async def kill(self, worker):
        """End every task that a request to this worker has started, as the death of its process would."""
        worker.link.down = True
        while tasks := [task for task, owner in self._owners.items() if owner is worker]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=1)

    def _task(self, loop, work, **options):
        task = asyncio.Task(work, loop=loop, **options)
        self._owners[task] = _worker.get(None)
        task.add_done_callback(self._owners.pop)
        return task


class Link(MemoryStore):
    """One worker's way to the shared store. Each of `faults` decides the fate of one trip."""

    def __init__(self, desk):
        self.desk, self.faults, self.down, self.late = desk, [], False, []

    async def read(self, id):
        return await self._trip(lambda: self.desk.read(id))

    async def swap(self, *args, **kwargs):
        return await self._trip(lambda: self.desk.swap(*args, **kwargs))

    def _let_shrink(self, id, shrink):
        self.desk.store._let_shrink(id, shrink)

    async def _trip(self, go):
        self.desk.trips += 1
        fault = "lost request" if self.down else self.faults.pop(0) if self.faults else None
        await asyncio.sleep(0.001)
        if fault == "hang":
            self.late.append(go)
            await asyncio.sleep(3600)
        found = None if fault == "lost request" else await go()
        if fault:
            raise StoreError(fault)
        return found


class Desk:
    """`rounds` and `seconds` in the arguments say how often the handler asks, and how long its effect takes."""

    def __init__(self, clock, **options):
        self.store, self.trips, self.doubtful = MemoryStore(clock=clock), 0, set()
        self.effects, self.calls, self.guards, self.writes = [], [], [], []
        self._options, self._numbers = {"keys": KEY, "audience": "desk"} | options, itertools.count()
        self.clock = clock
        self.configure()

    def worker(self, **options):
        link = Link(self)
        guard = Guard(**{"store": link, "clock": self.clock.wall} | self._options | options)
        guard.link = link
        self.guards.append(guard)
        return guard

    def configure(self, **options):
        self._options |= options
        self.a, self.b = self.worker(), self.worker()

    async def handler(self, call):
        self.calls.append(call)
        asked = int(call.state or 0)
        if asked < call.arguments.get("rounds", 1):
            return asks(state=str(asked + 1))
        self.effects.append((call.answers or {}).get("room", {}).get("content", {}).get("room"))
        await asyncio.sleep(call.arguments.get("seconds", 0))
        return says(f"effect {next(self._numbers)}")

    async def leg(self, token=None, answers=None, *, on=None, handler=None, call=None, **arguments):
        fields = {"method": "tools/call", "name": "book", "arguments": arguments, "principal": "alice"} | (call or {})
        guard = on or (self.a if token is None else self.b)
        call = Call(**fields, token=token, answers=answers)
        return Reply(await self.on(guard, guard.handle(call, handler or self.handler)))

    async def on(self, guard, work):
        """Await `work` as a request to that worker."""
        reset = _worker.set(guard)
        try:
            return await work
        finally:
            _worker.reset(reset)

    async def token(self, **options):
        return (await self.leg(**options)).token

    async def crash(self, *args, on=None, **options):
        """Start a leg on a worker that dies a second later."""
        guard = on or self.worker()
        await self.crash_in(guard, self.leg(*args, on=guard, **options))

    async def crash_in(self, guard, work):
        """Start `work` as a request to that worker, which dies a second later."""
        request = asyncio.create_task(self.on(guard, work))
        await asyncio.sleep(1)
        await self.clock.kill(guard)
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)

    async def listing(self, on=None):
        """What `mrtr-state list` shows with that worker's keys."""

        async def page(cursor):  # A `Link` has only the three methods that a guard needs.
            return [(id, entry) for id in self.snapshot() if (entry := await self.read(id))], None

        ledger = endpoints_of(on or self.a).config.ledger
        ledger.records.store.page = page
        return [each async for each in operator.listing(ledger.records, ledger.now())]

    def snapshot(self):
        return dict(self.store._rows)

    def restore(self, snapshot, *, noticed=True):
        self.store._rows = dict(snapshot)
        self.doubtful = set(snapshot) if noticed else set()

    async def read(self, id):
        entry = await self.store.read(id)
        if entry is None:
            self.doubtful.discard(id)
        return type(entry)(entry.version, entry.data, entry.age, True) if id in self.doubtful else entry

    async def swap(self, id, expected, version, data, ttl, *, claim=False, keyed=False):
        assert len(version) == 16
        self.writes.append(SimpleNamespace(id=id, version=version, data=data, ttl=ttl, claim=claim, keyed=keyed))
        found = await self.read(id)
        if claim and found and found.doubtful:
            return found
        written = await self.store.swap(id, expected, version, data, ttl)
        return True if written is True else found

    async def close(self):
        for guard in self.guards:
            await guard.aclose()
