"""A server's tools, kept briefly. Calls that come together share one listing."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ..core.ledger.background import Background
from ..core.protocol import Call, Json, NotRun, Refused, outcomes
from .params import pages

Request = Callable[[str, Json], Awaitable[Json]]
"""Sends the guard's own request, by its method and params, and returns the reply."""

FAILURES = (Refused, TimeoutError, RuntimeError, LookupError, TypeError)
_FRESH = 10  # seconds
_PATIENCE = 10
_ENTRIES = 256


def own_meta(call: Call) -> Json:
    """What the guard's own request takes over from the caller's."""
    return {name: value for name, value in call.meta.items() if name.startswith("io.modelcontextprotocol/")}


class _Listing(NamedTuple):
    by_name: dict[str, Json]
    may_go_on: bool
    """It stopped at an empty cursor. Many servers mean the end by that, but the specification allows a next page."""


class _View(NamedTuple):
    viewer: bytes
    past_an_empty_cursor: bool = False


class Catalog:
    def __init__(self, background: Background) -> None:
        self.background = background
        self._listings: dict[_View, tuple[float, asyncio.Task[_Listing]]] = {}

    async def tool(self, name: str, viewer: bytes, request: Request) -> Json | None:
        """`viewer` stands for whatever may change the list."""
        tools = await self._tools(_View(viewer), request)
        if name not in tools.by_name and tools.may_go_on:
            tools = await self._tools(_View(viewer, past_an_empty_cursor=True), request)
        return tools.by_name.get(name)

    async def names(self, viewer: bytes, request: Request) -> set[str] | None:
        """Of tools and prompts, if they can be had."""
        with contextlib.suppress(NotRun, *FAILURES):
            tools = await self._tools(_View(viewer), request)
            prompts = await _list("prompts", request, past_an_empty_cursor=False)
            return {*tools.by_name, *prompts.by_name}
        return None

    def forget(self) -> None:
        self._listings.clear()

    def forget_if_listed(self, method: object) -> None:
        """The guard must not judge by an older list than a client has had."""
        if method == "tools/list":
            self.forget()

    async def _tools(self, view: _View, request: Request) -> _Listing:
        began, listing = self._listings.get(view, (0, None))
        if listing and (not listing.done() or _now() - began < _FRESH):
            with contextlib.suppress(NotRun):  # It may be meant for the other request's credentials.
                return listing.result() if listing.done() else await asyncio.shield(listing)
        return await asyncio.shield(self._start(view, request))

    def _start(self, view: _View, request: Request) -> asyncio.Task[_Listing]:
        async def fetch() -> _Listing:
            try:
                return await _list("tools", request, past_an_empty_cursor=view.past_an_empty_cursor)
            except BaseException:
                self._listings.pop(view, None)
                raise

        self._listings.pop(view, None)
        self._listings[view] = (_now(), listing := self.background.start(fetch()))
        while (oldest := next(iter(self._listings))) != view and (
            len(self._listings) > _ENTRIES or _now() - self._listings[oldest][0] > _FRESH
        ):
            del self._listings[oldest]
        return listing


def _now() -> float:
    return asyncio.get_running_loop().time()


async def _list(kind: str, request: Request, *, past_an_empty_cursor: bool) -> _Listing:
    async def fetch(method: str, params: Json) -> Json:
        async with asyncio.timeout(_PATIENCE):
            reply = await request(method, params)
        return {} if reply.get("error", {}).get("code") == outcomes.METHOD_NOT_FOUND else dict(reply["result"])

    by_name: dict[str, Json] = {}
    async for page in pages(kind, fetch):
        by_name |= {each["name"]: each for each in page.get(kind) or ()}
        if page.get("nextCursor") == "" and not past_an_empty_cursor:
            return _Listing(by_name, may_go_on=True)
    return _Listing(by_name, may_go_on=False)
