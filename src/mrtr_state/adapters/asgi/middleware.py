"""`GuardMiddleware`: which HTTP requests go through the guard, and as whom."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping

from ...guard.guard import Guard, doors_of
from ...guard.turn import current
from ...ledger.background import Background
from ...protocol import ASKING_METHODS, Call, Json, Refused, jsontext, outcomes
from ...tasks.wire import Tasks, without_task_ids
from ...telemetry import log
from ..catalog import Catalog
from ..jsonrpc import LISTEN, REQUEST_BYTES
from ..params import read_call, read_headers, write_params
from . import parsing
from .exchange import Exchange
from .http import (
    App,
    Message,
    Receive,
    Scope,
    Send,
    TurnedAway,
    read_body,
    rejection,
    with_body,
    without,
)
from .origins import Origins, readable_from
from .responder import Responder
from .upstream import Upstream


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
        self._app, self._guard, doors = app, guard, doors_of(guard)
        self._header = None if principal_header is None else principal_header.strip().lower()
        if [self._header is not None, anonymous, doors.config.principal is not None].count(True) != 1:
            raise ValueError("Say who is calling, in one way: principal_header, anonymous, or Guard(principal=...).")
        if self._header is not None and not re.fullmatch("[a-z0-9_-]+", self._header):
            raise ValueError("The principal's header must be a header's name alone, such as x-user-id.")
        self._entrance = doors.own()
        if not self._entrance.site.audience:
            raise ValueError('An ASGI app has no name to take as the audience. Pass Guard(audience="...").')
        self._tasks = Tasks(self._entrance, stable_principal=self._header != "authorization")
        self._path = path.strip().strip("/").lower()
        self._origins = Origins(allowed_hosts, allowed_origins)
        self._background = Background()
        self._claimed: dict[tuple[str | None, object], Exchange] = {}  # by session and request id
        self._catalog = Catalog(self._background)
        self._will_drain = False
        doors.serving_http()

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
        version = parsing.protocol_version(message, headers, tasks=self._tasks.guarded)
        match message:  # An older client's way to hang up. A claimed leg must go on.
            case {"method": "notifications/cancelled", "params": {"requestId": str(id) | int(id)}}:
                if exchange := self._claimed.get((headers.get("mcp-session-id"), id)):
                    await exchange.cancel_questions()
                    raise TurnedAway(202, [], b"")
        if message.get("method") == "tools/list" and "id" in message:
            self._catalog.forget()  # The guard must not judge by an older list than the host has.
            if self._entrance.amends_tools:
                listing = Call("tools/list", "", {}, headers=headers)
                return await self._list_tools(scope, receive, send, message, listing)
        if message.get("method") == LISTEN and self._tasks.guarded:
            message = without_task_ids(message, 3)
        if not (message.get("method") in ASKING_METHODS or self._tasks.handles(message.get("method"))):
            return await self._app(*with_body(scope, jsontext.dumps(message), receive), send)

        call = read_call(
            message["method"],
            message.get("params"),
            principal=self._principal(scope, headers, message["id"]),
            headers=headers,
            protocol_version=version,
            variant=scope.get("query_string", b"").decode("latin-1"),
        )
        if call is None:
            raise rejection(400, "Invalid request parameters", outcomes.INVALID_PARAMS, message["id"])
        await self._serve(scope, receive, send, message, call)

    def _principal(self, scope: Scope, headers: Mapping[str, str], id: object) -> str | None:
        if self._header is None:
            return None
        count = sum(name.lower() == self._header.encode() for name, _ in scope["headers"])
        if count == 0 and self._header == "authorization":
            return None  # The app must get to answer with its challenge.
        if count != 1 or not headers[self._header].strip():
            raise rejection(403, f"The request must have exactly one {self._header} header, to name its user.", id=id)
        return headers[self._header].strip()

    async def _serve(self, scope: Scope, receive: Receive, send: Send, message: Json, call: Call) -> None:
        upstream = Upstream(self._app, self._background, self._catalog, scope, call, message["id"])
        if self._entrance.wants_names and (names := await upstream.names()) is not None:
            self._entrance.compare_names(names)
        if not self._will_drain:
            self._will_drain = True
            log.warning(
                "GuardMiddleware got no lifespan, so a shutdown cuts running legs. Enter its lifespan() in yours."
            )
        responder = Responder(send, message["id"])
        exchange = Exchange(self._app, self._background, responder.relay)

        def forward(params: Json) -> Awaitable[Json]:
            return exchange.request(scope, {**message, "params": (message.get("params") or {}) | params})

        async def handler(call: Call) -> Json:
            handover = current.get()
            assert handover
            forwarded = {**message, "params": write_params(message["params"], call)}
            if not handover.turn.claim:
                return await exchange.request(scope, forwarded, receive)
            responder.claimed = True
            self._claimed[name := (call.headers.get("mcp-session-id"), message["id"])] = exchange
            try:
                return await exchange.request(scope, forwarded)
            finally:
                self._claimed.pop(name, None)

        try:
            if self._tasks.handles(call.method):
                reply = await self._tasks.request(call, forward, upstream)
            else:
                reply = await self._tasks.serve(call, handler, upstream)
        except asyncio.CancelledError:
            responder.close()
            raise
        await responder.finish(reply, exchange.status, exchange.headers)

    async def _list_tools(self, scope: Scope, receive: Receive, send: Send, message: Json, call: Call) -> None:
        responder = Responder(send, message["id"])
        exchange = Exchange(self._app, self._background, responder.relay)
        try:
            reply = self._entrance.amended(call, await exchange.request(scope, message, receive))
        except Refused as broken:
            reply = outcomes.error(outcomes.INTERNAL_ERROR, broken.detail)
        self._catalog.forget()  # Nor by one that it began to fetch meanwhile.
        await responder.finish(reply, exchange.status, exchange.headers)
