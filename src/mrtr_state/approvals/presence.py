"""The short-lived entry by which a user's processes know that one of them has a page open. It approves nothing."""

import contextlib
from typing import Literal

import msgspec

from ..core.protocol import Refused
from .entries import Entries, id_of

Watcher = Literal["opening", "tab", "inbox"]

_OPENING = 15  # seconds that a browser has to come up
_WATCHING = 5  # after the last renewal


class Watch(msgspec.Struct, frozen=True):
    watcher: Watcher


class Presence:
    def __init__(self, entries: Entries, page: str) -> None:
        self._entries, self._id = entries, id_of("presence", page)

    async def watcher(self) -> Watcher | None:
        with contextlib.suppress(Refused):
            if (stored := await self._entries.read(self._id, Watch)) and stored.entry:
                return stored.entry.watcher
        return None

    async def claim_the_opening(self) -> bool:
        """True for one process, and only while nobody watches."""
        with contextlib.suppress(Refused):
            if await self._entries.read(self._id, Watch) is None:
                return await self._entries.write(self._id, None, Watch("opening"), _OPENING) is not None
        return False

    async def renew(self, watcher: Watcher) -> None:
        with contextlib.suppress(Refused):
            await self._entries.write(self._id, await self._entries.read(self._id, Watch), Watch(watcher), _WATCHING)
