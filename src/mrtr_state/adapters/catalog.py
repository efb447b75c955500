"""A server's tools, kept briefly. Calls that come together share one listing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from ..core.ledger.background import Background
from ..core.protocol import Call, Json, NotRun, Refused, outcomes
from .params import listed

Request = Callable[[str, Json], Awaitable[Json]]
"""Sends the guard's own request, by its method and params, and returns the reply."""

FAILURES = (Refused, TimeoutError, RuntimeError, LookupError, TypeError)
_FRESH = 10  # seconds
_PATIENCE = 10
_ENTRIES = 256


def own_meta(call: Call) -> Json:
    """What the guard's own request takes over from the caller's."""
    return {name: value for name, value in call.meta.items() if name.startswith("io.modelcontextprotocol/")}


class Catalog:
    def __init__(self, background: Background) -> None:
        self.background = background
        self._listings: dict[bytes, tuple[float, asyncio.Task[Json]]] = {}

    async def tools(self, viewer: bytes, request: Request) -> Json:
        """By name. `viewer` stands for whatever may change the list."""
        began, listing = self._listings.get(viewer, (0, None))
        if listing and (not listing.done() or _now() - began < _FRESH):
            with contextlib.suppress(NotRun):  # It may be meant for the other request's credentials.
                return listing.result() if listing.done() else await asyncio.shield(listing)
        return await asyncio.shield(self._start(viewer, request))

    async def names(self, viewer: bytes, request: Request) -> set[str] | None:
        """Of tools and prompts, if they can be had."""
        with contextlib.suppress(NotRun, *FAILURES):
            return {*await self.tools(viewer, request), *await _by_name("prompts", request)}
        return None

    def forget(self) -> None:
        self._listings.clear()

    def forget_if_listed(self, method: object) -> None:
        """The guard must not judge by an older list than a client has had."""
        if method == "tools/list":
            self.forget()

    def _start(self, viewer: bytes, request: Request) -> asyncio.Task[Json]:
        async def fetch() -> Json:
            try:
                return await _by_name("tools", request)
            except BaseException:
                self._listings.pop(viewer, None)
                raise

        self._listings.pop(viewer, None)
        self._listings[viewer] = (_now(), listing := self.background.start(fetch()))
        while (oldest := next(iter(self._listings))) != viewer and (
            len(self._listings) > _ENTRIES or _now() - self._listings[oldest][0] > _FRESH
        ):
            del self._listings[oldest]
        return listing


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _by_name(kind: str, request: Request) -> Json:
    async def page(method: str, params: Json) -> Json:
        async with asyncio.timeout(_PATIENCE):
            reply = await request(method, params)
        return {} if reply.get("error", {}).get("code") == outcomes.METHOD_NOT_FOUND else dict(reply["result"])

    return {each["name"]: each async for each in listed(kind, page)}
