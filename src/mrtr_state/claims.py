"""The right to run one leg: taking it, keeping it alive, and the last write that gives it up.

Each write swaps from the claim's own random version, so a worker that lost its claim cannot overwrite its successor.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from msgspec.structs import replace

from . import jsontext, limits
from .errors import Refused
from .jsontext import Json
from .records import Continuation, Record, Records, Seen
from .tasks import Tasks
from .telemetry import log

T = TypeVar("T")

_WATCHED_CLAIMS = 1000  # Past this, a failed claim that lands after all stays `outcome_unknown`.
_QUIET_LOOKS = 6


@dataclass
class Keeper:
    """What all claims of a ledger share."""

    records: Records
    tasks: Tasks
    ttl: float
    watched: int = 0


@dataclass(repr=False)
class Claim:
    keeper: Keeper
    flow: bytes
    before: Seen | None
    record: Record
    continuation: Continuation
    answers: Any
    taken_over: bool
    version: bytes = field(default_factory=lambda: os.urandom(16))

    async def stake(self) -> Literal[True] | Seen | None:
        expected = self.before.version if self.before else None
        try:
            return await self.keeper.records.swap(self.flow, expected, self.version, self.record, claim=True)
        except Refused:
            # The write may still land. The leg does not run, and the record goes back if it does.
            if self.keeper.watched < _WATCHED_CLAIMS:
                self.keeper.watched += 1
                self.keeper.tasks.start(self._watch())
            raise

    async def hold(self, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` under the lease. After `ttl` it is cancelled, and raises `Refused("outcome_unknown")`."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.keeper.ttl
        renewal: asyncio.Task[None] | None = None

        def turned_slow() -> None:  # A fast leg pays for this one timer, and for no task.
            nonlocal renewal
            limit.reschedule(deadline)
            renewal = self.keeper.tasks.start(self._renew())

        timer = loop.call_later(min(self.record.lease / 3, self.keeper.ttl), turned_slow)
        try:
            async with asyncio.timeout(None) as limit:
                return await work()
        except TimeoutError:
            if not limit.expired():
                raise
            log.error("The leg of record %s ran for longer than ttl, and was cancelled.", self.flow.hex())
            raise Refused("outcome_unknown") from None
        finally:
            timer.cancel()
            if renewal:
                renewal.cancel()

    async def finish(self, version: bytes, record: Record | None) -> bool:
        """Make the last write. False if the claim was lost. If the store fails, this raises and keeps trying."""
        try:
            return await self._write(version, record)
        except Refused:
            self.keeper.tasks.start(self._keep_writing(version, record))
            raise

    async def end(self, reply: Json | None, *, freed: bool = False) -> None:
        """Record the final reply. It is true whether or not that works, so it may go out regardless."""
        try:
            data = None if reply is None else jsontext.dumps(reply)
        except (TypeError, ValueError, RecursionError):
            data = None
        kept = data if data and len(data) <= limits.REPLY_BYTES else None
        phase = "freed" if freed else "ended"
        record = replace(self.record, phase=phase, reply=kept, continuation=None, lease=0, answers=None)
        with contextlib.suppress(Refused):
            await self.finish(os.urandom(16), record)

    async def abandon(self) -> None:
        """Leave the record as a crash would, without the wait for the lease."""
        with contextlib.suppress(Refused):
            await self.finish(os.urandom(16), replace(self.record, lease=0))

    async def give_back(self) -> None:
        """Nothing ran: restore the record, so that the same token or key works again."""
        with contextlib.suppress(Refused):
            await self.finish(*self._restored())

    def _restored(self) -> tuple[bytes, Record | None]:
        if self.before and self.before.record:
            return self.before.version, replace(self.before.record, lease=0)  # A dead lease stays dead.
        return os.urandom(16), None

    async def _write(self, version: bytes, record: Record | None) -> bool:
        if await self.keeper.records.swap(self.flow, self.version, version, record) is True:
            return True
        log.warning("Record %s is no longer this worker's to write.", self.flow.hex())
        return False

    async def _renew(self) -> None:
        while True:
            with contextlib.suppress(Refused):
                if not await self._write(self.version, self.record):
                    return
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
                    seen = await self.keeper.records.read(self.flow)
                    if seen and seen.version == self.version:
                        await self._write(*self._restored())
                    looks += 1  # One quiet look proves nothing: the write may be queued on another connection.
                if looks == _QUIET_LOOKS:
                    return
        finally:
            self.keeper.watched -= 1

    async def _retries(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        deadline, pause = loop.time() + self.keeper.ttl + self.record.lease, 0.02
        while loop.time() < deadline:
            await asyncio.sleep(pause)
            yield
            pause = min(2 * pause, 1)
