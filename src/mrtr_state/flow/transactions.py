"""`Flow.transact` as a step: its receipt's id, and its result on the way through the user's database."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from .. import sql
from ..callbacks import off_loop
from ..guard.turn import Turn
from ..protocol import InvalidState, Refused
from ..tokens import digest
from .journal import FlowError, FlowTypeError
from .steps import RolledBack
from .values import Codec, stored


def transaction(
    turn: Turn, key: str, bind: Any, codec: Codec, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Callable[[], Awaitable[str]]:
    if not sql.is_bind(bind):
        raise FlowTypeError(
            f"{key!r} needs a SQLAlchemy Engine or sessionmaker, and then its function. It opens its own connection."
        )
    if inspect.iscoroutinefunction(fn) != sql.is_async(bind):
        raise FlowTypeError(
            f"The function for {key!r} must be async for an async engine, and a plain def for a sync one."
        )

    async def action() -> str:
        assert turn.ledger
        ring, id = turn.ledger.records.ring, digest("receipt", turn.seed.hex(), key)
        purpose = b"mrtr-state receipt " + id
        work = sql.Work(
            id.hex(),
            lambda handle: fn(handle, *args, **kwargs),
            lambda value: ring.encrypt(purpose, stored(key, codec, value).encode()),
        )
        try:
            sealed = await (
                sql.run_async(bind, work)
                if sql.is_async(bind)
                else off_loop(partial(sql.run, bind, work), turn.deadline)
            )
            return ring.decrypt(purpose, sealed).decode()
        except sql.Autocommits:
            text = f"{key!r} needs transactions, and its engine commits every statement. Drop AUTOCOMMIT."
            raise RolledBack(FlowError(text)) from None
        except sql.NothingCommitted as nothing:
            raise RolledBack(nothing.error) from None
        except sql.CommittedApart:
            detail = f"The function of step {key!r} ended the transaction itself, which it must leave to the flow."
        except InvalidState:
            detail = f"The receipt of step {key!r} is unreadable."
        raise Refused("outcome_unknown", detail)

    return action
