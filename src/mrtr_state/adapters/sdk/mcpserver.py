"""The guard in the official SDK's `MCPServer`, which knows its tools without a request."""

from collections.abc import Collection, Mapping
from typing import Any

from mcp.server.mcpserver import exceptions

from ...core.protocol import Call
from ...flow.decorator import resumes
from ...guard import Guard
from .middleware import Middleware
from .no_effect import noticing
from .transport import Context, SdkTransport, definition


class MCPServerMiddleware(Middleware):
    def low_level(self) -> Any:
        return self.server._lowlevel_server

    def install(self) -> Guard:
        self.server.call_tool = noticing(self.server.call_tool)
        return super().install()

    def stable_name(self) -> str | None:
        return None if self.low.name == "mcp-server" else str(self.low.name)  # Every unnamed server has that name.

    async def names(self) -> Collection[str]:
        return {each.name for each in (*await self.server.list_tools(), *await self.server.list_prompts())}

    async def call_for(self, ctx: Context, call: Call) -> tuple[Call, SdkTransport]:
        return call, _MCPServerTransport(self, ctx)


class _MCPServerTransport(SdkTransport):
    async def authorize(self, call: Call) -> None:
        if call.method == "tools/call":
            self.resumes = resumes(getattr(self.middleware.server._tool_manager.get_tool(call.name), "fn", None))

    def words_of(self, error: Exception) -> str:
        return str(error) if isinstance(error, exceptions.ToolError) else super().words_of(error)

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        # The public way builds every tool's definition. It remains for a subclass that lists tools of its own.
        tool = self.middleware.server._tool_manager.get_tool(call.name)
        return await super().tool(call) if tool is None else definition(tool)
