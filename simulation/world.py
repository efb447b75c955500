"""Two workers, their store, the server behind them, and the clock."""

import asyncio
import contextlib
import itertools
import os
from dataclasses import dataclass, field
from functools import cached_property

from mrtr_state import Guard, Policy

from .approver import Approver
from .database import Database
from .facts import Facts
from .faults import Faults
from .loop import Process
from .settings import Settings
from .store import Link, SharedStore
from .upstream import Upstream
from .ways.asgi import Asgi
from .ways.frameworks import FastMcp, FastMcpWithQueue, Official
from .ways.handle import Handle
from .ways.way import USER, Way
from .ways.wrap import Wrap

TTL, WINDOW, RETAIN = 600, 300, 86_400
OLD_KEY, NEW_KEY = "11" * 32, "22" * 32
_ROTATION = [[OLD_KEY], [OLD_KEY, NEW_KEY], [NEW_KEY, OLD_KEY], [NEW_KEY]]
_WAYS = {"handle": Handle, "mcpserver": Official, "fastmcp": FastMcp, "asgi": Asgi, "wrap": Wrap}
_EPOCH = 1_800_000_000


@dataclass
class Queue:
    url: str
    name: str = field(default_factory=lambda: os.urandom(8).hex())


class World:
    def __init__(self, settings: Settings, queue_url: str = "") -> None:
        self.settings = settings
        self.lease = 1.0 if settings.has_queue else 30.0
        self.duration = {"brief": 0, "slow": 2, "past its lease": 2 * self.lease}[settings.duration]
        self.over = False
        self.facts = Facts(self.now)
        self.faults = Faults(self)
        self.store = SharedStore(self.now)
        self.upstream = Upstream(self)
        self.approver = Approver(self)
        self.queue = Queue(queue_url)
        self.clients = Process("the clients")
        self._loop = asyncio.get_running_loop()
        self._offset = _EPOCH - self._loop.time()
        self._rotated = 0
        self._keys_are_split = False
        self._workers: dict[int, Way] = {}
        self._ever: list[Way] = []
        self._deaths: dict[Process, asyncio.Future[None]] = {}
        self._turns = itertools.cycle((0, 1))

    @cached_property
    def database(self) -> Database:
        return Database(self.faults)

    def now(self) -> float:
        return self._loop.time() + self._offset

    def tell(self, line: str) -> None:
        self.facts.story.append(f"{self.now() - _EPOCH:11.3f}  {line}")

    def trouble(self, line: str) -> None:
        self.facts.troubles.append(self.now())
        self.tell(f"! {line}")

    async def wait(self, seconds: float) -> None:
        """On the real clock, a long wait only moves the clocks of the guards and their store."""
        if self.settings.has_queue and seconds > 5 * self.lease:
            await asyncio.sleep(self.lease / 2)
            self._offset += seconds
            self.trouble("the clocks jump")
        else:
            await asyncio.sleep(seconds)

    def next_worker(self) -> Way:
        """They take requests in turn."""
        return self._worker(next(self._turns))

    @property
    def workers(self) -> list[Way]:
        return list(self._workers.values())

    @property
    def keys(self) -> list[str]:
        return _ROTATION[self._rotated]

    def death_of(self, process: Process) -> asyncio.Future[None]:
        return self._deaths[process]

    def kill(self, process: Process) -> None:
        process.kill()
        for number in [number for number, way in self._workers.items() if way.process is process]:
            del self._workers[number]
            self._deaths[process].set_result(None)
            if self.settings.has_queue:  # No request need come to the worker that gets a task again.
                self.clients.start(self._replace(number))

    def restart_workers(self) -> None:
        for way in self.workers:
            self.kill(way.process)

    def rotate_keys(self) -> None:
        """One stage of a rotation, without the wait that the manual asks for before the last."""
        self._rotated = min(self._rotated + 1, len(_ROTATION) - 1)
        self._keys_are_split = False
        if OLD_KEY not in self.keys:
            self.facts.records_lost.append(self.now())
        self.restart_workers()

    def split_keys(self, split: bool) -> None:
        """A rotation that skips a stage on one worker. When that is over, the other has caught up."""
        if split != self._keys_are_split and self._rotated in (0, 2):
            self.facts.records_lost.append(self.now())
            self._keys_are_split, self._rotated = split, 2
            self.restart_workers()

    def restart_server(self) -> None:
        self.upstream.restart()
        if self.settings.has_queue:
            self.queue = Queue(self.queue.url)
            self.restart_workers()

    async def close(self) -> None:
        self.over = True
        for way in self._ever:
            way.close()
        processes = [*(way.process for way in self._ever), self.upstream.process, self.clients]
        await asyncio.gather(*(process.dispose() for process in processes))

    async def _replace(self, number: int) -> None:
        with contextlib.suppress(asyncio.CancelledError):
            self._worker(number)

    def _worker(self, number: int) -> Way:
        if number not in self._workers:
            process = Process(f"worker {len(self._ever) + 1}")
            kind = FastMcpWithQueue if self.settings.has_queue else _WAYS[self.settings.way]
            self._workers[number] = kind(self, process, self._guard(number))
            self._ever.append(self._workers[number])
            self._deaths[process] = self._loop.create_future()
        return self._workers[number]

    def _guard(self, number: int) -> Guard:
        settings = self.settings
        policy = Policy(
            confirm=(lambda call: call.destructive) if settings.confirm == "destructive" else settings.confirm,
            repeat_window=WINDOW if settings.window else 0,
            approve=bool(settings.approve),
            relay=settings.relay,
            rerun_after_crash=settings.rerun,
            retain=RETAIN,
            ignore_arguments=("sent_by",),
            label=lambda call: str(call.arguments["sent_by"]),
        )
        return Guard(
            keys=[OLD_KEY] if self._keys_are_split and number == 0 else self.keys,
            store=Link(self.store, self.faults),
            backend=("sealed", "opaque")[number] if settings.backend == "mixed" else settings.backend,
            ttl=TTL,
            lease=self.lease,
            wait=self.lease * 2 / 3,
            audience="shop",
            principal=None if settings.way == "wrap" else lambda call: call.meta.get(USER),
            policy=policy,
            approvals=self.approver.new_page() if settings.approve else None,
            clock=self.now,
        )
