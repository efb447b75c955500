"""One transaction on a SQLAlchemy engine or sessionmaker, and the ways in which a function can get out of it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection, Engine, event
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker
from sqlalchemy.orm import Session, sessionmaker
from sqlalchemy.util import await_only

_ELSEWHERE = (
    "must be one transaction, and its session turned to a second database. Give each database its own transact."
)
_ROLLED_BACK = (
    "was rolled back, by its function or by a failure that the function caught. Nothing was committed. "
    "To go on after a failure, use begin_nested()."
)


class Misuse(Exception):
    """Nothing is committed. The text follows the step's key."""


class CommittedApart(Exception):
    """The user's function has committed by itself, so the receipt proves nothing."""


def is_bind(bind: object) -> bool:
    return isinstance(bind, Engine | sessionmaker) or is_async(bind)


def is_async(bind: object) -> bool:
    return isinstance(bind, AsyncEngine | async_sessionmaker)


class Transaction:
    def __init__(self, bind: Any, handle: Any, own: Connection | Session) -> None:
        """`handle` is what the user's function gets, and `own` is its sync self."""
        self._handle, self._own = handle, own
        self._root = own.begin()
        self.connection = _connection_of(bind, own) if isinstance(own, Session) else own
        self._has_committed = False
        self._misuse: Misuse | None = None
        self._listeners = contextlib.ExitStack()

    def call(self, fn: Callable[[Any], Any]) -> Any:
        """Its result, if all that it wrote is still in this transaction."""
        self._listen(self.connection, "commit", self._on_commit)
        if isinstance(self._own, Session):
            self._listen(self._own, "before_commit", self._on_session_commit)
            self._listen(self._own, "after_begin", self._on_connection)
        try:
            result = fn(self._handle)
        finally:
            if self._has_committed:
                raise CommittedApart
        if self._misuse or not self._root.is_active:
            raise self._misuse or Misuse(_ROLLED_BACK)
        if isinstance(self._own, Session):
            self._own.flush()
        return result

    def commit(self) -> None:
        self._root.commit()

    def stop_listening(self) -> None:
        """A session may be bound to a connection that its owner goes on using."""
        self._listeners.close()

    def _listen(self, target: Connection | Session, name: str, listener: Callable[..., None]) -> None:
        event.listen(target, name, listener)
        self._listeners.callback(event.remove, target, name, listener)

    def _on_commit(self, connection: Connection) -> None:
        self._has_committed = True

    def _on_session_commit(self, session: Session) -> None:
        self._has_committed |= not session.in_nested_transaction()

    def _on_connection(self, session: Session, transaction: object, connection: Connection) -> None:
        """Before the session sends anything on it."""
        if connection is self.connection:
            return
        misuse = self._misuse = Misuse(_ELSEWHERE if session.get_transaction() is self._root else _ROLLED_BACK)

        def refuse(*_: object) -> None:
            raise misuse

        self._listen(connection, "before_cursor_execute", refuse)  # The function may catch this, and try again.
        refuse()


@contextlib.contextmanager
def transaction_on(bind: Any) -> Iterator[Transaction]:
    """Leaving rolls back what is not committed."""
    if isinstance(bind, AsyncEngine):
        handle: Any = await_only(bind.connect().start())
        own = handle.sync_connection
    else:
        handle = bind.connect() if isinstance(bind, Engine) else bind()
        own = handle.sync_session if is_async(bind) else handle
    with own:
        transaction = Transaction(bind, handle, own)
        try:
            yield transaction
        finally:
            transaction.stop_listening()


def _connection_of(maker: Any, session: Session) -> Connection:
    if isinstance(session.bind, Connection) and session.bind.in_transaction():
        raise Misuse("must commit, and its session is inside another transaction. Bind the sessionmaker to an engine.")
    if session.bind is None and maker.kw.get("binds"):
        first = next(iter(maker.kw["binds"].values()))
        return session.connection(bind_arguments={"bind": getattr(first, "sync_engine", first)})
    return session.connection()
