"""What all ways in have in common."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from mrtr_state import Guard

from ..facts import Json, Request
from ..loop import Process
from ..upstream import CAPABILITIES, TASKS, VERSION

if TYPE_CHECKING:
    from ..world import World

MODERN, OLDER = "2026-07-28", "2025-11-25"
USER = "example/user"

Ask = Callable[[Json], Json]
"""Takes the params of a server's `elicitation/create`, and returns the user's answer."""


def version_of(client: str) -> str:
    return OLDER if client.startswith("older") else MODERN


def capabilities_of(client: str) -> Json:
    capabilities: Json = {} if "no elicitation" in client else {"elicitation": {"form": {}}}
    if client in ("current", "no elicitation"):
        capabilities["extensions"] = {TASKS: {}}
    return capabilities


def message_of(request: Request) -> Json:
    meta: Json = {USER: request.order.user}
    if version_of(request.client) == MODERN:
        meta |= {VERSION: MODERN, CAPABILITIES: capabilities_of(request.client)}
    params = {**request.params, "_meta": meta}
    return {"jsonrpc": "2.0", "id": request.number, "method": request.method, "params": params}


class Way:
    def __init__(self, world: "World", process: Process, guard: Guard) -> None:
        self.world, self.process, self.guard = world, process, guard

    async def exchange(self, request: Request, ask: Ask, leaving: asyncio.Future[str]) -> Json | None:
        """The reply, if one comes. `leaving` gets `cancels` or `hangs up` if the client does."""
        raise NotImplementedError

    async def list_tools(self, request: Request) -> None:
        """The host lists the tools, on each connection that it has."""
        await self.exchange(request, dict, asyncio.get_running_loop().create_future())

    def close(self) -> None:
        """Release what the system gave it."""


async def unless_left(reply: asyncio.Future[Json | None], leaving: asyncio.Future[str]) -> Json | None:
    await asyncio.wait([reply, leaving], return_when=asyncio.FIRST_COMPLETED)
    return reply.result() if reply.done() else None
