"""The guard in FastMCP. Its public middleware cannot edit a request, so this joins the SDK's list underneath."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from fastmcp import Context as FastMCPContext
from fastmcp.exceptions import AuthorizationError, FastMCPError
from fastmcp.server.dependencies import extract_version_spec, get_access_token
from fastmcp.server.middleware import AuthMiddleware, MiddlewareContext
from fastmcp.server.providers import Provider
from fastmcp.server.providers.addressing import parse_hashed_backend_name
from fastmcp.utilities.versions import VersionSpec
from mcp.server.auth.provider import AccessToken
from mcp_types import CallToolRequestParams, GetPromptRequestParams, ReadResourceRequestParams

from ..call import Call, changed
from ..errors import Refused
from ..jsontext import Json
from .params import name_field
from .sdk import Context, Middleware, RequestHost, definition

_PARAMS: dict[str, Any] = {
    "tools/call": CallToolRequestParams,
    "prompts/get": GetPromptRequestParams,
    "resources/read": ReadResourceRequestParams,
}


class FastMCPMiddleware(Middleware):
    def low_level(self) -> Any:
        low = getattr(self.server, "_mcp_server", None)
        if not isinstance(getattr(low, "middleware", None), list):
            raise RuntimeError("This FastMCP has no `_mcp_server.middleware`. Install mrtr-state[fastmcp].")
        return low

    def stable_name(self) -> str | None:
        generated = re.fullmatch(rf"{type(self.server).__name__}-[0-9a-f]{{4}}", self.low.name)
        return None if generated else str(self.low.name)

    def access_token(self) -> AccessToken | None:
        return get_access_token()

    async def names(self) -> Collection[str]:
        # The server's own listings leave out what the current caller may not use, and there is no caller yet.
        return {
            each.name for each in (*await Provider.list_tools(self.server), *await Provider.list_prompts(self.server))
        }

    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, RequestHost]:
        version = extract_version_spec(dict(call.meta))
        host = _FastMCPHost(self, ctx, call, VersionSpec(eq=version) if version else None)
        name, variant = call.name, f"version {version}" if version else ""
        if call.method == "tools/call" and parse_hashed_backend_name(name) and (tool := await host.component()):
            name, variant = tool.name, f"alias {call.name} {variant}"  # The tool's policy holds under any alias.
        return changed(call, name=name, variant=variant), host


class _FastMCPHost(RequestHost):
    def __init__(self, middleware: Middleware, ctx: Context, sent: Call, version: VersionSpec | None) -> None:
        super().__init__(middleware, ctx)
        self._sent, self._version = sent, version

    async def component(self) -> Any:
        """What the request names. FastMCP applies a component's `auth=` here, by not finding it."""
        server, name, version = self.middleware.server, self._sent.name, self._version
        async with FastMCPContext(fastmcp=server):
            if self._sent.method == "prompts/get":
                return await server.get_prompt(name, version)
            if self._sent.method == "resources/read":
                return await server.get_resource(name, version) or await server.get_resource_template(name, version)
            tool = await server.get_tool(name, version)
            if tool is None and (alias := parse_hashed_backend_name(name)):
                return await server.get_tool_by_hash(*alias, version=version)
            return tool

    async def admit(self, call: Call) -> None:
        try:
            if await self.component() is None:
                raise AuthorizationError
            for middleware in self.middleware.server.middleware:
                if isinstance(middleware, AuthMiddleware):
                    await self._pass_through(middleware)
        except AuthorizationError:
            raise Refused("forbidden", "It is not permitted, or there is nothing of that name.") from None

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        tool = await self.component()
        return definition(tool) if tool else None

    def leave(self, reply: Json, cause: Exception | None) -> object:
        if cause is None:
            return super().leave(reply, cause)
        raise FastMCPError("The flow ended without a result.", log_level=logging.DEBUG) from None

    async def _pass_through(self, middleware: AuthMiddleware) -> None:
        async def arrive(context: Any) -> None:
            """Getting here is the whole test."""

        sent = self._sent
        message = _PARAMS[sent.method].model_validate({name_field(sent.method): sent.name, "_meta": sent.meta})
        async with FastMCPContext(fastmcp=self.middleware.server) as context:
            await middleware(MiddlewareContext(message=message, method=sent.method, fastmcp_context=context), arrive)
