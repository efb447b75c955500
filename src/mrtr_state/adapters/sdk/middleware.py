"""The guard as middleware of the official SDK's low-level `Server`, on which `MCPServer` and FastMCP are built."""

import contextlib
import dataclasses
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from typing import Any

import anyio
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.request_state import RequestStateBoundary, authenticated_principal
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import InputRequiredResult, Request
from pydantic import BaseModel, RootModel, ValidationError

from ...guard.guard import Guard, doors_of
from ...guard.host import Host, Identity
from ...guard.turn import current
from ...protocol import ASKING_METHODS, MODERN, Call, CannotAsk, Json, NotRun, outcomes
from ...tasks.wire import Tasks, without_task_ids
from ...telemetry import log
from ..jsonrpc import LISTEN
from ..params import listed, read_call, read_headers, write_params
from .patterns import with_flags
from .session import ending_with_the_call

Context = ServerRequestContext[Any, Any]

_MALFORMED = outcomes.error(outcomes.INVALID_PARAMS, "Invalid request parameters", "")


class Middleware:
    """For the low-level `Server`. Subclasses know more about their framework's tools."""

    def __init__(self, server: Any, guard: Guard | None) -> None:
        self.server = server
        self.low = self.low_level()
        if any(isinstance(each, Middleware) for each in self.low.middleware):
            raise RuntimeError("This server is already protected. Call protect() once.")
        self.guard = guard or Guard.from_env()
        self._doors = doors_of(self.guard)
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

    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, "RequestHost"]:
        return call, RequestHost(self, ctx)

    def install(self) -> Guard:
        """Take the place of the SDK's own sealing. Left in the list, its key and time limit would still apply."""
        chain = self.low.middleware
        boundaries = [each for each in chain if isinstance(each, RequestStateBoundary)]
        audience = self.stable_name()
        for boundary in boundaries:
            security = boundary._security
            audience = security.audience or audience
            if security.bind_principal not in (None, authenticated_principal):
                if self._doors.config.principal:
                    raise ValueError("Both bind_principal and Guard(principal=...) are set. Keep one of them.")
                self._bind_principal = security.bind_principal
            if security.ttl not in (600, self._doors.config.ttl):
                log.warning("The guard's ttl replaces that of RequestStateSecurity. Pass Guard(ttl=%g).", security.ttl)
        self.entrance = self._doors.for_server(audience)
        self.tasks = Tasks(self.entrance)
        position = chain.index(boundaries[0]) if boundaries else len(chain)
        chain[position:] = [self, *(each for each in chain[position:] if each not in boundaries)]
        self.low.lifespan = self._around(self.low.lifespan)
        return self.guard

    async def __call__(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        if ctx.method == "tools/list" and self.entrance.amends_tools:
            listing = Call(ctx.method, "", {}, protocol_version=ctx.protocol_version)
            return dict(self.entrance.amended(listing, {"result": on_the_wire(await call_next(ctx))})["result"])
        if ctx.method == LISTEN and self.tasks.guarded:
            return await call_next(dataclasses.replace(ctx, params=without_task_ids(ctx.params)))
        about_a_task = self.tasks.handles(ctx.method)
        if not (ctx.method in ASKING_METHODS or about_a_task) or ctx.request_id is None:
            return await call_next(ctx)
        fields: Json = {"protocol_version": ctx.protocol_version}
        if ctx.request is not None:
            self._doors.serving_http()
            fields["headers"] = read_headers(ctx.request.scope["headers"])
        if ctx.protocol_version < MODERN:
            fields["capabilities"] = on_the_wire(ctx.session.client_capabilities)
        identity = self._identify(ctx, fields)
        call = read_call(ctx.method, ctx.params, **fields)
        if call is None:
            raise MCPError(**_MALFORMED["error"])
        call, host = await self.call_for(ctx, call)
        host.identity = identity
        if self.entrance.wants_names:
            self.entrance.wants_names = False
            with contextlib.suppress(MCPError):
                items = [item for kind in ("tools", "prompts") async for item in listed(kind, host.fetch)]
                self.entrance.compare_names({item["name"] for item in items})

        async def handler(call: Call) -> Json:
            params = write_params(ctx.params or {}, call)
            try:
                inner = ctx if params == ctx.params else dataclasses.replace(ctx, params=params)
                if host.send and (handover := current.get()) and handover.turn.claim:
                    inner = dataclasses.replace(inner, session=ending_with_the_call(ctx.session, handover.turn))
                return {"result": on_the_wire(await call_next(inner))}
            except MCPError as error:
                if self.never_ran(call, error):
                    raise NotRun(error) from None
                return outcomes.error(error.code, error.message, error.data)
            except ValidationError:
                return _MALFORMED

        async def forward(params: Json) -> Json:
            return await as_reply(call_next(dataclasses.replace(ctx, params={**(ctx.params or {}), **params})))

        try:
            reply = await (
                self.tasks.request(call, forward, host) if about_a_task else self.tasks.serve(call, handler, host)
            )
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
                    self.entrance.compare_names(names)
                entered += 1
                try:
                    yield state
                finally:
                    entered -= 1
                    if not entered:  # Running legs still need what the server's own lifespan holds.
                        with anyio.CancelScope(shield=True):
                            await self.guard.aclose()

        return guarded


class RequestHost(Host):
    def __init__(self, middleware: Middleware, ctx: Context) -> None:
        self.middleware, self.ctx = middleware, ctx
        if ctx.protocol_version < MODERN and ctx.session.can_send_request:
            self.send = self._send

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        async for tool in listed("tools", self.fetch):
            if tool["name"] == call.name:
                return tool
        return None

    async def fetch(self, method: str, params: Json) -> Json:
        entry = self.middleware.low.get_request_handler(method)
        if entry is None:
            return {}
        ctx = dataclasses.replace(self.ctx, method=method, params=params)
        return on_the_wire(await entry.handler(ctx, entry.params_type.model_validate(params)))

    async def request(self, method: str, params: Json) -> Json:
        return await as_reply(self.fetch(method, params))

    async def of(self, call: Call) -> Host:
        return (await self.middleware.call_for(self.ctx, call))[1]

    def shield(self) -> anyio.CancelScope:
        return anyio.CancelScope(shield=True)

    def leave(self, reply: Json, cause: Exception | None) -> object:
        if cause is None:
            return InputRequiredResult.model_validate(reply["result"])
        raise MCPError(outcomes.REFUSED, "The flow ended without a result.") from None

    async def _send(self, request: Json) -> object:
        params = request["params"]
        if params.get("mode") == "url":  # Only older versions have this field, and they require it.
            params = {**params, "elicitationId": secrets.token_urlsafe(16)}
        message: Any = Request[Json, str](method=request["method"], params=params)
        metadata = ServerMessageMetadata(related_request_id=self.ctx.request_id)
        try:
            return (await self.ctx.session.send_request(message, RootModel[Json], metadata=metadata)).root
        except ValidationError:
            return {}  # a malformed result, so it is asked again
        except MCPError as error:
            if error.code == outcomes.METHOD_NOT_FOUND:
                raise CannotAsk from None
            return None


async def as_reply(handling: Awaitable[Any]) -> Json:
    try:
        return {"result": on_the_wire(await handling)}
    except MCPError as error:
        return outcomes.error(error.code, error.message, error.data)
    except ValidationError:
        return _MALFORMED


def definition(tool: Any) -> Json:
    """The wire form of a tool object of `MCPServer` or FastMCP."""
    schemas = {
        "inputSchema": with_flags(tool.parameters, getattr(tool, "fn", None)),
        "outputSchema": tool.output_schema,
    }
    return {"name": tool.name, **schemas, "annotations": on_the_wire(tool.annotations), "_meta": tool.meta}


def on_the_wire(value: BaseModel | Json | None) -> Json:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return value or {}
