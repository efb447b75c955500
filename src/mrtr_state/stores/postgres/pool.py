"""The connections of one event loop, and a statement's tries on them. Behind a pooler, no session keeps state."""

import asyncio
import re
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg import errors
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from ...core.store import StoreError, StoreFull
from . import statements

Values = dict[str, Any] | None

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


class Rejected(StoreError):
    """The server was reached, and turned the statement down."""


class Pool:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._pool = AsyncConnectionPool(
            kwargs=settings | {"autocommit": True, "prepare_threshold": None},
            min_size=1,
            max_size=_CONNECTIONS,
            open=False,
            timeout=4,
            reconnect_timeout=2,
            configure=_prepare_if_direct,
        )

    async def execute(self, statement: str, values: Values | Callable[[], Values] = None) -> list[Any]:
        """The rows, once the statement is committed. A function for `values` is called when there is a connection.

        Once cancelled, psycopg waits for the server to agree. The caller must not, if that server hangs.
        """
        task = asyncio.create_task(self._persist(statement, values))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.cancel()
            raise

    async def aclose(self) -> None:
        await self._pool.close()

    async def _persist(self, statement: str, values: Values | Callable[[], Values]) -> list[Any]:
        pool, missing = self._pool, False
        if pool.closed:
            await pool.open()
        for _ in range(_TRIES):
            try:
                connection = await pool.getconn()
            except PoolTimeout:
                raise StoreError(_NO_CONNECTION) from None
            try:
                if missing:
                    await connection.execute(statements.CREATE)
                cursor = await connection.execute(statement, values() if callable(values) else values, binary=True)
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
                await asyncio.shield(pool.putconn(connection))  # Cancelled halfway, it would lose the connection.
            if broken:
                await pool.check()
        raise Rejected(failure)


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
