"""A store for a fleet, on PostgreSQL. Behind a pooler it keeps no state in a session."""

import asyncio
import contextlib
import itertools
import os
from typing import Any, Literal

from ..core.store import PAGE, Entry, Page, StoreError, StoreFull

try:
    import psycopg
    from psycopg import errors
    from psycopg.conninfo import conninfo_to_dict
    from psycopg_pool import AsyncConnectionPool, PoolTimeout
except ImportError:
    raise ImportError("A PostgreSQL store needs the postgres extra: install mrtr-state[postgres].") from None

_CONNECTIONS = 16
_TRIES = 8
_SWEEP_EVERY = 100  # writes. A sweep takes twice as many rows, so it outruns them.
_DEFAULTS: dict[str, Any] = {"connect_timeout": 3, "tcp_user_timeout": 5000, "application_name": "mrtr-state"}

# Workers that start together take turns under the lock.
_CREATE = """
SELECT pg_advisory_xact_lock(hashtext('mrtr_state_v1'));
CREATE TABLE IF NOT EXISTS mrtr_state_v1 (
    id text COLLATE "C" PRIMARY KEY, version bytea NOT NULL, data bytea NOT NULL, timeline text NOT NULL,
    written timestamptz NOT NULL, expires timestamptz NOT NULL
);
CREATE INDEX IF NOT EXISTS mrtr_state_v1_expires ON mrtr_state_v1 (expires);
"""
# A promotion changes the timeline at once, and a restart does not. A standby has none, and fails.
_TIMELINE = "left(pg_walfile_name(pg_current_wal_lsn()), 8)"
_EXPIRES = "statement_timestamp() + make_interval(secs => %(ttl)s)"
_DURABLY = """RETURNING
    CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"""
_INSERT = f"""
INSERT INTO mrtr_state_v1 AS kept VALUES (%(id)s, %(version)s, %(data)b, {_TIMELINE}, statement_timestamp(), {_EXPIRES})
ON CONFLICT (id) DO UPDATE SET
    version = excluded.version, data = excluded.data, written = excluded.written, expires = excluded.expires,
    timeline = CASE WHEN kept.expires <= excluded.written THEN excluded.timeline ELSE kept.timeline END
WHERE kept.expires <= excluded.written OR kept.version = excluded.version {_DURABLY}"""
_UPDATE = f"""
UPDATE mrtr_state_v1 SET version = %(version)s, data = %(data)b, written = statement_timestamp(), expires = {_EXPIRES}
WHERE id = %(id)s AND expires > statement_timestamp() AND CASE
    WHEN version = %(expected)s THEN NOT %(claim)s OR timeline = {_TIMELINE} ELSE version = %(version)s
END {_DURABLY}"""
_LIVE = f"""
SELECT id, version, data, extract(epoch FROM statement_timestamp() - written)::float8, timeline <> now.timeline_now
FROM mrtr_state_v1, (SELECT {_TIMELINE} AS timeline_now) AS now WHERE expires > statement_timestamp()"""
_SWEEP = f"""
DELETE FROM mrtr_state_v1 WHERE id IN (
    SELECT id FROM mrtr_state_v1 WHERE expires <= statement_timestamp()
    ORDER BY expires LIMIT {2 * _SWEEP_EVERY} FOR UPDATE SKIP LOCKED
)"""


class PostgresStore:
    """`url` is libpq's. The table is made on first use, in the first schema of the search path."""

    def __init__(self, url: str) -> None:
        scheme, separator, rest = url.strip().partition("://")
        try:
            self._settings: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(f"postgresql://{rest}")}
            if not (separator and scheme.lower().startswith("postgres")) or "@" in self._settings.get("host", "")[1:]:
                raise ValueError
            if self._settings.get("port", "").strip(",0123456789"):  # A password with a slash ends up there.
                raise ValueError
        except (psycopg.Error, ValueError):  # libpq's own text can repeat the password.
            raise ValueError(
                "The PostgreSQL URL must read postgresql://[user:password@]host[:port][/database][?option=value]. "
                "Percent-encode the password. The options are libpq's."
            ) from None
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], AsyncConnectionPool] = {}
        self._writes = itertools.count(1)

    async def read(self, id: str) -> Entry | None:
        rows = await self._execute(f"{_LIVE} AND id = %(id)s", {"id": id})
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
        if next(self._writes) % _SWEEP_EVERY == 0:
            with contextlib.suppress(StoreError):
                await self._execute(_SWEEP, None)
        for _ in range(_TRIES):
            if await self._execute(_INSERT if expected is None else _UPDATE, values):
                return True
            # The statement's own snapshot may not show the write that it lost to.
            found = await self.read(id)
            if (found.version if found else None) != expected or (found and claim and found.doubtful):
                return found
        raise StoreError("A record in PostgreSQL keeps changing.")

    async def page(self, cursor: str | None) -> Page:
        rows = await self._execute(f"{_LIVE} AND id > %(id)s ORDER BY id LIMIT {PAGE}", {"id": cursor or ""})
        return [(row[0], _entry(row)) for row in rows], rows[-1][0] if rows else None

    async def aclose(self) -> None:
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.close()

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
                raise StoreError("PostgreSQL gave no connection. Check that it is up, and the store's URL.") from None
            try:
                if missing:
                    await connection.execute(_CREATE)
                cursor = await connection.execute(statement, values, binary=True)
                return await cursor.fetchall() if cursor.description else []
            except psycopg.Error as error:
                failure, missing = type(error).__name__, isinstance(error, errors.UndefinedTable)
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
        raise StoreError(f"PostgreSQL failed with {failure}.")  # Its own text can repeat a row.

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


def _entry(row: Any) -> Entry:
    return Entry(row[1], row[2], max(0.0, row[3]), row[4])
