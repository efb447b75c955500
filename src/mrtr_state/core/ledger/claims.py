"""The right to run one leg: taking it, keeping it alive, its checkpoints, and the last write that gives it up.

Each write swaps from the claim's own random version, so a worker that lost its claim cannot overwrite its successor.
Each checkpoint takes a new version, so a successor that read the record before it cannot take over after it.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from ..protocol import Refused, Value
from ..telemetry import log
from ..tokens import Continuation
from . import segments
from .background import Background
from .records import Checkpoint, Known, NoRoom, Record, Records, StoredRecord

T = TypeVar("T")

_WATCHED_CLAIMS = 1000  # Past this, a failed claim that lands after all stays `outcome_unknown`.
_QUIET_LOOKS = 6
_SOON = 0.1  # seconds that a result waits for the next write
_PAUSES = (0.02, 0.2, 0)  # after each try of a checkpoint
_GRACE = 1  # seconds for a cancelled leg to end


@dataclass(repr=False)
class Claim:
    records: Records
    background: Background
    ttl: float
    flow: bytes
    before: Known
    record: Record
    version: bytes = field(default_factory=lambda: os.urandom(16))
    deadline: float | None = None
    """The loop's time at which the leg is cancelled."""
    lost: bool = False
    segments: set[bytes] = field(default_factory=set)
    """Those that its leg has read or written. Its last write removes any that the record no longer names."""
    _writing: asyncio.Lock = field(default_factory=asyncio.Lock)
    _unconfirmed: set[bytes] = field(default_factory=set)  # versions of writes that may have landed
    _unwritten: Callable[[], Checkpoint | None] | None = None
    _soon: asyncio.TimerHandle | None = None
    _over: bool = False

    @property
    def last_start(self) -> float | None:
        """The loop's time after which nothing should begin, so that the leg can end by itself."""
        return None if self.deadline is None else self.deadline - self.ttl / 10

    async def acquire(self, *, despite_doubt: bool = False) -> Literal[True] | StoredRecord | None:
        expected = self.before.version if self.before else None
        try:
            return await self.records.swap(self.flow, expected, self.version, self.record, claim=not despite_doubt)
        except (Refused, asyncio.CancelledError):
            # The write may still land. The leg does not run, and the record goes back if it does.
            if self.background.watched_claims < _WATCHED_CLAIMS:
                self.background.watched_claims += 1
                self.background.start(self._watch())
            raise

    async def hold(self, work: Callable[[], Awaitable[T]], overdue: Callable[[], None] | None) -> T:
        """Run `work` under the lease. After `ttl` it is cancelled, and raises `Refused("outcome_unknown")`.

        Work that waits for a thread cannot stop. It keeps the lease, and `overdue` is called. Without that, there is no
        limit of time.
        """
        loop = asyncio.get_running_loop()
        self.deadline = loop.time() + self.ttl if overdue else None
        renewal: asyncio.Task[None] | None = None
        timer: asyncio.TimerHandle

        def turned_slow() -> None:  # A fast leg pays for this one timer, and for no task.
            nonlocal renewal, timer
            renewal = self.background.start(self._renew())
            if overdue and self.deadline:
                limit.reschedule(self.deadline)
                timer = loop.call_at(self.deadline + _GRACE, overdue)

        timer = loop.call_later(min(self.record.lease / 3, self.ttl), turned_slow)
        try:
            async with asyncio.timeout(None) as limit:
                return await work()
        except TimeoutError:
            if not limit.expired():
                raise
            raise Refused("outcome_unknown", "It ran for too long, and was cancelled.") from None
        finally:
            self._over = True
            for each in (timer, self._soon, renewal):
                if each:
                    each.cancel()

    async def checkpoint(self, progress: Callable[[], Checkpoint | None]) -> None:
        """Return once the store has the progress. Otherwise raise `Refused`."""
        self._unwritten = progress
        for pause in _PAUSES:
            with contextlib.suppress(Refused):
                if await self._keep_up() and not self._over:  # The last write of a leg that ended meanwhile lacks it.
                    return
                break
            await asyncio.sleep(pause)
        raise Refused("in_progress")

    async def write_segment(self, contents: bytes) -> bytes:
        """Returns its name. It outlives the record of this leg."""
        name, salted = segments.new(contents)
        self.segments.add(name)
        await segments.write(self.records, name, salted, self.records.lifetime(self.record) + self.ttl)
        return name

    async def record_handle(self, handle: bytes, retain: float) -> None:
        """To make a task is an effect. Once this returns, a retry gets the handle and nothing takes the leg over."""
        last = self.record.checkpoint
        self.record = replace(self.record, reply=handle, retain=retain, handle_in_doubt=True, answers=None)
        await self.checkpoint(lambda: last.summary() if last else None)

    def note(self, progress: Callable[[], Checkpoint]) -> None:
        """It goes with the next write, or soon by itself."""
        self._unwritten = progress
        if not (self._soon or self._over):
            self._soon = asyncio.get_running_loop().call_later(_SOON, lambda: self.background.start(self._flush()))

    def latest(self) -> Record:
        if self._unwritten is None:
            return self.record
        return replace(self.record, checkpoint=self._unwritten())

    async def finish(self, version: bytes, record: Record | None) -> bool:
        """Make the last write. False if the claim was lost. If the store fails, this raises and keeps trying."""
        try:
            return await self._write(version, record)
        except Refused:
            self.background.start(self._keep_writing(version, record))
            raise

    def restored(self) -> tuple[bytes, Record | None]:
        """The entry as it was before this claim."""
        if self.before and self.before.record:
            return self.before.version, replace(self.before.record, lease=0)  # A dead lease stays dead.
        return os.urandom(16), None

    async def _write(self, version: bytes, record: Record | None) -> bool:
        async with self._writing:
            try:
                kept = await self._swap(version, record)
            except NoRoom:
                if not (record and record.reply and record.phase in ("ended", "freed")):
                    raise
                kept = await self._swap(version, replace(record, reply=None))  # That it ended matters more than how.
        if kept and self.segments:
            self.background.start(segments.remove(self.records, self.segments - segments.named_by(record)))
        return kept

    async def _keep_up(self) -> bool:
        """Renew the lease, with any progress that is not written yet."""
        async with self._writing:
            if self._over:
                return False
            if self._soon:
                self._soon.cancel()
            progress, record = self._unwritten, self.latest()
            self._soon = self._unwritten = None
            only_renews = progress is None and not self._unconfirmed
            try:
                kept = await self._swap(self.version if only_renews else os.urandom(16), record)
            except BaseException:
                self._unwritten = self._unwritten or progress
                raise
            self.record = replace(self.record, checkpoint=record.checkpoint)  # The leg may have changed the rest.
            return kept

    async def _swap(self, version: bytes, record: Record | None) -> bool:
        if version != self.version:
            self._unconfirmed.add(version)
        while not self.lost:
            found = await self.records.swap(self.flow, self.version, version, record)
            if found is True:
                self.version = version
                self._unconfirmed.clear()
                return True
            if found and found.version in self._unconfirmed - {self.version}:  # Only its acknowledgement was lost.
                self.version = found.version
            else:
                log.warning("Record %s is no longer this worker's to write.", self.flow.hex())
                self.lost = True
        return False

    async def _flush(self) -> None:
        with contextlib.suppress(Refused):
            await self._keep_up()

    async def _renew(self) -> None:
        while not self.lost:
            await self._flush()
            await asyncio.sleep(self.record.lease / 3)

    async def _keep_writing(self, version: bytes, record: Record | None) -> None:
        async for _ in self._retries():
            with contextlib.suppress(Refused):
                await self._write(version, record)
                return

    async def _watch(self) -> None:
        looks = 0
        try:
            async for _ in self._retries():
                with contextlib.suppress(Refused):
                    seen = await self.records.read(self.flow)
                    if seen and seen.version == self.version:
                        await self._write(*self.restored())
                    looks += 1  # One quiet look proves nothing: the write may be queued on another connection.
                if looks == _QUIET_LOOKS:
                    return
        finally:
            self.background.watched_claims -= 1

    async def _retries(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        deadline, pause = loop.time() + self.ttl + self.record.lease, 0.02
        while loop.time() < deadline:
            await asyncio.sleep(pause)
            yield
            pause = min(2 * pause, 1)


class LegStart(Value, frozen=True):
    """What a leg begins from."""

    continuation: Continuation
    answers: Any = None
    claim: Claim | None = None
    dead: Record | None = None
    """The record of the leg that this one takes over."""

    @property
    def checkpoint(self) -> Checkpoint | None:
        """How far that leg had got."""
        return self.dead.checkpoint if self.dead else None

    @property
    def is_blind(self) -> bool:
        """Whether that leg may have acted outside its steps."""
        return self.dead is not None and not self.dead.resumes
