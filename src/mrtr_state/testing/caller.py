"""One caller's requests to one guard, so that a test can fail, send the same key again, and count the effects."""

import contextlib
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

from ..core.protocol import KEY_ARGUMENT, Json, Refused
from ..core.tokens import digest
from ..guard import Guard
from .crashing import LEASE, Crash, DyingStore, at_each_point
from .player import Player, Replies

T = TypeVar("T")


class Caller:
    """The argument `idempotency_key` is the call's key. The handler gets it only if it has such a parameter."""

    def __init__(self, *, principal: str | None = None) -> None:
        self._principal, self._store, self._replies = principal, DyingStore(), Replies()
        self._guard = Guard(keys=os.urandom(32), store=self._store, lease=LEASE)

    async def run(self, fn: Callable[..., Awaitable[T]], answers: Mapping[str, Any], /, **arguments: Any) -> T:
        """As `testing.run`. A key that has ended gives its result or raises its exception again."""
        return await self._player(fn, answers, arguments).play(self._guard, _as_sent(arguments))

    async def crashes(
        self, fn: Callable[..., Awaitable[Any]], answers: Mapping[str, Any], /, **arguments: Any
    ) -> AsyncIterator[Crash]:
        """As `testing.crashes`, but it also yields what the handler raises, and so gets to the points in its undos."""
        sent = _as_sent(arguments)
        async for crash in at_each_point(self._guard, self._store, lambda: self._player(fn, answers, arguments), sent):
            yield crash

    def _player(self, fn: Callable[..., Awaitable[T]], answers: Mapping[str, Any], arguments: Json) -> Player[T]:
        if KEY_ARGUMENT not in inspect.signature(fn).parameters:
            arguments = {name: value for name, value in arguments.items() if name != KEY_ARGUMENT}
        return Player(fn, answers, arguments, self._principal, self._replies)


def _as_sent(arguments: Json) -> Json:
    """Without what no client could send, such as a stand-in for `ctx`."""
    sent = {}
    for name, value in arguments.items():
        with contextlib.suppress(TypeError, Refused):
            digest(value)
            sent[name] = value
    return sent
