"""The guard in a worker of `fastmcp-tasks`: around the function that its queue calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from docket import Retry
from docket.dependencies import current_execution
from fastmcp import Context
from fastmcp.exceptions import FastMCPError
from fastmcp.server.context import _current_context
from fastmcp.server.dependencies import get_http_headers
from fastmcp.tools.base import InputRequiredToolResult, Tool, ToolResult
from fastmcp.tools.function_tool import FunctionTool
from fastmcp_tasks import input_store
from fastmcp_tasks.context import get_task_context, get_task_leg_number, make_task_context
from mcp.shared.exceptions import MCPError
from mcp_types import CallToolResult, InputRequiredResult, InputResponses
from pydantic import TypeAdapter

from ...core.protocol import Call, Json, outcomes
from ...core.transport import Transport
from ...flow.decorator import is_interactive, resumes
from ...tasks.worker import Delivery, deliver
from .middleware import Middleware
from .transport import definition, on_the_wire

_RESPONSES = TypeAdapter(InputResponses)
_wrappers: dict[tuple[Middleware, str, Callable[..., Any]], Callable[..., Any]] = {}  # FastMCP caches by function.


def guarded(middleware: Middleware, tool: Tool) -> Tool:
    """A copy whose function, or else whose `run`, is guarded."""
    fn = tool.fn if isinstance(tool, FunctionTool) else tool.run

    @functools.wraps(fn)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await _Delivered(tool, functools.partial(fn, *args, **kwargs)).run(middleware)

    vars(wrapper)["__signature__"] = inspect.signature(fn)
    if isinstance(tool, FunctionTool):
        return tool.model_copy(update={"fn": _wrappers.setdefault((middleware, tool.key, fn), wrapper)})
    object.__setattr__(copy := tool.model_copy(), "run", wrapper)
    return copy


class _Delivered(Transport):
    def __init__(self, tool: Tool, work: functools.partial[Any]) -> None:
        self._tool, self._work = tool, work
        self._returned: list[Any] = []
        self.resumes = resumes(work.func)

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        return definition(self._tool)

    def words_of(self, error: Exception) -> str:
        return str(error) if isinstance(error, FastMCPError) else ""

    async def run(self, middleware: Middleware) -> Any:
        task, number = get_task_context(), get_task_leg_number()
        if task is None or middleware.server._docket is None:  # A mounted server's tasks are its root's.
            return await self._call()
        where, attempt = (middleware.server._docket, task.task_scope, task.task_id), current_execution.get().attempt
        state, answers = await input_store.load_pending_input(*where)
        retries = [each for each in self._work.keywords.values() if isinstance(each, Retry)]
        delivery = Delivery(
            task.task_id,
            number,
            state,
            answers and {key: on_the_wire(answer) for key, answer in answers.items()},
            get_http_headers(include_all=True),
            attempt,
            will_retry=any(each.attempts is None or attempt < each.attempts for each in retries),
            has_steps=is_interactive(self._work.func),
        )
        async with contextlib.AsyncExitStack() as stack:
            if _current_context.get() is None:  # One that is made later would get the queue's state and answers.
                stack.push_async_exit(await make_task_context())
            assert middleware.endpoint.tasks
            ending = await deliver(middleware.endpoint.tasks, delivery, self)
        if ending.error:
            raise ending.error
        assert ending.reply
        if error := ending.reply.get("error"):
            raise MCPError(error["code"], error["message"], error.get("data"))
        if outcomes.is_question(ending.reply):
            # Returned twice, it would be asked twice, and would wipe the answers that have come since.
            if ending.replayed and (
                await input_store.read_outstanding_inputs(*where, number)
                or (await input_store.load_current_leg(*where))[1] > number
            ):
                return None
            return InputRequiredResult.model_validate(ending.reply["result"])
        is_overruled = ending.replayed or outcomes.is_unknown(ending.reply)
        if self._returned and not is_overruled:
            return self._returned[0]
        result = CallToolResult.model_validate(ending.reply["result"])
        return ToolResult(result.content, result.structured_content, result.meta, result.is_error)

    async def forward(self, call: Call) -> Json:
        for context in (_current_context.get(), *self._work.keywords.values()):
            if isinstance(context, Context):
                context._task_request_state = call.state
                context._task_input_responses = call.answers and _RESPONSES.validate_python(call.answers)
        value = await self._call()
        if isinstance(value, InputRequiredToolResult | InputRequiredResult):
            return {"result": on_the_wire(value if isinstance(value, InputRequiredResult) else value.input_required)}
        self._returned = [value]
        result = value if isinstance(value, ToolResult) else self._tool.convert_result(value)
        fields = {"structured_content": result.structured_content, "is_error": result.is_error, "_meta": result.meta}
        return {"result": on_the_wire(CallToolResult.model_validate({"content": result.content, **fields}))}

    async def _call(self) -> Any:
        pending = self._work()
        return [item async for item in pending] if inspect.isasyncgen(pending) else await pending
