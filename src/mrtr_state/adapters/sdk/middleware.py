"""The guard as middleware of the official SDK's low-level `Server`, on which `MCPServer` and FastMCP are built."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import AsyncIterator, Callable, Collection
from typing import Any

import anyio
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.context import CallNext, HandlerResult
from mcp.server.request_state import RequestStateBoundary, authenticated_principal
from mcp.shared.exceptions import MCPError

from ...core.protocol import MODERN, Call, Json, NotRun, outcomes
from ...core.telemetry import log
from ...core.transport import Identity
from ...guard import Guard, endpoints_of
from ..params import read_call, read_headers
from .transport import MALFORMED, Context, SdkTransport, on_the_wire


class Middleware:
    """For the low-level `Server`. Subclasses know more about their framework's tools."""

    def __init__(self, server: Any, guard: Guard | None) -> None:
        self.server = server
        self.low = self.low_level()
        if any(isinstance(each, Middleware) for each in self.low.middleware):
            raise RuntimeError("This server is already protected. Call protect() once.")
        self.guard = guard or Guard.from_env()
        self._endpoints = endpoints_of(self.guard)
        self._bind_principal: Callable[[Context], str | None] | None = None
        self._names_listed = False

    def low_level(self) -> Any:
        return self.server

    def stable_name(self) -> str | None:
        return str(self.low.name)

    def access_token(self) -> AccessToken | None:
        return get_access_token()

    def never_ran(self, call: Call, error: MCPError) -> bool:
        """Whether this error certainly came before the handler."""
        return False

    async def names(self) -> Collection[str] | None:
        """The names of all tools and prompts, if they can be had without a request."""
        return None

    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, SdkTransport]:
        return call, SdkTransport(self, ctx)

    def install(self) -> Guard:
        """Take the place of the SDK's own sealing. Left in the list, its key and time limit would still apply."""
        chain = self.low.middleware
        boundaries = [each for each in chain if isinstance(each, RequestStateBoundary)]
        audience = self.stable_name()
        for boundary in boundaries:
            security = boundary._security
            audience = security.audience or audience
            if security.bind_principal not in (None, authenticated_principal):
                if self._endpoints.config.principal:
                    raise ValueError("Both bind_principal and Guard(principal=...) are set. Keep one of them.")
                self._bind_principal = security.bind_principal
            if security.ttl not in (600, self._endpoints.config.ttl):
                log.warning("The guard's ttl replaces that of RequestStateSecurity. Pass Guard(ttl=%g).", security.ttl)
        self.endpoint = self._endpoints.for_server(audience)
        position = chain.index(boundaries[0]) if boundaries else len(chain)
        chain[position:] = [self, *(each for each in chain[position:] if each not in boundaries)]
        self.low.lifespan = self._around(self.low.lifespan)
        return self.guard

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if not self.endpoint.guards(ctx.method) or ctx.request_id is None:
            if rejection := self.endpoint.rejection(ctx.method, ctx.params):
                raise MCPError(**rejection["error"])
            params = self.endpoint.passing(ctx.method, ctx.params)
            return await call_next(ctx if params is ctx.params else dataclasses.replace(ctx, params=params))
        fields: Json = {"protocol_version": ctx.protocol_version}
        if ctx.request is not None:
            self._endpoints.serving_http()
            fields["headers"] = read_headers(ctx.request.scope["headers"])
        if ctx.protocol_version < MODERN:
            fields["capabilities"] = on_the_wire(ctx.session.client_capabilities)
        identity = self._identify(ctx, fields)
        call = read_call(ctx.method, ctx.params, **fields)
        if call is None:
            raise MCPError(**MALFORMED["error"])
        call, transport = await self.call_for(ctx, call)
        transport.identity, transport.call_next = identity, call_next
        try:
            reply = await self.endpoint.serve(call, transport)
        except NotRun as rejected:
            raise rejected.args[0] from None
        if "error" in reply:
            raise MCPError(reply["error"]["code"], reply["error"]["message"], reply["error"].get("data"))
        result: Json = reply["result"]
        if ctx.protocol_version >= MODERN and outcomes.SERVER_INFO not in (meta := result.get("_meta") or {}):
            result = {**result, "_meta": {**meta, outcomes.SERVER_INFO: self.low.server_info_stamp}}
        return result

    def _identify(self, ctx: Context, fields: Json) -> Identity:
        """Put the caller into the `fields` of a `Call`."""
        if self._bind_principal:
            try:
                fields["principal"] = self._bind_principal(ctx)
            except Exception:  # The SDK calls it only for state, so it may fail for a call that has none.
                fields["variant"] = secrets.token_hex(16)  # No token opens for this call, nor one made for it.
                return "shared"
            return "verified" if fields["principal"] is None else "chosen"
        if (token := self.access_token()) is None:
            return "verified"
        claims = token.claims or {}
        subject = token.subject or claims.get("sub")
        fields["principal"] = json.dumps(
            [token.client_id, claims.get("iss"), subject], separators=(",", ":"), default=str
        )
        return "verified" if subject else "shared"

    def _around(self, lifespan: Any) -> Any:
        entered = 0  # Some transports enter the lifespan once for each connection.

        @contextlib.asynccontextmanager
        async def guarded(server: Any) -> AsyncIterator[Any]:
            nonlocal entered
            async with lifespan(server) as state:
                if not self._names_listed and (names := await self.names()) is not None:
                    self._names_listed = True
                    self.endpoint.compare_names(names)
                entered += 1
                try:
                    yield state
                finally:
                    entered -= 1
                    if not entered:  # Running legs still need what the server's own lifespan holds.
                        with anyio.CancelScope(shield=True):
                            await self.guard.aclose()

        return guarded
