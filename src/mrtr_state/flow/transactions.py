"""`Flow.transact` as a step: its receipt's id, and its result on the way through the user's database."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from ..core.callbacks import off_loop
from ..core.protocol import InvalidState, Refused
from ..core.request import Leg
from ..core.tokens import digest
from .journal import FlowError, FlowTypeError
from .sequencer import Halt
from .steps import DidNotAct, NotSent, Steps
from .values import Codec, stored

try:
    from . import binds, receipts
except ImportError:
    raise ImportError("flow.transact needs the sql extra: install mrtr-state[sql].") from None


class TransactStep:
    def __init__(self, leg: Leg, steps: Steps, key: str, bind: Any, codec: Codec, fn: Callable[..., Any]) -> None:
        if not binds.is_bind(bind):
            raise FlowTypeError(
                f"{key!r} needs a SQLAlchemy Engine or sessionmaker, and then its function. "
                "It opens its own connection."
            )
        if inspect.iscoroutinefunction(fn) != binds.is_async(bind):
            raise FlowTypeError(
                f"The function for {key!r} must be async for an async engine, and a plain def for a sync one."
            )
        self._leg, self._steps, self._key, self._bind, self._codec, self._fn = leg, steps, key, bind, codec, fn

    async def run(self, args: Any, kwargs: Any, follows_doubt: bool) -> str:
        key = self._key
        try:
            return await self._past_void_receipts(lambda handle: self._fn(handle, *args, **kwargs), follows_doubt)
        except DidNotAct as failure:
            if isinstance(failure.error, binds.Misuse):
                failure.error = FlowError(f"{key!r} {failure.error}")
            if follows_doubt and isinstance(failure, NotSent) and receipts.is_lock_timeout(failure.error):
                raise Halt(Refused("in_progress", f"An earlier try of step {key!r} still holds its lock.")) from None
            raise
        except binds.CommittedApart:
            detail = f"The function of step {key!r} ended the transaction itself, which it must leave to the flow."
        except InvalidState:
            detail = f"The receipt of step {key!r} is unreadable."
        raise Refused("outcome_unknown", detail)

    async def _past_void_receipts(self, fn: Callable[[Any], Any], follows_doubt: bool) -> str:
        """A try that ends a doubt by its rollback leaves a void receipt. Only the claim's holder may pass that."""
        id, numbers = digest("receipt", self._leg.seed.hex(), self._key), itertools.count(1)
        while (result := await self._under_receipt(id, fn, follows_doubt)) is None:
            await self._steps.checkpoint(f"Step {self._key!r} could not be recorded, so it did not run.")
            id = digest("receipt", self._leg.seed.hex(), self._key, next(numbers))
        return result

    async def _under_receipt(self, id: bytes, fn: Callable[[Any], Any], follows_doubt: bool) -> str | None:
        assert self._leg.request.single_use_ledger
        ring, purpose = self._leg.request.single_use_ledger.records.ring, b"mrtr-state receipt " + id

        def seal(value: object) -> bytes:
            return ring.encrypt(purpose, stored(self._key, self._codec, value).encode())

        work = receipts.Work(id.hex(), fn, seal, self._leg.start.dead is not None, follows_doubt)
        if binds.is_async(self._bind):
            sealed = await receipts.run_async(self._bind, work)
        else:
            sealed = await off_loop(partial(receipts.run, self._bind, work), self._leg.deadline)
        return None if sealed == receipts.VOID else ring.decrypt(purpose, sealed).decode()
