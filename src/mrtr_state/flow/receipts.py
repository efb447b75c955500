"""An effect and its receipt as one commit, in the user's own database.

The receipt goes in first. Its primary key is what stops a paused worker and its successor from both committing.
"""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

try:
    from sqlalchemy import (
        BigInteger,
        Column,
        Connection,
        Engine,
        LargeBinary,
        MetaData,
        String,
        Table,
        bindparam,
        event,
    )
    from sqlalchemy.exc import DBAPIError, IntegrityError
    from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
    from sqlalchemy.orm import Session, sessionmaker
    from sqlalchemy.util import await_only, greenlet_spawn
except ImportError:
    raise ImportError("flow.transact needs the sql extra: install mrtr-state[sql].") from None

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
_prepared: weakref.WeakSet[Any] = weakref.WeakSet()


class Work(NamedTuple):
    id: str
    fn: Callable[[Any], Any]
    seal: Callable[[Any], bytes]


class Autocommits(Exception):
    """A rollback does not undo a write there."""


class CommittedApart(Exception):
    """The user's function ended the transaction, so the receipt proves nothing."""


class NothingCommitted(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def is_bind(bind: object) -> bool:
    return isinstance(bind, Engine | sessionmaker) or is_async(bind)


def is_async(bind: object) -> bool:
    return isinstance(bind, AsyncEngine | async_sessionmaker)


async def run_async(bind: Any, work: Work) -> bytes:
    """The same code runs in a greenlet, as SQLAlchemy's own async classes run its sync ones."""
    return await greenlet_spawn(run, bind, work._replace(fn=lambda handle: await_only(work.fn(handle))))


def run(bind: Any, work: Work) -> bytes:
    """The receipt's result, whoever committed it. Any exception but `NothingCommitted` leaves the effect in doubt."""
    reached = False
    try:
        _prepare(bind)
        with _opened(bind) as (handle, own):
            transaction, commits = own.begin(), _watch_commits(own)
            _insert(own, work.id)
            reached = True
            try:
                value = work.fn(handle)
            finally:
                if commits:
                    raise CommittedApart
            if not transaction.is_active:
                raise CommittedApart
            result = work.seal(value)
            if _connection(own).execute(_FILL, {"receipt": work.id, "result": result}).rowcount != 1:
                raise CommittedApart
            transaction.commit()
            return result
    except (Autocommits, CommittedApart):
        raise
    except Exception as error:
        try:
            found = _look_up(bind, work.id)
        except DBAPIError:
            raise (error if reached else NothingCommitted(error)) from None
        if found is None:
            raise NothingCommitted(error) from None
        return found


def _look_up(bind: Any, id: str) -> bytes | None:
    """By an insert, which waits for a commit that is still on its way. A select would not."""
    with _opened(bind) as (_, own):
        try:
            _insert(own, id)
            return None
        except IntegrityError:
            own.rollback()
        result: bytes | None = _connection(own).execute(_SELECT, {"receipt": id}).one().result
    if result is None:
        raise CommittedApart
    return result


def _prepare(bind: Any) -> None:
    """Make the table, and see that a rollback works: drivers have many ways to context autocommit on."""
    if bind in _prepared:
        return
    for last in (False, True):  # Another worker may be making it too.
        with contextlib.suppress(*() if last else (DBAPIError,)), _opened(bind) as (_, own):
            RECEIPTS.create(_connection(own), checkfirst=True)
            own.commit()
    with _opened(bind) as (_, own):
        _insert(own, probe := os.urandom(32).hex())
        own.rollback()
        if _connection(own).execute(_DELETE, {"receipt": probe}).rowcount:
            raise Autocommits
    _prepared.add(bind)


@contextlib.contextmanager
def _opened(bind: Any) -> Iterator[tuple[Any, Connection | Session]]:
    """What the user's function gets, and its sync self. Leaving rolls back what is not committed."""
    if isinstance(bind, AsyncEngine):
        handle: Any = await_only(bind.connect().start())
        own = handle.sync_connection
    else:
        handle = bind.connect() if isinstance(bind, Engine) else bind()
        own = handle.sync_session if is_async(bind) else handle
    with own:
        yield handle, own


def _connection(own: Connection | Session) -> Connection:
    return own.connection() if isinstance(own, Session) else own


def _insert(own: Connection | Session, id: str) -> None:
    _connection(own).execute(_INSERT, {"id": id, "created": int(time.time())})


def _watch_commits(own: Connection | Session) -> list[None]:
    commits: list[None] = []
    if isinstance(own, Session):
        event.listen(own, "before_commit", lambda _: None if own.in_nested_transaction() else commits.append(None))
    event.listen(_connection(own), "commit", lambda _: commits.append(None))
    return commits
