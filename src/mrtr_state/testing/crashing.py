"""Kills an `@interactive` handler's worker at each point in turn."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from ..core.ledger.records import Record
from ..core.protocol import KEY_ARGUMENT, Declined, Refused
from ..guard import Guard, endpoints_of
from ..stores.memory import MemoryStore
from .player import Player

_LEASE = 300  # within the time for which a question stays open


class Crash(NamedTuple):
    point: str
    """Where the worker died, such as `"after step 'pay'"`."""
    result: Any
    """What the retry got: the handler's result, or a `Refused`."""


class _Death(BaseException):
    """No `except Exception` runs, as none would in a killed process."""


class _Dying(MemoryStore):
    """Its first user dies at a given moment. Each write has two: before it lands, and after."""

    def __init__(self, moment: int) -> None:
        super().__init__(clock=lambda: time.monotonic() + self.skipped)
        self.left, self.skipped, self.id = moment, 0, ""

    async def swap(self, id: str, *args: Any, **kwargs: Any) -> Any:
        self.id = id
        self._pass_a_moment()
        found = await super().swap(id, *args, **kwargs)
        self._pass_a_moment()
        return found

    def _pass_a_moment(self) -> None:
        self.left -= 1
        if self.left < 0 and not self.skipped:
            raise _Death


async def crashes(
    fn: Callable[..., Awaitable[Any]], answers: Mapping[str, Any], /, **arguments: Any
) -> AsyncIterator[Crash]:
    """Play one new keyed flow for each point at which its worker could die. Kill it there, retry, and yield.

    `answers` are as for `run`. Count the effects of each flow in the loop's body.
    """
    moment, over = 0, False
    while not over:
        moment += 1
        store, player = _Dying(moment), Player(fn, answers, arguments)
        key, sent = os.urandom(32), {KEY_ARGUMENT: "test"}
        dying, successor = (Guard(keys=key, store=store, lease=_LEASE) for _ in range(2))
        with contextlib.suppress(_Death):
            await player.play(dying, sent)
        store.skipped = _LEASE
        ledger = endpoints_of(successor).config.ledger
        assert ledger
        seen = await ledger.records.read(bytes.fromhex(store.id))
        assert seen and seen.record
        try:
            result = await player.play(successor, sent)
        except Refused as refused:
            result = refused
        except Declined:
            result = Refused("declined")
        yield Crash(_point(seen.record, landed=moment % 2 == 1), result)
        over = seen.record.phase in ("ended", "freed")


def _point(record: Record, *, landed: bool) -> str:
    if record.phase == "open":
        return "before a question went out" if landed else "before an answer was taken"
    if record.phase != "running":
        return "before the reply went out"
    if record.checkpoint and record.checkpoint.doubt is not None:
        return f"{'before' if landed else 'after'} step {record.checkpoint.doubt!r}"
    return "at the start of a leg" if landed else "outside the steps"
