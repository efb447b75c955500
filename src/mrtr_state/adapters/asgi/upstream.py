"""The app behind the middleware, as the guard asks it on its own: with the caller's credentials."""

import secrets
from collections.abc import Mapping
from typing import Any

import pybase64

from ...guard.host import Host
from ...ledger.background import Background
from ...protocol import Call, Json, outcomes
from ...telemetry import log
from ...tokens import digest
from ..catalog import FAILURES, Catalog, own_meta
from ..jsonrpc import envelope, from_server, reply_in
from .exchange import Exchange
from .http import App, Scope, TurnedAway, rejection


class Upstream(Host):
    def __init__(
        self, app: App, background: Background, catalog: Catalog, scope: Scope, call: Call, id: object
    ) -> None:
        self._app, self._background, self._catalog = app, background, catalog
        self._scope, self._call, self._id = scope, call, id

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        """Raises a `TurnedAway` if the listing fails: without it, answers would escape the tool's rules."""
        try:
            return (await self._catalog.tools(_viewer(call), self.request)).get(call.name)
        except FAILURES as error:
            log.error("The upstream's tools/list failed with %s.", type(error).__name__)
            text = "The server behind the guard did not list its tools. Nothing ran: send the same request again."
            raise rejection(502, text, outcomes.INTERNAL_ERROR, self._id) from None

    async def names(self) -> set[str] | None:
        return await self._catalog.names(b"names", self.request)

    async def request(self, method: str, params: Json) -> Json:
        of_the_call = (b"mcp-method", b"mcp-name", b"mcp-param-")
        headers = [header for header in self._scope["headers"] if not header[0].lower().startswith(of_the_call)]
        headers.append((b"mcp-method", method.encode()))
        if id := params.get("taskId"):
            plain = id.isascii() and id.isprintable() and id == id.strip() and not id.startswith("=?")
            headers.append((b"mcp-name", id.encode() if plain else b"=?base64?%s?=" % pybase64.b64encode(id.encode())))
        params = {**params, "_meta": own_meta(self._call) | params.get("_meta", {})}
        message = {"jsonrpc": "2.0", "id": secrets.token_hex(8), "method": method, "params": params}
        exchange = Exchange(self._app, self._background, None)
        try:
            return await exchange.request({**self._scope, "headers": headers}, message)
        except TurnedAway as away:
            if reply := reply_in(from_server(away.body)):  # The caller waits for its own id, not for ours.
                away.body = envelope(self._id, reply)
            raise


def _viewer(call: Call) -> bytes:
    return digest(call.principal, call.variant, call.protocol_version, call.headers.get("mcp-session-id"))
