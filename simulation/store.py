"""The store that all workers share, which can roll back, and a worker's way to it."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from mrtr_state.stores import Entry, MemoryStore

from .faults import Faults

_SEGMENT_ID = 32  # hex digits


class SharedStore:
    """After a rollback it doubts what it still has, as Redis and PostgreSQL do."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._memory = MemoryStore(clock=clock)
        self._written: dict[str, tuple[bytes, bytes, float, float]] = {}
        self._saved = dict(self._written)
        self._doubtful: set[str] = set()

    def save(self) -> None:
        self._saved = dict(self._written)

    async def roll_back(self) -> None:
        then = 0.0
        self._memory = MemoryStore(clock=lambda: then or self._clock())
        for id, (version, data, ttl, then) in sorted(self._saved.items(), key=lambda item: item[1][3]):  # noqa: B007
            await self._memory.swap(id, None, version, data, ttl)
        then = 0.0
        self._written, self._doubtful = dict(self._saved), set(self._saved)

    async def lose_segments(self) -> None:
        for id, (version, *_) in list(self._written.items()):
            if len(id) == _SEGMENT_ID:
                await self._memory.swap(id, version, version, b"", 0)

    async def read(self, id: str) -> Entry | None:
        entry = await self._memory.read(id)
        if entry is None:
            self._doubtful.discard(id)
        return dataclasses.replace(entry, doubtful=True) if id in self._doubtful else entry

    async def swap(
        self, id: str, expected: bytes | None, version: bytes, data: bytes, ttl: float, *, claim: bool, keyed: bool
    ) -> Any:
        found = await self.read(id)
        if claim and found and found.doubtful:
            return found
        if await self._memory.swap(id, expected, version, data, ttl) is not True:
            return found
        self._written[id] = (version, data, ttl, self._clock())
        return True

    async def page(self, cursor: str | None) -> Any:
        return [(id, entry) for id in list(self._written) if (entry := await self.read(id))], None

    async def aclose(self) -> None:
        """There is nothing to release."""


class Link:
    def __init__(self, store: SharedStore, faults: Faults) -> None:
        self._store, self._faults = store, faults

    async def read(self, id: str) -> Entry | None:
        return await self._faults.trip("read", "a read of the store", partial(self._store.read, id))

    async def swap(self, *arguments: Any, **options: Any) -> Any:
        write = partial(self._store.swap, *arguments, **options)
        return await self._faults.trip("write", "a write to the store", write)

    async def aclose(self) -> None:
        """There is nothing to release."""
