"""The thread that owns a SQLite connection. On the event loop, a wait for the lock or the disk would stall all."""

import asyncio
import contextlib
import os
import random
import sqlite3
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..core.store import StoreError, StoreFull

T = TypeVar("T")

_PATIENCE = 4.0
_BATCH = 256
_SWEEP_EVERY = 50  # writes. A sweep takes twice as many rows, so it outruns them.
_SETUP = """
PRAGMA auto_vacuum = INCREMENTAL;  -- It takes effect only in a new file.
PRAGMA journal_mode = WAL;
PRAGMA journal_size_limit = 8388608;
PRAGMA synchronous = FULL;  -- NORMAL can lose a claim in a power cut.
CREATE TABLE IF NOT EXISTS mrtr_state_v1 (
    id TEXT PRIMARY KEY, version BLOB NOT NULL, data BLOB NOT NULL, written REAL NOT NULL, expires REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS mrtr_state_v1_expires ON mrtr_state_v1 (expires);
"""
_SWEEP = "DELETE FROM mrtr_state_v1 WHERE rowid IN (SELECT rowid FROM mrtr_state_v1 WHERE expires <= ? LIMIT ?)"
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE)  # The second is a limit on the file's size.


class _Job(NamedTuple):
    work: Callable[[sqlite3.Connection, float], Any]
    writes: bool
    deadline: float
    future: asyncio.Future[Any]


class Writer:
    """Jobs that wait together share one commit. Each returns only after it."""

    def __init__(self, path: Path) -> None:
        self._thread = ThreadPoolExecutor(1, "mrtr-state-sqlite")
        self._path, self._unswept = path, _SWEEP_EVERY
        self._waiting: deque[_Job] = deque()
        self._called = False  # whether the thread will look at the queue again
        self._db: sqlite3.Connection | None = None
        self.in_use = threading.Lock()
        with _forking:
            _writers.add(self)

    def submit(self, work: Callable[[sqlite3.Connection, float], T], *, writes: bool) -> asyncio.Future[T]:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append(_Job(work, writes, time.monotonic() + _PATIENCE, future))
        if not self._called:
            self._called = True
            self._thread.submit(self._take)
        return future

    def stop(self) -> Future[None]:
        def close() -> None:
            with self.in_use:
                self.disconnect()

        closed = self._thread.submit(close)
        self._thread.shutdown(wait=False)
        return closed

    def disconnect(self) -> None:
        if self._db:
            self._db.close()
        self._db = None

    def _take(self) -> None:
        self._called = False
        while jobs := [self._waiting.popleft() for _ in range(min(len(self._waiting), _BATCH))]:
            jobs = [job for job in jobs if not job.future.cancelled()]
            by_loop: dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Any]]] = {}
            for job, outcome in zip(jobs, self._outcomes(jobs), strict=True):
                by_loop.setdefault(job.future.get_loop(), []).append((job.future, outcome))
            for loop, outcomes in by_loop.items():
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(_deliver, outcomes)

    def _outcomes(self, jobs: list[_Job]) -> list[Any]:
        try:
            return jobs and self._persist(jobs)
        except Exception as error:  # One's failure is not another's.
            return [error] if len(jobs) == 1 else [outcome for job in jobs for outcome in self._outcomes([job])]

    def _persist(self, jobs: list[_Job]) -> list[Any]:
        # SQLite's own busy_timeout does not cover a simultaneous first open, and can starve a writer.
        made_room = False
        while True:
            try:
                with self.in_use:
                    return self._commit(self._db or self._connect(), jobs)
            except sqlite3.Error as error:
                code, text = error.sqlite_errorcode, f"SQLite failed with {error.sqlite_errorname} on {self._path}."
            if code in _NO_ROOM:
                if made_room:
                    raise StoreFull(text)
                self._make_room()
                made_room = True
            elif code & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > jobs[0].deadline:
                raise StoreError(text)
            time.sleep(random.uniform(0.0005, 0.003))

    def _commit(self, db: sqlite3.Connection, jobs: list[_Job]) -> list[Any]:
        if not (writes := sum(job.writes for job in jobs)):
            return [job.work(db, time.time()) for job in jobs]
        with db:
            db.execute("BEGIN IMMEDIATE")  # A deferred transaction cannot wait for the lock.
            results = [job.work(db, time.time()) for job in jobs]
            self._unswept += writes
            if self._unswept >= _SWEEP_EVERY:
                _sweep(db, 2 * self._unswept)
                self._unswept = 0
        return results

    def _make_room(self) -> None:
        """Sweeps follow writes, so a full file would get none. These start small, as they need room themselves."""
        deadline, rows = time.monotonic() + 1, 1
        with self.in_use, contextlib.suppress(sqlite3.Error):
            while self._db and time.monotonic() < deadline:
                with contextlib.suppress(sqlite3.Error):
                    self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
                with self._db:
                    self._db.execute("BEGIN IMMEDIATE")
                    if not _sweep(self._db, rows):
                        return
                rows = min(2 * rows, 256)

    def _connect(self) -> sqlite3.Connection:
        # mode=rw: a file that SQLite made anew would be readable by everyone.
        uri = f"{self._path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, uri=True, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            db.executescript(_SETUP)
        except sqlite3.Error:
            db.close()
            raise
        self._db = db
        return db


def _deliver(outcomes: list[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, outcome in outcomes:
        if not future.done():
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


def _sweep(db: sqlite3.Connection, rows: int) -> int:
    swept = db.execute(_SWEEP, (time.time(), rows)).rowcount
    for _ in range(min(db.execute("PRAGMA freelist_count").fetchone()[0] - 256, 2048)):  # A few are soon used again.
        db.execute("PRAGMA incremental_vacuum(1)").fetchall()
    return swept


# A child inherits SQLite's belief that it holds the locks of any open connection, and not the locks.
_writers: weakref.WeakSet[Writer] = weakref.WeakSet()
_forking = threading.Lock()
_held: list[Writer] = []


def _before_fork() -> None:
    _forking.acquire()
    _held.extend(_writers)
    for writer in _held:
        writer.in_use.acquire()
        writer.disconnect()


def _after_fork() -> None:
    while _held:
        _held.pop().in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):  # pragma: no branch - Windows cannot fork.
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
