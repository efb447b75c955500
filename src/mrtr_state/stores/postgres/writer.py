"""Writes that wait together share one statement, and so one commit. Each returns only after it."""

import contextlib
from functools import partial
from typing import NamedTuple

from ...core.store import Entry, StoreFull
from ..batches import Batcher, Job
from .pool import Pool, Rejected, Values
from .statements import Statements

_FEW = 4  # So many writes at once are faster with a statement each.
_IN_FLIGHT = 2  # batches of each kind


class Write(NamedTuple):
    id: str
    expected: bytes | None
    version: bytes
    data: bytes
    ttl: float
    claim: bool

    def matches(self, found: Entry | None) -> bool:
        """Whether it would be made, with `found` in place."""
        if found is None:
            return self.expected is None
        if found.version == self.expected:
            return not (self.claim and found.doubtful)
        return found.version == self.version


class Writer:
    def __init__(self, pool: Pool, sql: Statements) -> None:
        self.pool = pool
        self._sql = sql
        self._inserts = Batcher(partial(self._commit, sql.insert_batch), _IN_FLIGHT)
        self._updates = Batcher(partial(self._commit, sql.update_batch), _IN_FLIGHT)
        self._under_way = 0

    async def together(self, write: Write) -> bool:
        """Whether it was made. One that matches is passed over if its row is locked, or twice in the batch."""
        self._under_way += 1
        try:
            if self._under_way > _FEW:
                batcher = self._inserts if write.expected is None else self._updates
                with contextlib.suppress(Rejected, StoreFull):  # One's failure is not another's.
                    return bool(await batcher.submit(write, len(write.data)))
            return await self.alone(write)
        finally:
            self._under_way -= 1

    async def alone(self, write: Write) -> bool:
        """Whether it was made. It waits for its row's lock."""
        statement = self._sql.insert if write.expected is None else self._sql.update
        return bool(await self.pool.execute(statement, write._asdict()))

    async def _commit(self, statement: str, jobs: list[Job[Write]]) -> None:
        firsts: dict[str, Job[Write]] = {}  # A statement can write a row only once.
        for job in jobs:
            firsts.setdefault(job.request.id, job)
        rows = await self.pool.execute(statement, partial(_columns, list(firsts.values())))
        for id, _ in rows:
            firsts[id].end(True)
        for job in jobs:
            job.end(False)


def _columns(jobs: list[Job[Write]]) -> Values:
    writes = [job.request for job in jobs if job.is_waiting]
    return {name: [write[place] for write in writes] for place, name in enumerate(Write._fields)}
