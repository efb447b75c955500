"""A duplicate's wait for a running leg. Duplicates in one process share one poll."""

import asyncio
import contextlib

from ..protocol import Refused
from .background import Background
from .records import Records, Seen


class Waiting:
    def __init__(self, records: Records, background: Background) -> None:
        self._records, self._background = records, background
        self._polls: dict[tuple[asyncio.AbstractEventLoop, bytes, bytes], asyncio.Task[Seen | None]] = {}

    async def change(self, flow: bytes, seen: Seen, deadline: float) -> Seen | None:
        """The record once its running leg has ended or died, or a poll has. Raises `in_progress` at the deadline."""
        loop = asyncio.get_running_loop()
        key = (loop, flow, seen.version)
        if (patience := deadline - loop.time()) > 0:
            if key not in self._polls:
                self._polls[key] = self._background.start(self._poll(flow, deadline))
                self._polls[key].add_done_callback(lambda _: self._polls.pop(key))
            done, _ = await asyncio.wait([self._polls[key]], timeout=patience)
            with contextlib.suppress(Refused):  # The leg is running, so "nothing ran" would be untrue.
                for poll in done:
                    return poll.result()
        raise Refused("in_progress")

    async def _poll(self, flow: bytes, deadline: float) -> Seen | None:
        pause = 0.004
        while True:
            await asyncio.sleep(pause)
            found = await self._records.read(flow)
            running = found is not None and found.alive  # Each of its checkpoints has another version.
            if not running or asyncio.get_running_loop().time() >= deadline:
                return found
            pause = min(2 * pause, 0.1)
