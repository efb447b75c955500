"""`PostgresStore`: one statement for each trip. Behind a pooler it keeps no state in a session."""

import asyncio
import contextlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

import psycopg
from psycopg import errors
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from ...core.store import Entry, Page, StoreError, StoreFull
from ...core.telemetry import log
from . import statements
from .urls import parse

_CONNECTIONS = 16
_TRIES = 8
_NO_CONNECTION = (
    "PostgreSQL gave no connection. Check that it is up, and that the store's URL leads to a primary. "
    "The logger psycopg.pool has the cause."
)
_NO_WAL = (
    "PostgreSQL denies pg_current_wal_lsn or pg_walfile_name, by which a failover is noticed. Grant EXECUTE on both, "
    "or add detect_rollback=false to the store's URL if no failover can lose a commit, as on Aurora."
)
_NO_RIGHT = (
    "PostgreSQL failed with InsufficientPrivilege. This role needs SELECT, INSERT, UPDATE and DELETE on mrtr_state_v1, "
    "which its owner can GRANT, or CREATE on the schema if there is no such table yet."
)
_OPEN_TABLE = (
    "The table mrtr_state_v1 can be written by %s, through default privileges or PUBLIC. Whoever deletes a record "
    "makes its key run again. REVOKE ALL on it from each that is no worker's role."
)


class _Rejected(StoreError):
    """The server was reached, and turned the statement down."""


class PostgresStore:
    """`url` is libpq's. The table is made on first use, in the first schema of the search path."""

    def __init__(self, url: str) -> None:
        self._settings, detect_rollback = parse(url)
        self._sql = statements.for_entries(detect_rollback=detect_rollback)
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], AsyncConnectionPool] = {}
        self._writes: dict[int, Iterator[int]] = defaultdict(itertools.count)  # by process id, so a fork begins at 0
        self._grants_checked = False

    async def read(self, id: str) -> Entry | None:
        rows = await self._execute(self._sql.read, {"id": id})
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
        values = {"id": id, "expected": expected, "version": version, "data": data, "ttl": float(ttl), "claim": claim}
        if next(self._writes[os.getpid()]) % statements.SWEEP_EVERY == 0:  # The first too: it may be the only one.
            with contextlib.suppress(_Rejected, StoreFull):
                await self._execute(statements.SWEEP, None)
                await self._check_grants()
        for _ in range(_TRIES):
            if await self._execute(self._sql.insert if expected is None else self._sql.update, values):
                return True
            # The statement's own snapshot may not show the write that it lost to.
            found = await self.read(id)
            if (found.version if found else None) != expected or (found and claim and found.doubtful):
                return found
        raise StoreError("A record in PostgreSQL keeps changing.")

    async def page(self, cursor: str | None) -> Page:
        rows = await self._execute(self._sql.page, {"id": cursor or ""})
        return [(row[0], _entry(row)) for row in rows], rows[-1][0] if rows else None

    async def aclose(self) -> None:
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.close()

    async def _check_grants(self) -> None:
        """A table that was there already is left as it is, since workers may share it under several roles."""
        if self._grants_checked:
            return
        self._grants_checked = True
        if writers := await self._execute(statements.DEFAULT_WRITERS, None):
            log.warning(_OPEN_TABLE, ", ".join(role for (role,) in writers))

    async def _execute(self, statement: str, values: dict[str, Any] | None) -> list[Any]:
        """Once cancelled, psycopg waits for the server to agree. The caller must not, if that server hangs."""
        task = asyncio.create_task(self._persist(statement, values))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            raise

    async def _persist(self, statement: str, values: dict[str, Any] | None) -> list[Any]:
        pool, missing = await self._pool(), False
        for _ in range(_TRIES):
            try:
                connection = await pool.getconn()
            except PoolTimeout:
                raise StoreError(_NO_CONNECTION) from None
            try:
                if missing:
                    await connection.execute(statements.CREATE)
                cursor = await connection.execute(statement, values, binary=True)
                return await cursor.fetchall() if cursor.description else []
            except psycopg.Error as error:
                failure, missing = _explained(error), isinstance(error, errors.UndefinedTable)
                if isinstance(error, errors.ObjectNotInPrerequisiteState | errors.ReadOnlySqlTransaction):
                    await connection.close()  # It leads to a standby.
                if isinstance(error, errors.DiskFull):
                    raise StoreFull("PostgreSQL's disk is full.") from None
                if not (missing or connection.closed or isinstance(error, errors.SerializationFailure)):
                    break
                broken = connection.closed
            finally:
                await pool.putconn(connection)
            if broken:
                await pool.check()
        raise _Rejected(failure)

    async def _pool(self) -> AsyncConnectionPool:
        owner = (os.getpid(), asyncio.get_running_loop())
        if (pool := self._pools.get(owner)) is None:
            self._pools = {other: pool for other, pool in self._pools.items() if not other[1].is_closed()}
            options = self._settings | {"autocommit": True, "prepare_threshold": None}
            pool = self._pools[owner] = AsyncConnectionPool(
                kwargs=options,
                min_size=1,
                max_size=_CONNECTIONS,
                open=False,
                timeout=4,
                reconnect_timeout=2,
                configure=_prepare_if_direct,
            )
        if pool.closed:
            await pool.open()
        return pool


async def _prepare_if_direct(connection: psycopg.AsyncConnection[Any]) -> None:
    """A pooler announces a made-up process id. Behind one, a prepared statement's name may be another client's."""
    if await (await connection.execute("SELECT pg_backend_pid()")).fetchone() == (connection.info.backend_pid,):
        connection.prepare_threshold = 2


def _explained(error: psycopg.Error) -> str:
    """The server's own text can repeat a row."""
    if re.search("pg_current_wal_lsn|pg_walfile_name|wal_level", error.diag.message_primary or ""):
        return _NO_WAL
    if isinstance(error, errors.InsufficientPrivilege):
        return _NO_RIGHT
    return f"PostgreSQL failed with {type(error).__name__}."


def _entry(row: Any) -> Entry:
    return Entry(row[1], row[2], max(0.0, row[3]), row[4])
