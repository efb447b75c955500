"""A server's descendants, on Linux. A launcher such as npx does not pass every signal on."""

import asyncio
import contextlib
import os
import select
import signal
from pathlib import Path


class Family:
    def __init__(self, pid: int) -> None:
        self._root = pid
        self._members: dict[int, int] = {}  # descriptors, since a process's number is used again after its end

    async def meet_after(self, event: asyncio.Event) -> None:
        await event.wait()
        self.meet()

    def meet(self) -> None:
        pending = [self._root]
        while pending:
            with contextlib.suppress(OSError):
                for listing in Path(f"/proc/{pending.pop()}/task").glob("*/children"):
                    for child in map(int, listing.read_text().split()):
                        pending.append(child)
                        self._members[child] = self._members.get(child) or os.pidfd_open(child)

    def send_signal(self, number: int) -> None:
        for member in self._members.values():
            with contextlib.suppress(OSError):
                signal.pidfd_send_signal(member, number)

    async def gone(self) -> None:
        while len(select.select(list(self._members.values()), [], [], 0)[0]) < len(self._members):
            await asyncio.sleep(0.02)
