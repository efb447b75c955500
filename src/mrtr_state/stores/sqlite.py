"""A store for the workers of one host, in a file on a local disk."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar

from ..core.store import PAGE, Entry, Page
from .sqlite_writer import Writer

T = TypeVar("T")


_SET = "UPDATE {} SET version = :version, data = :data, written = :now, expires = :expires"
_UPDATE = f"{_SET.format('mrtr_state_v1')} WHERE id = :id AND expires > :now AND version IN (:version, :expected)"
_INSERT = f"""INSERT INTO mrtr_state_v1 VALUES (:id, :version, :data, :now, :expires)
ON CONFLICT (id) DO {_SET.format("")} WHERE expires <= :now OR version = :version"""


class SQLiteStore:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.fspath(path) in ("", ":memory:"):
            raise ValueError('SQLite needs the path of a file. For one process, use store="memory://".')
        self._path = Path(path).expanduser().absolute()
        if not self._path.parent.is_dir() or self._path.is_dir():
            raise ValueError(
                f"{self._path} must name a file in a folder that exists. "
                "In a URL, an absolute path takes four slashes: sqlite:////var/lib/app/state.db."
            )
        # Never open an existing file directly: closing any descriptor drops this process's SQLite locks.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._writers: dict[int, Writer] = {}  # by process id: no thread survives a fork

    async def read(self, id: str) -> Entry | None:
        return await self._run(lambda db, now: _select(db, id, now), writes=False)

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
        def work(db: sqlite3.Connection, now: float) -> Literal[True] | Entry | None:
            values = {
                "id": id,
                "version": version,
                "data": data,
                "now": now,
                "expires": now + ttl,
                "expected": expected,
            }
            written = db.execute(_INSERT if expected is None else _UPDATE, values)
            return True if written.rowcount else _select(db, id, now)

        return await self._run(work, writes=True)

    async def page(self, cursor: str | None) -> Page:
        def work(db: sqlite3.Connection, now: float) -> Page:
            query = (
                "SELECT id, version, data, written FROM mrtr_state_v1 WHERE id > ? AND +expires > ? ORDER BY id LIMIT ?"
            )
            rows = db.execute(query, (cursor or "", now, PAGE)).fetchall()
            return [(row[0], Entry(row[1], row[2], max(0.0, now - row[3]))) for row in rows], rows[-1][
                0
            ] if rows else None

        return await self._run(work, writes=False)

    async def aclose(self) -> None:
        if writer := self._writers.pop(os.getpid(), None):
            await asyncio.wrap_future(writer.stop())

    async def _run(self, work: Callable[[sqlite3.Connection, float], T], *, writes: bool) -> T:
        pid = os.getpid()
        writer = self._writers.get(pid) or self._writers.setdefault(pid, Writer(self._path))
        return await writer.submit(work, writes=writes)


def _select(db: sqlite3.Connection, id: str, now: float) -> Entry | None:
    query = "SELECT version, data, written FROM mrtr_state_v1 WHERE id = ? AND expires > ?"
    rows = db.execute(query, (id, now)).fetchall()
    return Entry(rows[0][0], rows[0][1], max(0.0, now - rows[0][2])) if rows else None
