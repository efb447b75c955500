"""`MCPServer` and FastMCP under `protect`, on streams in memory."""

import asyncio
import inspect
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import anyio
import fastmcp.exceptions
import mcp_types as types
from mcp.server import MCPServer, mcpserver
from mcp.shared.message import SessionMessage

from mrtr_state import Flow, interactive, protect

from ..facts import Json
from ..handlers import TOOL, Handler
from .streams import Connection, StreamWay


class _Framework(StreamWay):
    low_level: Any
    tool_error: type[Exception]

    async def connect(self, connection: Connection, user: str) -> None:
        to_server, server_reads = anyio.create_memory_object_stream[Any](math.inf)
        server_writes, from_server = anyio.create_memory_object_stream[Any](math.inf)

        async def listen() -> None:
            with from_server, to_server:
                async for sent in from_server:
                    connection.received(_on_the_wire(sent.message))

        def write(message: Json) -> None:
            to_server.send_nowait(SessionMessage(types.jsonrpc_message_adapter.validate_python(message)))

        connection.write, connection.hang_up = write, to_server.close
        self.world.clients.start(listen())
        self.process.start(self._serve(server_reads, server_writes))

    async def _serve(self, reads: Any, writes: Any) -> None:
        await self.low_level.run(reads, writes, self.low_level.create_initialization_options())

    def _tool(self, context: type, *more: inspect.Parameter) -> Callable[..., Any]:
        world, settings = self.world, self.world.settings

        async def by_hand(ctx: context, order: str, sent_by: int, idempotency_key: str = "", **_: Any) -> Any:
            answers = {key: _on_the_wire(answer) for key, answer in (ctx.input_responses or {}).items()}
            result = await Handler(world, sent_by, in_task=self._in_task()).by_hand(ctx.request_state, answers)
            if "inputRequests" in result:
                return types.InputRequiredResult.model_validate(result)
            return self._result(types.CallToolResult.model_validate(result))

        async def in_steps(flow: Flow, order: str, sent_by: int, idempotency_key: str = "", **_: Any) -> Any:
            return await Handler(world, sent_by, in_task=self._in_task()).in_steps(flow, self.tool_error)

        fn = in_steps if settings.handler == "interactive" else by_hand
        *named, _ = inspect.signature(fn).parameters.values()
        fn.__signature__ = inspect.Signature([*named, *more])
        fn.__annotations__ = {each.name: each.annotation for each in (*named, *more)}
        return interactive(fn, resume=settings.resume) if fn is in_steps else fn

    def _result(self, result: types.CallToolResult) -> Any:
        return result

    def _in_task(self) -> bool:
        return False


class Official(_Framework):
    tool_error = mcpserver.exceptions.ToolError

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        server = MCPServer("shop")
        server.tool(TOOL)(self._tool(mcpserver.Context))
        protect(server, self.guard)
        self.low_level = server._lowlevel_server


class FastMcp(_Framework):
    tool_error = fastmcp.exceptions.ToolError

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._server = fastmcp.FastMCP("shop")
        self._add_tool()
        protect(self._server, self.guard)
        self.low_level = self._server._mcp_server
        self._started = asyncio.Event()
        self.process.start(self._live())

    def _add_tool(self) -> None:
        self._server.tool(self._tool(fastmcp.Context), name=TOOL)

    async def _live(self) -> None:
        async with self._server._lifespan_manager():
            self._started.set()
            await asyncio.Event().wait()

    async def _serve(self, reads: Any, writes: Any) -> None:
        await self._started.wait()
        await super()._serve(reads, writes)

    def _result(self, result: types.CallToolResult) -> Any:
        return fastmcp.tools.ToolResult(result.content, is_error=result.is_error)


class FastMcpWithQueue(FastMcp):
    """With the real queue of `fastmcp-tasks` on a real Redis, and so on the real clock."""

    def _add_tool(self) -> None:
        from docket import Retry
        from fastmcp.utilities.tasks import TaskConfig
        from fastmcp_tasks import TasksExtension, context

        # It notes each task's server in a global, which workers in processes of their own would not share.
        context._TASK_SERVER_MAP_MAX_SIZE = 0
        queue, settings = self.world.queue, self.world.settings
        redelivery = timedelta(seconds=self.world.lease)
        self._server.add_extension(TasksExtension(url=queue.url, name=queue.name, redelivery_timeout=redelivery))
        retry = inspect.Parameter("retry", inspect.Parameter.KEYWORD_ONLY, default=Retry(attempts=2), annotation=Retry)
        tool = self._tool(fastmcp.Context, *[retry] if settings.queue_retries else [])
        self._server.tool(tool, name=TOOL, task=TaskConfig(mode=settings.task))

    def _in_task(self) -> bool:
        from fastmcp_tasks.context import get_task_context

        return get_task_context() is not None


def _on_the_wire(model: Any) -> Json:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
