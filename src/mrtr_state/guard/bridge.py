"""Asking on a session older than 2026-07-28, where a question is a request from the server."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ..protocol import Json
from .questions import Asking, answers_digest

Judge = Callable[[Asking, Any], Awaitable[Asking]]


class Bridge:
    def __init__(self, send: Callable[[Json], Awaitable[object]], ttl: float) -> None:
        self._send, self._ttl = send, ttl
        self._hung_up = asyncio.Event()
        self._began = asyncio.get_running_loop().time()

    def hang_up(self) -> None:
        """A claimed leg outlives its caller, but its wait for that caller does not."""
        self._hung_up.set()

    async def consult(self, asking: Asking, judge: Judge, *, claimed: bool) -> Asking:
        """Ask the one question until its answer is valid. No answer at all counts as a cancel."""
        (key,) = asking.requests
        while (response := await self._ask(asking.shown[key], claimed)) is not None:
            answers_digest(response)
            asking = await judge(asking, {key: response})
            if not asking.reasons:
                return asking
            if refused := asking.dead_end():
                raise refused
        return replace(asking, kept={key: {"action": "cancel"}})

    async def _ask(self, request: Json, claimed: bool) -> object:
        patience = self._ttl
        if claimed:  # It is cancelled at `ttl`, with its outcome unknown. Leave it time to end by itself.
            patience = self._began + 0.9 * patience - asyncio.get_running_loop().time()
        if self._hung_up.is_set() or patience <= 0:
            return None
        answer, hung_up = asyncio.ensure_future(self._send(request)), asyncio.ensure_future(self._hung_up.wait())
        try:
            await asyncio.wait([answer, hung_up], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else None
        finally:
            answer.cancel()
            hung_up.cancel()
