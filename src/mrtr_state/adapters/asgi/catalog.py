"""The upstream's tools and prompts, listed with the caller's own credentials."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ...ledger.background import Background
from ...protocol import Call, Json, Refused, outcomes
from ...telemetry import log
from ...tokens import digest
from ..params import listed
from .exchange import Exchange
from .http import App, Scope, TurnedAway, rejection

_FRESH = 10  # seconds
_ENTRIES = 256
_PATIENCE = 10


class Catalog:
    def __init__(self, app: App, background: Background) -> None:
        self._app, self._background = app, background
        self._listings: dict[bytes, tuple[float, asyncio.Task[Json]]] = {}  # Calls that come together share one.

    async def tool(self, scope: Scope, call: Call, id: object) -> Mapping[str, Any] | None:
        """Raises a `TurnedAway` if the listing fails: without it, answers would escape the tool's rules."""
        key = digest(call.principal, call.variant, call.protocol_version, call.headers.get("mcp-session-id"))
        began, listing = self._listings.get(key, (0, None))
        shared = listing is not None and (not listing.done() or time.monotonic() - began < _FRESH)
        try:
            if listing and shared:
                with contextlib.suppress(TurnedAway):  # It may be meant for the other request's credentials.
                    return (await asyncio.shield(listing)).get(call.name)
            return (await asyncio.shield(self._start(key, scope, call))).get(call.name)
        except (Refused, TimeoutError, RuntimeError, LookupError, TypeError) as error:
            log.error("The upstream's tools/list failed with %s.", type(error).__name__)
            text = "The server behind the guard did not list its tools. Nothing ran: send the same request again."
            raise rejection(502, text, outcomes.INTERNAL_ERROR, id) from None

    def _start(self, key: bytes, scope: Scope, call: Call) -> asyncio.Task[Json]:
        async def fetch() -> Json:
            try:
                return {each["name"]: each async for each in self._listed("tools", scope, call)}
            except BaseException:
                self._listings.pop(key, None)
                raise

        self._listings.pop(key, None)
        self._listings[key] = (time.monotonic(), listing := self._background.start(fetch()))
        while (oldest := next(iter(self._listings))) != key and (
            len(self._listings) > _ENTRIES or time.monotonic() - self._listings[oldest][0] > _FRESH
        ):
            del self._listings[oldest]
        return listing

    async def names(self, scope: Scope, call: Call) -> set[str] | None:
        with contextlib.suppress(TurnedAway, Refused, TimeoutError, RuntimeError, LookupError, TypeError):
            return {each["name"] for kind in ("tools", "prompts") async for each in self._listed(kind, scope, call)}
        return None

    def _listed(self, kind: str, scope: Scope, call: Call) -> Any:
        return listed(kind, partial(self._fetch, scope, call))

    async def _fetch(self, scope: Scope, call: Call, method: str, params: Json) -> Json:
        of_the_call = (b"mcp-method", b"mcp-name", b"mcp-param-")
        headers = [header for header in scope["headers"] if not header[0].lower().startswith(of_the_call)]
        meta = {name: value for name, value in call.meta.items() if name.startswith("io.modelcontextprotocol/")}
        message = {"jsonrpc": "2.0", "id": secrets.token_hex(8), "method": method, "params": {**params, "_meta": meta}}
        async with asyncio.timeout(_PATIENCE):
            exchange = Exchange(self._app, self._background, None)
            reply = await exchange.request({**scope, "headers": [*headers, (b"mcp-method", method.encode())]}, message)
        return {} if reply.get("error", {}).get("code") == outcomes.METHOD_NOT_FOUND else dict(reply["result"])
