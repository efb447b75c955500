"""The two seams of a leg: what a framework adds to a `Call`, and what `@interactive` shares with the guard."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from .call import Call
from .jsontext import Json

Handler = Callable[[Call], Awaitable[Json]]
Identity = Literal["verified", "shared", "chosen"]


class LegEnded(Exception):
    """Carries control from `@interactive` back to the guard, where a framework has no better way."""


class Host:
    """An adapter's view of one request. These defaults serve `Guard.handle`."""

    identity: Identity = "verified"
    """Where `Call.principal` is from. A shared one may stand for many users, as a token without a subject does."""

    send: Callable[[Json], Awaitable[object]] | None = None
    """Sends a question as a server request, on an older session that can carry one."""

    async def admit(self, call: Call) -> None:
        """Run the framework's own authorization, which a replay would never reach. Raises `Refused`."""

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        return call.tool

    def leave(self, reply: Json, cause: Exception | None) -> object:
        """Return or raise whatever takes an `@interactive` handler quietly out through the framework."""
        raise LegEnded


@dataclass(slots=True, repr=False)
class Turn:
    """One run of a handler. `@interactive` finds it in `current_turn`, so it needs no framework's context."""

    call: Call
    host: Host
    consult: Callable[["Turn", str, Json, Json], Awaitable[Json]] | None
    """`Bridge.consult`, on an older session that can be asked."""
    single_use: bool
    claimed: bool = False
    taken_over: bool = False
    """Whether a dead worker began this leg before."""
    seed: bytes = b""
    tries: int = 0
    """On the way in and out: how often the latest question was asked before."""
    interactive: bool = False
    acted: bool = False
    """Whether an interactive flow has begun a step, in any leg."""
    withdrew: bool = False
    """Whether an interactive flow found that an answer no longer holds."""
    reply: Json | None = None
    """Replaces whatever the framework makes of the handler's end."""
    asked: Json | None = None
    """The questions in `reply`, without the reason for asking them again."""
    over: bool = False

    def flow_seed(self) -> bytes:
        self.seed = self.seed or os.urandom(16)
        return self.seed

    @property
    def harmless(self) -> bool:
        return self.interactive and not self.acted


current_turn: ContextVar[Turn | None] = ContextVar("mrtr_state.turn", default=None)
