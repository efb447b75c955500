"""Asking on a session older than 2026-07-28, where a question is a request from the server."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from .audit import Audit
from .protocol import Json
from .questions import Asking, answers_digest

T = TypeVar("T")
Judge = Callable[[Asking, Any], Awaitable[Asking]]


async def ask_until_valid(asking: Asking, ask: Callable[[Asking], Awaitable[object]], judge: Judge) -> Asking | None:
    """Ask the one question until its answer is valid. `None` once `ask` brings no answer."""
    (key,) = asking.requests
    while (response := await ask(asking)) is not None:
        answers_digest(response)  # for its limits
        asking = await judge(asking, {key: response})
        if not asking.reasons:
            return asking
        if refused := asking.dead_end():
            raise refused
    return None


class LegacyAsker:
    def __init__(self, send: Callable[[Json], Awaitable[object]], ttl: float) -> None:
        self._send, self._ttl = send, ttl
        self._hung_up = asyncio.Event()

    def hang_up(self) -> None:
        """A leg may outlive its caller, but its wait for that caller does not."""
        self._hung_up.set()

    async def consult(self, asking: Asking, judge: Judge, deadline: float | None, audit: Audit | None) -> Asking:
        """The one question with its valid answer. No answer at all counts as a cancel."""
        tries = asking.tries

        async def send(asking: Asking) -> object:
            if audit:
                await audit.asked(asking.shown)
            return await self._send(*asking.shown.values())

        async def ask(asking: Asking) -> object:
            nonlocal tries
            tries = asking.tries
            return await self.unless_hung_up(partial(send, asking), deadline)

        answered = await ask_until_valid(asking, ask, judge)
        if answered is None:
            return Asking(asking.requests, {key: {"action": "cancel"} for key in asking.requests}, tries)
        if audit:
            await audit.answered(answered.requests, answered.kept)
        return answered

    async def unless_hung_up(self, ask: Callable[[], Awaitable[T]], deadline: float | None) -> T | None:
        """The answer, if it comes in time and while the caller still wants the call."""
        patience = self._ttl if deadline is None else deadline - asyncio.get_running_loop().time()
        if self._hung_up.is_set() or patience <= 0:
            return None
        answer, hung_up = asyncio.ensure_future(ask()), asyncio.ensure_future(self._hung_up.wait())
        try:
            await asyncio.wait([answer, hung_up], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() and not self._hung_up.is_set() else None
        finally:
            answer.cancel()
            hung_up.cancel()
