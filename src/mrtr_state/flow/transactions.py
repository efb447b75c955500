"""`Flow.transact` as a step: its receipt's id, and its result on the way through the user's database."""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from ..core.callbacks import off_loop
from ..core.protocol import InvalidState, Refused
from ..core.request import Leg
from ..core.tokens import digest
from . import receipts
from .journal import FlowError, FlowTypeError
from .steps import RolledBack
from .values import Codec, stored


def transaction(
    leg: Leg, key: str, bind: Any, codec: Codec, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Callable[[], Awaitable[str]]:
    if not receipts.is_bind(bind):
        raise FlowTypeError(
            f"{key!r} needs a SQLAlchemy Engine or sessionmaker, and then its function. It opens its own connection."
        )
    if inspect.iscoroutinefunction(fn) != receipts.is_async(bind):
        raise FlowTypeError(
            f"The function for {key!r} must be async for an async engine, and a plain def for a sync one."
        )

    async def action() -> str:
        assert leg.request.single_use_ledger
        ring, id = leg.request.single_use_ledger.records.ring, digest("receipt", leg.seed.hex(), key)
        purpose = b"mrtr-state receipt " + id
        work = receipts.Work(
            id.hex(),
            lambda handle: fn(handle, *args, **kwargs),
            lambda value: ring.encrypt(purpose, stored(key, codec, value).encode()),
        )
        try:
            sealed = await (
                receipts.run_async(bind, work)
                if receipts.is_async(bind)
                else off_loop(partial(receipts.run, bind, work), leg.deadline)
            )
            return ring.decrypt(purpose, sealed).decode()
        except receipts.Autocommits:
            text = f"{key!r} needs transactions, and its engine commits every statement. Drop AUTOCOMMIT."
            raise RolledBack(FlowError(text)) from None
        except receipts.NothingCommitted as nothing:
            raise RolledBack(nothing.error) from None
        except receipts.CommittedApart:
            detail = f"The function of step {key!r} ended the transaction itself, which it must leave to the flow."
        except InvalidState:
            detail = f"The receipt of step {key!r} is unreadable."
        raise Refused("outcome_unknown", detail)

    return action
