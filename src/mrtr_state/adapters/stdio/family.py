"""A server's descendants, on Linux. A launcher such as npx does not pass every signal on."""

import asyncio
import contextlib
import ctypes
import os
import select
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

_PR_SET_PDEATHSIG = 1


def bound_to_this_process() -> Callable[[], object] | None:
    """For a child to run before its program. A host's SIGKILL is meant for the server, and cannot be passed on."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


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
