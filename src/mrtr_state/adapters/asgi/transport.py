"""The app behind the middleware, during one request. The guard's own requests go with the caller's credentials."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pybase64

from ...core.handler import running_leg
from ...core.ledger.background import Background
from ...core.protocol import Call, Json, jsontext, outcomes
from ...core.telemetry import log
from ...core.tokens import digest
from ...core.transport import Transport
from ...endpoint import Endpoint
from ..catalog import FAILURES, Catalog, own_meta
from ..hang_ups import listening
from ..jsonrpc import envelope, from_server, reply_in
from ..params import rewritten
from .events import event
from .exchange import Exchange
from .http import App, Receive, Scope, Send, TurnedAway, rejection
from .responder import Responder

_EVENT_STREAM = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_OWN_IDS = range(1 << 30, 1 << 31)  # Some servers take only integers of 32 bits. A client counts from the other end.


@dataclass(repr=False)
class Upstream:
    """What all requests to one app share."""

    app: App
    background: Background
    catalog: Catalog
    claimed: dict[tuple[str | None, object], Exchange] = field(default_factory=dict)
    """The calls that must go on if their client leaves, by session and request id."""
    in_the_guard: dict[tuple[str, object], "AsgiTransport"] = field(default_factory=dict)
    """In the same way, all that the guard has. The app may not have heard of one yet."""


class AsgiTransport(Transport):
    def __init__(
        self, upstream: Upstream, scope: Scope, receive: Receive, send: Send, message: Json, call: Call
    ) -> None:
        self._upstream, self._scope, self._receive = upstream, scope, receive
        self._message, self._id, self._call = message, message["id"], call
        self._responder = Responder(send, self._id)
        self._exchange = Exchange(upstream.app, upstream.background, self._responder.relay)
        self._has_hung_up = False

    async def respond(self, endpoint: Endpoint) -> None:
        try:
            with self._cancellable():
                reply = await endpoint.serve(self._call, self)
        except asyncio.CancelledError:
            self._responder.close()
            raise
        except TurnedAway as away:
            if not self._responder.is_streaming:
                raise
            turned_away = outcomes.error(
                outcomes.INTERNAL_ERROR, f"The server answered HTTP {away.status}. Nothing ran."
            )
            reply = reply_in(from_server(away.body)) or turned_away
        await self._responder.finish(reply, self._exchange.status, self._exchange.headers)

    async def forward(self, call: Call) -> Json:
        message, leg = rewritten(self._message, call), running_leg()
        if leg and leg.claim:
            return await self._forward_to_its_end(message)
        try:
            return await self._exchange.request(self._scope, message, self._receive)
        finally:
            self._upstream.catalog.forget_if_listed(call.method)

    async def _forward_to_its_end(self, message: Json) -> Json:
        name = (self._call.headers.get("mcp-session-id"), self._id)
        self._responder.claimed = True
        self._upstream.claimed[name] = self._exchange
        try:
            return await self._exchange.request(self._scope, message)
        finally:
            self._upstream.claimed.pop(name, None)

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        """Raises a `TurnedAway` if the listing fails: without it, answers would escape the tool's rules."""
        try:
            return await self._upstream.catalog.tool(call.name, _viewer(call), self.request)
        except FAILURES as error:
            log.error("The upstream's tools/list failed with %s.", type(error).__name__)
            text = "The server behind the guard did not list its tools. Nothing ran: send the same request again."
            raise rejection(502, text, outcomes.INTERNAL_ERROR, self._id) from None

    async def notify(self, method: str, params: Json) -> None:
        if "text/event-stream" in self._call.headers.get("accept", ""):
            message = jsontext.dumps({"jsonrpc": "2.0", "method": method, "params": params})
            await self._responder.relay(_EVENT_STREAM, event(message))

    def watching_for_hang_up(self) -> contextlib.AbstractContextManager[object]:
        return listening(self._receive, self.hang_up)

    @contextlib.contextmanager
    def _cancellable(self) -> Iterator[None]:
        """Without a session, nothing says whose request a cancellation names."""
        name = (self._call.headers.get("mcp-session-id", ""), self._id)
        if name[0]:
            self._upstream.in_the_guard[name] = self
        try:
            yield
        finally:
            self._upstream.in_the_guard.pop(name, None)

    def hang_up(self) -> None:
        self._has_hung_up = True

    def has_hung_up(self) -> bool:
        return self._has_hung_up

    async def list_names(self, report: Callable[[Collection[str] | None], None]) -> None:
        report(await self._upstream.catalog.names(b"names", self.request))

    async def request(self, method: str, params: Json) -> Json:
        of_the_call = (b"mcp-method", b"mcp-name", b"mcp-param-")
        headers = [header for header in self._scope["headers"] if not header[0].lower().startswith(of_the_call)]
        headers.append((b"mcp-method", method.encode()))
        if id := params.get("taskId"):
            headers.append((b"mcp-name", _as_header(id)))
        params = {**params, "_meta": own_meta(self._call) | params.get("_meta", {})}
        message = {"jsonrpc": "2.0", "id": secrets.choice(_OWN_IDS), "method": method, "params": params}
        exchange = Exchange(self._upstream.app, self._upstream.background, None)
        try:
            return await exchange.request({**self._scope, "headers": headers}, message)
        except TurnedAway as away:
            if reply := reply_in(from_server(away.body)):  # The caller waits for its own id, not for ours.
                away.body = envelope(self._id, reply)
            raise


def _as_header(text: str) -> bytes:
    is_plain = text.isascii() and text.isprintable() and text == text.strip() and not text.startswith("=?")
    return text.encode() if is_plain else b"=?base64?%s?=" % pybase64.b64encode(text.encode())


def _viewer(call: Call) -> bytes:
    return digest(call.principal, call.variant, call.protocol_version, call.headers.get("mcp-session-id"))
