"""Kills an `@interactive` handler's worker at each point in turn."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from ..core.ledger.records import Record
from ..core.protocol import KEY_ARGUMENT, Declined, Json, Refused
from ..core.tokens import FLOW_BYTES
from ..guard import Guard, endpoints_of
from ..stores.memory import MemoryStore
from .player import Player

LEASE = 300  # within the time for which a question stays open


class Crash(NamedTuple):
    point: str
    """Where the worker died, such as `"after step 'pay'"`."""
    result: Any
    """What the retry got: the handler's result, or an exception."""


class _Death(BaseException):
    """No `except Exception` runs, as none would in a killed process."""


class DyingStore(MemoryStore):
    """Its user dies at a given moment. Each write has two: before it lands, and after."""

    def __init__(self) -> None:
        super().__init__(clock=lambda: time.monotonic() + self._skipped)
        self._moments_left: int | None = None
        self._skipped = 0
        self.latest_id = ""

    def die_after(self, moments: int) -> None:
        self._moments_left = moments

    def let_the_lease_pass(self) -> None:
        self._moments_left = None
        self._skipped += LEASE

    async def swap(self, id: str, *args: Any, **kwargs: Any) -> Any:
        if len(id) != 2 * FLOW_BYTES:  # A segment counts only once a checkpoint names it.
            return await super().swap(id, *args, **kwargs)
        self.latest_id = id
        self._pass_a_moment()
        found = await super().swap(id, *args, **kwargs)
        self._pass_a_moment()
        return found

    def _pass_a_moment(self) -> None:
        if self._moments_left == 0:
            raise _Death
        if self._moments_left:
            self._moments_left -= 1


async def crashes(
    fn: Callable[..., Awaitable[Any]], answers: Mapping[str, Any], /, **arguments: Any
) -> AsyncIterator[Crash]:
    """Play one new keyed flow for each point at which its worker could die. Kill it there, retry, and yield.

    `answers` are as for `run`. Count the effects of each flow in the loop's body.
    """
    store = DyingStore()
    guard = Guard(keys=os.urandom(32), store=store, lease=LEASE)
    async for point, result in at_each_point(guard, store, lambda: Player(fn, answers, arguments), {}):
        if isinstance(result, Exception) and not isinstance(result, Refused | Declined):
            raise result
        yield Crash(point, Refused("declined") if isinstance(result, Declined) else result)


async def at_each_point(
    guard: Guard, store: DyingStore, new_player: Callable[[], Player[Any]], arguments: Json
) -> AsyncIterator[Crash]:
    """It ends with the first flow whose worker lives to write its leg's end."""
    ledger = endpoints_of(guard).config.ledger
    assert ledger
    moment, over = 0, False
    while not over:
        moment += 1
        player, sent = new_player(), arguments | {KEY_ARGUMENT: os.urandom(8).hex()}
        store.die_after(moment)
        has_died = await _dies(player.play(guard, sent))
        store.let_the_lease_pass()
        seen = await ledger.records.read(bytes.fromhex(store.latest_id))
        record = seen.record if seen else None
        try:
            result = await player.play(guard, sent)
        except Exception as error:
            result = error
        yield Crash(_point(record, landed=moment % 2 == 1), result)
        over = _has_ended(record) or not has_died


async def _dies(playing: Awaitable[object]) -> bool:
    try:
        with contextlib.suppress(Exception):  # The retry shows what became of it.
            await playing
    except _Death:
        return True
    return False


def _has_ended(record: Record | None) -> bool:
    """A failure can also leave it as it was before its claim, or without a lease for a retry to go on."""
    return record is None or (record.phase != "open" and not record.lease)


def _point(record: Record | None, *, landed: bool) -> str:
    if record is None or _has_ended(record):
        return "before the reply went out"
    if record.phase == "open":
        return "before a question went out" if landed else "before an answer was taken"
    if record.checkpoint and record.checkpoint.doubt is not None:
        return f"{'before' if landed else 'after'} step {record.checkpoint.doubt!r}"
    return "at the start of a leg" if landed else "outside the steps"
