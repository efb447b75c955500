"""A bounded store for one process."""

import heapq
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, NamedTuple

from ..core.store import Entry, StoreFull

_OVERHEAD = 512  # bytes of Python objects around an entry's data
_SMALL = 256  # bytes, by which a claim may always grow its record


class _Row(NamedTuple):
    version: bytes
    data: bytes
    written: float
    expires: float


class MemoryStore:
    """Near `max_bytes` it refuses new entries, and large writes. It never drops a live entry.

    Before it refuses, entries that were allowed to shrink do so, the oldest first.
    """

    def __init__(self, *, max_bytes: int = 256 << 20, clock: Callable[[], float] = time.monotonic) -> None:
        self._room, self._reserve = max_bytes, max_bytes // 8
        self._clock = clock
        self._rows: dict[str, _Row] = {}
        self._expiries: list[tuple[float, str]] = []  # a heap; a rewritten row leaves a stale item in it
        self._shrinks: OrderedDict[str, Callable[[bytes], bytes]] = OrderedDict()
        self._lock = threading.Lock()

    async def read(self, id: str) -> Entry | None:
        return self._entry(id, self._clock())

    async def swap(
        self,
        id: str,
        expected: bytes | None,
        version: bytes,
        data: bytes,
        ttl: float,
        *,
        claim: bool = False,
        keyed: bool = False,
    ) -> Literal[True] | Entry | None:
        with self._lock:
            now = self._clock()
            self._sweep(now)
            row = self._rows.get(id)
            if (row.version if row else None) not in (expected, version):
                return self._entry(id, now)
            growth = len(data) - (len(row.data) if row else -_OVERHEAD)
            self._shrinks.pop(id, None)
            while self._shrinks and growth > self._room - self._reserve:
                self._shrink_oldest()
            # The reserve is for flows that are under way, and no one of them may take much of it.
            if growth > self._room - self._reserve and not (row and growth <= max(_SMALL, self._room / 1024)):
                raise StoreFull("The memory store is full. Raise its max_bytes, or use SQLite or Redis.")
            self._room -= growth
            self._rows[id] = _Row(version, data, now, now + ttl)
            heapq.heappush(self._expiries, (now + ttl, id))
            return True

    async def aclose(self) -> None:
        """There is nothing to release."""

    def _let_shrink(self, id: str, shrink: Callable[[bytes], bytes]) -> None:
        """Until the entry's next write, `shrink` may make its data smaller. Its version and its age stay."""
        with self._lock:
            row = self._rows.get(id)
            if row and len(row.data) > _OVERHEAD:  # A smaller one would free less than its `shrink` takes.
                self._shrinks[id] = shrink

    def _shrink_oldest(self) -> None:
        id, shrink = self._shrinks.popitem(last=False)
        row = self._rows[id]
        data = shrink(row.data)
        self._rows[id] = row._replace(data=data)
        self._room += len(row.data) - len(data)

    def _entry(self, id: str, now: float) -> Entry | None:
        row = self._rows.get(id)
        return Entry(row.version, row.data, now - row.written) if row and row.expires > now else None

    def _sweep(self, now: float) -> None:
        if len(self._expiries) > 4 * len(self._rows) + 64:
            self._expiries = sorted((row.expires, id) for id, row in self._rows.items())
        while self._expiries and self._expiries[0][0] <= now:
            _, id = heapq.heappop(self._expiries)
            row = self._rows.get(id)
            if row and row.expires <= now:
                del self._rows[id]
                self._shrinks.pop(id, None)
                self._room += len(row.data) + _OVERHEAD
