"""`GuardMiddleware`: which HTTP requests are MCP messages, and whose."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterable, Mapping

from ...core.ledger.background import Background
from ...core.protocol import Json, jsontext, outcomes
from ...core.telemetry import log
from ...guard import Guard, endpoints_of
from ..catalog import Catalog
from ..jsonrpc import REQUEST_BYTES, envelope
from ..params import read_call, read_headers
from . import parsing
from .http import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    TurnedAway,
    json_response,
    read_body,
    rejection,
    with_body,
    without,
)
from .origins import Origins, readable_from
from .transport import AsgiTransport, Upstream


class GuardMiddleware:
    """Guards the MCP endpoint at `path`. Other paths pass.

    A replay never reaches the app's authentication, so say who is calling: `principal_header` names a header that a
    gateway in front sets, `anonymous=True` says that nobody has an identity, or the guard has its own `principal`.
    The guard needs an `audience`.
    """

    def __init__(
        self,
        app: App,
        guard: Guard,
        *,
        principal_header: str | None = None,
        anonymous: bool = False,
        path: str = "/mcp",
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
    ) -> None:
        self._app, self._guard, endpoints = app, guard, endpoints_of(guard)
        self._header = None if principal_header is None else principal_header.strip().lower()
        if [self._header is not None, anonymous, endpoints.config.principal is not None].count(True) != 1:
            raise ValueError("Say who is calling, in one way: principal_header, anonymous, or Guard(principal=...).")
        if self._header is not None and not re.fullmatch("[a-z0-9_-]+", self._header):
            raise ValueError("The principal's header must be a header's name alone, such as x-user-id.")
        self._endpoint = endpoints.for_the_wire(stable_principal=self._header != "authorization")
        if not self._endpoint.config.audience:
            raise ValueError('An ASGI app has no name to take as the audience. Pass Guard(audience="...").')
        self._path = path.strip().strip("/").lower()
        self._origins = Origins(allowed_hosts, allowed_origins)
        self._background = Background()
        self._upstream = Upstream(app, self._background, Catalog(self._background))
        self._will_drain = False
        endpoints.serving_http()

    @contextlib.asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """A mounted app hears of no shutdown. Enter this in the parent's lifespan, so that running legs can finish."""
        self._will_drain = True
        try:
            yield
        finally:
            await self._drain()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            self._will_drain = True
            return await self._app(scope, lambda: self._lifespan_event(receive), send)
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = read_headers(scope["headers"])
        try:
            if not self._is_endpoint(scope, headers):
                return await self._app(scope, receive, send)
            self._origins.check(scope, headers)
            if "origin" in headers and scope["method"] == "POST":
                send = readable_from(headers["origin"], send)
            await self._route(scope, receive, send, headers)
        except TurnedAway as response:
            await response.send(send)

    async def _lifespan_event(self, receive: Receive) -> Message:
        message = await receive()
        if message["type"] == "lifespan.shutdown":
            await self._drain()
        return message

    async def _drain(self) -> None:
        await self._guard.aclose()
        await self._background.drain(2)

    def _is_endpoint(self, scope: Scope, headers: Mapping[str, str]) -> bool:
        """Raises a `TurnedAway` for a request that may reach the app's MCP handler by another path."""
        paths = {
            path.strip("/").lower() for path in (scope["path"], scope["path"].removeprefix(scope.get("root_path", "")))
        }
        if self._path in paths:
            return True
        below = not self._path or any(path.startswith(f"{self._path}/") for path in paths)  # as a mounted app serves
        harmless = scope["method"] in ("GET", "HEAD", "OPTIONS") and "last-event-id" not in headers
        if "mcp-method" in headers or (below and not harmless):
            raise rejection(404, "This is not the guarded MCP endpoint. The operator sets it with `path`.")
        return False

    async def _route(self, scope: Scope, receive: Receive, send: Send, headers: dict[str, str]) -> None:
        # A resumed stream would bring a reply, state and all, past the guard.
        scope = {**scope, "headers": without(scope["headers"], (b"last-event-id",))}
        if scope["method"] != "POST":
            if scope["method"] not in ("GET", "DELETE", "HEAD", "OPTIONS") or await read_body(receive):
                raise rejection(405, "Send MCP messages by POST.")
            return await self._app(*with_body(scope, b"", receive), send)

        parsing.check_encoding(headers)
        if (length := headers.get("content-length", "")).isdecimal() and float(length) > REQUEST_BYTES:
            raise rejection(413, "A request may take 16 MiB.")
        message = parsing.parse(await read_body(receive))
        method = message.get("method")
        version = parsing.protocol_version(message, headers, tasks=self._endpoint.guards_tasks)
        await self._hold_back_a_cancellation(message, headers)
        self._upstream.catalog.forget_if_listed(method)
        if not (self._endpoint.guards(method) and "id" in message):
            if error := self._endpoint.rejection(method, message.get("params")):
                raise json_response(400, envelope(message.get("id"), error))
            if "params" in message:
                message["params"] = self._endpoint.passing(method, message["params"])
            return await self._app(*with_body(scope, jsontext.dumps(message), receive), send)

        call = read_call(
            message["method"],
            message.get("params"),
            principal=None if method == "tools/list" else self._principal(scope, headers, message["id"]),
            headers=headers,
            protocol_version=version,
            variant=scope.get("query_string", b"").decode("latin-1"),
        )
        if call is None:
            raise rejection(400, "Invalid request parameters", outcomes.INVALID_PARAMS, message["id"])
        if not self._will_drain:
            self._will_drain = True
            log.warning(
                "GuardMiddleware got no lifespan, so a shutdown cuts running legs. Enter its lifespan() in yours."
            )
        await AsgiTransport(self._upstream, scope, receive, send, message, call).respond(self._endpoint)

    async def _hold_back_a_cancellation(self, message: Json, headers: Mapping[str, str]) -> None:
        """That is an older client's way to hang up, and a claimed leg must go on."""
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}}:
                if transport := self._upstream.in_the_guard.get((headers.get("mcp-session-id", ""), id)):
                    transport.hang_up()
                if exchange := self._upstream.claimed.get((headers.get("mcp-session-id"), id)):
                    await exchange.cancel_questions()
                    raise TurnedAway(202, [], b"")

    def _principal(self, scope: Scope, headers: Mapping[str, str], id: object) -> str | None:
        if self._header is None:
            return None
        count = sum(name.lower() == self._header.encode() for name, _ in scope["headers"])
        if count == 0 and self._header == "authorization":
            return None  # The app must get to answer with its challenge.
        if count != 1 or not headers[self._header].strip():
            raise rejection(403, f"The request must have exactly one {self._header} header, to name its user.", id=id)
        return headers[self._header].strip()
