"""One request to a server that is built on the official SDK."""

import contextlib
import dataclasses
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, Protocol

import anyio
from mcp.server.context import CallNext, ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp_types import InputRequiredResult, Notification, Request
from pydantic import BaseModel, RootModel, ValidationError

from ...core.handler import running_leg
from ...core.protocol import MODERN, Call, CannotAsk, Json, NotRun, outcomes
from ...core.transport import Transport
from ..hang_ups import listening
from ..params import listed, write_params
from .patterns import with_flags
from .session import ending_with_the_call

Context = ServerRequestContext[Any, Any]

MALFORMED = outcomes.error(outcomes.INVALID_PARAMS, "Invalid request parameters", "")


class Framework(Protocol):
    """What a transport needs of the middleware."""

    server: Any
    low: Any

    def never_ran(self, call: Call, error: MCPError) -> bool: ...
    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, "SdkTransport"]: ...


class SdkTransport(Transport):
    call_next: CallNext
    _has_hung_up = False

    def __init__(self, middleware: Framework, ctx: Context) -> None:
        self.middleware, self.ctx = middleware, ctx
        if ctx.protocol_version < MODERN and ctx.session.can_send_request:
            self.send = self._send

    async def forward(self, call: Call) -> Json:
        ctx, leg = self.ctx, running_leg()
        if ctx.params and (params := write_params(ctx.params, call)) != ctx.params:
            ctx = dataclasses.replace(ctx, params=params)
        if self.send and leg and leg.claim:
            ctx = dataclasses.replace(ctx, session=ending_with_the_call(ctx.session, leg))
        try:
            return {"result": on_the_wire(await self.call_next(ctx))}
        except MCPError as error:
            if self.middleware.never_ran(call, error):
                raise NotRun(error) from None
            return outcomes.error(error.code, error.message, error.data)
        except ValidationError:
            return MALFORMED

    async def list_names(self, report: Callable[[Collection[str] | None], None]) -> None:
        with contextlib.suppress(MCPError):
            report({item["name"] for kind in ("tools", "prompts") async for item in listed(kind, self.fetch)})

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

    async def for_call(self, call: Call) -> Transport:
        return (await self.middleware.call_for(self.ctx, call))[1]

    async def notify(self, method: str, params: Json) -> None:
        notification: Any = Notification[Json, str](method=method, params=params)
        with contextlib.suppress(Exception):  # The client may be gone.
            await self.ctx.session.send_notification(notification, self.ctx.request_id)

    def watching_for_hang_up(self) -> contextlib.AbstractContextManager[object]:
        """Under `json_response` the SDK cancels nothing. On an older session, a connection's end says nothing."""
        if self.ctx.request is None or self.ctx.protocol_version < MODERN:
            return contextlib.nullcontext()
        return listening(self.ctx.request.receive, self._hang_up)

    def has_hung_up(self) -> bool:
        return self._has_hung_up

    def _hang_up(self) -> None:
        self._has_hung_up = True

    def shield(self) -> anyio.CancelScope:
        return anyio.CancelScope(shield=True)

    def words_of(self, error: Exception) -> str:
        return error.message if isinstance(error, MCPError) else ""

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
        return MALFORMED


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
