"""`PostgresStore`: one statement for each trip, which the writes that wait together share."""

import asyncio
import contextlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from ...core.store import Entry, Page, StoreError, StoreFull
from ...core.telemetry import log
from . import statements
from .pool import Pool, Rejected
from .urls import parse
from .writer import Write, Writer

_TRIES = 8
_OPEN_TABLE = (
    "The table mrtr_state_v1 can be written by %s, through default privileges or PUBLIC. Whoever deletes a record "
    "makes its key run again. REVOKE ALL on it from each that is no worker's role."
)


class PostgresStore:
    """`url` is libpq's. The table is made on first use, in the first schema of the search path."""

    def __init__(self, url: str) -> None:
        self._settings, detect_rollback = parse(url)
        self._sql = statements.for_entries(detect_rollback=detect_rollback)
        self._writers: dict[tuple[int, asyncio.AbstractEventLoop], Writer] = {}
        self._writes: dict[int, Iterator[int]] = defaultdict(itertools.count)  # by process id, so a fork begins at 0
        self._grants_checked = False

    async def read(self, id: str) -> Entry | None:
        rows = await self._writer().pool.execute(self._sql.read, {"id": id})
        return _entry(rows[0]) if rows else None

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
        write = Write(id, expected, version, data, float(ttl), claim)
        if next(self._writes[os.getpid()]) % statements.SWEEP_EVERY == 0:  # The first too: it may be the only one.
            with contextlib.suppress(Rejected, StoreFull):
                await self._writer().pool.execute(statements.SWEEP)
                await self._check_grants()
        for attempt in range(_TRIES):
            writer = self._writer()
            if await (writer.alone(write) if attempt else writer.together(write)):
                return True
            # The statement's own snapshot may not show the write that it lost to.
            found = await self.read(id)
            if not write.matches(found):
                return found
        raise StoreError("A record in PostgreSQL keeps changing.")

    async def page(self, cursor: str | None) -> Page:
        rows = await self._writer().pool.execute(self._sql.page, {"id": cursor or ""})
        return [(row[0], _entry(row)) for row in rows], rows[-1][0] if rows else None

    async def aclose(self) -> None:
        if writer := self._writers.pop((os.getpid(), asyncio.get_running_loop()), None):
            await writer.pool.aclose()

    def _writer(self) -> Writer:
        owner = (os.getpid(), asyncio.get_running_loop())
        if owner not in self._writers:
            self._writers = {other: writer for other, writer in self._writers.items() if not other[1].is_closed()}
            self._writers[owner] = Writer(Pool(self._settings), self._sql)
        return self._writers[owner]

    async def _check_grants(self) -> None:
        """A table that was there already is left as it is, since workers may share it under several roles."""
        if self._grants_checked:
            return
        self._grants_checked = True
        if writers := await self._writer().pool.execute(statements.DEFAULT_WRITERS):
            log.warning(_OPEN_TABLE, ", ".join(role for (role,) in writers))


def _entry(row: Any) -> Entry:
    return Entry(row[1], row[2], max(0.0, row[3]), row[4])
