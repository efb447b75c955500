"""An effect and its receipt as one commit, in the user's own database.

The receipt goes in first. Its primary key is what stops a paused worker and its successor from both committing.
"""

import contextlib
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlalchemy import BigInteger, Column, Connection, LargeBinary, MetaData, String, Table, bindparam, inspect, text
from sqlalchemy.exc import DBAPIError, IntegrityError
from sqlalchemy.util import await_only, greenlet_spawn

from .binds import CommittedApart, Misuse, transaction_on
from .steps import NotSent, RolledBack

VOID = b""
"""The result of a receipt that only keeps a paused worker from committing."""
RECEIPTS = Table(
    "mrtr_state_receipts",
    MetaData(),
    Column("id", String(64), primary_key=True),
    Column("created", BigInteger, nullable=False),
    Column("result", LargeBinary),
)
_THIS = RECEIPTS.c.id == bindparam("receipt")
_INSERT, _FILL = RECEIPTS.insert(), RECEIPTS.update().where(_THIS)
_SELECT, _DELETE = RECEIPTS.select().where(_THIS), RECEIPTS.delete().where(_THIS)
_LOCK_WAIT = "1s"
_SET_LOCK_WAIT = text("SELECT set_config('lock_timeout', :wait, true)")
_OTHER_ROLES = text("""
SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
FROM pg_class, aclexplode(relacl) WHERE oid = to_regclass(:table) AND grantee <> relowner""")
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()


class Work(NamedTuple):
    id: str
    fn: Callable[[Any], Any]
    seal: Callable[[Any], bytes]
    may_be_locked: bool = False
    """Whether a frozen worker may hold the receipt."""
    follows_doubt: bool = False
    """Whether an earlier try may still be on its way."""


async def run_async(bind: Any, work: Work) -> bytes:
    """The same code runs in a greenlet, as SQLAlchemy's own async classes run its sync ones."""
    return await greenlet_spawn(run, bind, work._replace(fn=lambda handle: await_only(work.fn(handle))))


def run(bind: Any, work: Work) -> bytes:
    """The receipt's result, whoever committed it. Any exception but a `DidNotAct` leaves the effect in doubt."""
    try:
        return _try(bind, work)
    except NotSent as failure:
        if not _is_disconnect(failure.error):
            raise
    return _try(bind, work)  # The server had dropped an idle connection, and the pool now makes new ones.


def is_lock_timeout(error: Exception) -> bool:
    cause = getattr(error, "orig", None)
    codes = [getattr(cause, name, None) for name in ("sqlstate", "pgcode", "sqlite_errorname")]
    return "55P03" in codes or "SQLITE_BUSY" in codes


def _is_disconnect(error: Exception) -> bool:
    return isinstance(error, DBAPIError) and error.connection_invalidated


def _try(bind: Any, work: Work) -> bytes:
    is_connected = has_begun = False
    try:
        _prepare(bind)
        with transaction_on(bind) as transaction:
            is_connected = True
            _insert(transaction.connection, work.id, is_impatient=work.may_be_locked)
            has_begun = True
            result = work.seal(transaction.call(work.fn))
            if transaction.connection.execute(_FILL, {"receipt": work.id, "result": result}).rowcount != 1:
                raise CommittedApart
            transaction.commit()
            return result
    except CommittedApart:
        raise
    except Exception as error:
        if not has_begun and (not is_connected or _is_disconnect(error) or is_lock_timeout(error)):
            raise NotSent(error) from None
        return _after_a_failure(bind, work, error, has_begun=has_begun)


def _after_a_failure(bind: Any, work: Work, error: Exception, *, has_begun: bool) -> bytes:
    try:
        found = _look_up(bind, work.id, fences=work.follows_doubt and has_begun)
    except CommittedApart:
        raise
    except Exception:
        raise (error if has_begun else NotSent(error)) from None
    if found is None:
        raise (RolledBack if has_begun else NotSent)(error) from None
    return found


def _look_up(bind: Any, id: str, *, fences: bool) -> bytes | None:
    """By an insert, which waits for a commit that is still on its way. A select would not."""
    with contextlib.suppress(IntegrityError), transaction_on(bind) as transaction:
        _insert(transaction.connection, id, VOID, is_impatient=True)
        if fences:
            transaction.commit()
        return None
    with transaction_on(bind) as transaction:
        result: bytes | None = transaction.connection.execute(_SELECT, {"receipt": id}).one().result
    if result is None:
        raise CommittedApart
    return result


def _prepare(bind: Any) -> None:
    """Make the table, and see that a rollback works: drivers have many ways to turn autocommit on."""
    if bind in _prepared:
        return
    try:
        _make_table(bind)
    except DBAPIError:  # Another worker may be making it too.
        _make_table(bind)
    probe = os.urandom(32).hex()
    with transaction_on(bind) as transaction:
        _insert(transaction.connection, probe)
    with transaction_on(bind) as transaction:
        if transaction.connection.execute(_DELETE, {"receipt": probe}).rowcount:
            raise Misuse("needs transactions, and its engine commits every statement. Drop AUTOCOMMIT.")
    _prepared.add(bind)


def _make_table(bind: Any) -> None:
    with transaction_on(bind) as transaction:
        connection = transaction.connection
        schema = connection.schema_for_object(RECEIPTS)  # An engine may have a `schema_translate_map`.
        if not inspect(connection).has_table(RECEIPTS.name, schema):
            RECEIPTS.create(connection)
            if connection.dialect.name == "postgresql":
                _close_to_others(connection, schema)
            transaction.commit()


def _close_to_others(connection: Connection, schema: str | None) -> None:
    """Default privileges may give a new table to other roles, and whoever deletes a receipt has its effect again."""
    table = RECEIPTS.name
    if schema:
        table = f"{connection.dialect.identifier_preparer.quote_schema(schema)}.{table}"
    for role in connection.scalars(_OTHER_ROLES, {"table": table}).all():
        connection.exec_driver_sql(f"REVOKE ALL ON {table} FROM {role}", execution_options={"no_parameters": True})


def _insert(connection: Connection, id: str, result: bytes | None = None, *, is_impatient: bool = False) -> None:
    """Only PostgreSQL waits for a lock without a limit of its own."""
    usual = None
    if is_impatient and connection.dialect.name == "postgresql":
        usual = connection.scalar(text("SELECT current_setting('lock_timeout')"))
        connection.execute(_SET_LOCK_WAIT, {"wait": _LOCK_WAIT})
    connection.execute(_INSERT, {"id": id, "created": int(time.time()), "result": result})
    if usual is not None:
        connection.execute(_SET_LOCK_WAIT, {"wait": usual})
