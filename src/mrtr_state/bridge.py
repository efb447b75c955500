"""Asking on a session older than 2026-07-28, where a question is a request from the server."""

import asyncio
from collections.abc import Awaitable, Callable

from . import limits
from .call import Call
from .errors import Refused
from .host import Turn
from .jsontext import Json
from .questions import answers_digest, judge
from .settings import Settings
from .validation.answers import with_reason


class Bridge:
    """`send` returns the client's result, or `None` if the client answered with an error or is gone."""

    def __init__(
        self, send: Callable[[Json], Awaitable[object]], readmit: Callable[[], Awaitable[Call]], settings: Settings
    ) -> None:
        self._send, self._readmit, self._settings = send, readmit, settings
        self._hung_up = asyncio.Event()
        self._began = asyncio.get_running_loop().time()

    def hang_up(self) -> None:
        """A claimed leg outlives its caller, but its wait for that caller does not."""
        self._hung_up.set()

    async def consult(self, turn: Turn, key: str, request: Json, shown: Json) -> Json:
        """One valid answer, authorized and judged as a leg's would be. No answer at all counts as a cancel."""
        while (response := await self._ask(turn, shown)) is not None:
            answers_digest(response)
            call = await self._readmit()
            answers, reasons = await judge(call, self._settings.policy_for(call), {key: request}, {key: response}, {})
            if not reasons:
                return dict(answers[key])
            turn.tries += 1
            if turn.tries >= limits.TRIES:
                raise Refused("invalid_answer", reasons[key])
            shown = with_reason(request, reasons[key])
        return {"action": "cancel"}

    async def _ask(self, turn: Turn, request: Json) -> object:
        patience = self._settings.ttl
        if turn.claimed:  # It is cancelled at `ttl`, with its outcome unknown. Leave it time to end by itself.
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
