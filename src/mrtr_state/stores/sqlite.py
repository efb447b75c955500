"""A store for the workers of one host, in a file on a local disk."""

import asyncio
import contextlib
import os
import random
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, TypeVar

from .contract import Entry, StoreError

T = TypeVar("T")

_PATIENCE = 4.0
_SWEEP_EVERY = 50  # writes. A sweep takes 100 rows, so it outruns them.
_SETUP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;  -- NORMAL can lose a claim in a power cut.
CREATE TABLE IF NOT EXISTS mrtr_state_v1 (
    id TEXT PRIMARY KEY, version BLOB NOT NULL, data BLOB NOT NULL, written REAL NOT NULL, expires REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS mrtr_state_v1_expires ON mrtr_state_v1 (expires);
"""
_SWEEP = "DELETE FROM mrtr_state_v1 WHERE rowid IN (SELECT rowid FROM mrtr_state_v1 WHERE expires <= ? LIMIT 100)"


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
        self._threads: dict[int, _Thread] = {}  # by process id: neither a thread nor a connection survives a fork
        self._writes = 0

    async def read(self, id: str) -> Entry | None:
        return await self._run(lambda db: _select(db, id, time.time()))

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
        def transaction(db: sqlite3.Connection) -> Literal[True] | Entry | None:
            with db:
                db.execute("BEGIN IMMEDIATE")  # A deferred transaction cannot wait for the lock.
                now = time.time()
                found = _select(db, id, now)
                if (found.version if found else None) not in (expected, version):
                    return found
                db.execute("REPLACE INTO mrtr_state_v1 VALUES (?, ?, ?, ?, ?)", (id, version, data, now, now + ttl))
                if self._writes % _SWEEP_EVERY == 0:
                    db.execute(_SWEEP, (now,))
                self._writes += 1
                return True

        return await self._run(transaction)

    async def aclose(self) -> None:
        if thread := self._threads.pop(os.getpid(), None):
            closed = thread.executor.submit(thread.close)
            thread.executor.shutdown(wait=False)
            await asyncio.wrap_future(closed)

    async def _run(self, job: Callable[[sqlite3.Connection], T]) -> T:
        pid = os.getpid()
        thread = self._threads.get(pid) or self._threads.setdefault(pid, _Thread(self._path))
        return await asyncio.wrap_future(thread.executor.submit(thread.run, job, time.monotonic() + _PATIENCE))


class _Thread:
    """Owns the connection. On the event loop, a wait for the lock or the disk would stall every request."""

    def __init__(self, path: Path) -> None:
        self.executor = ThreadPoolExecutor(1, "mrtr-state-sqlite")
        self._path = path
        self._db: sqlite3.Connection | None = None

    def run(self, job: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        # SQLite's own busy_timeout does not cover a simultaneous first open, and can starve a writer.
        while True:
            try:
                return job(self._db or self._connect())
            except sqlite3.Error as error:
                busy = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY
                if not busy or time.monotonic() > deadline:
                    raise StoreError(f"SQLite failed with {error.sqlite_errorname} on {self._path}.") from None
            time.sleep(random.uniform(0.0005, 0.003))

    def close(self) -> None:
        if self._db:
            self._db.close()

    def _connect(self) -> sqlite3.Connection:
        # mode=rw: a file that SQLite made anew would be readable by everyone.
        db = sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, timeout=0, isolation_level=None)
        try:
            db.executescript(_SETUP)
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db


def _select(db: sqlite3.Connection, id: str, now: float) -> Entry | None:
    query = "SELECT version, data, written FROM mrtr_state_v1 WHERE id = ? AND expires > ?"
    rows = db.execute(query, (id, now)).fetchall()
    return Entry(rows[0][0], rows[0][1], max(0.0, now - rows[0][2])) if rows else None
