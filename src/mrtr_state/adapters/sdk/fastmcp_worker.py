"""The guard in a worker of `fastmcp-tasks`: around the function that its queue calls."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from docket import Retry
from fastmcp import Context
from fastmcp.server.context import _current_context
from fastmcp.tools.base import InputRequiredToolResult, ToolResult
from fastmcp.tools.function_tool import FunctionTool
from fastmcp_tasks import input_store
from fastmcp_tasks.context import get_task_context, get_task_leg_number
from fastmcp_tasks.input_loop import _resolve_docket
from mcp.shared.exceptions import MCPError
from mcp_types import CallToolResult, InputRequiredResult, InputResponses
from pydantic import TypeAdapter

from ...flow.decorator import resumes
from ...guard.host import Host
from ...protocol import Call, Json, outcomes
from ...tasks.wire import Tasks
from ...tasks.worker import Delivery, deliver
from .middleware import definition, on_the_wire

_RESPONSES = TypeAdapter(InputResponses)
_wrappers: dict[tuple[Tasks, str, Callable[..., Any]], Callable[..., Any]] = {}  # FastMCP caches by function.


def guarded(tasks: Tasks, tool: FunctionTool) -> FunctionTool:
    if (key := (tasks, tool.key, tool.fn)) not in _wrappers:

        @functools.wraps(tool.fn)
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await _Delivered(tool, args, kwargs).run(tasks)

        vars(wrapper)["__signature__"] = inspect.signature(tool.fn)
        _wrappers[key] = wrapper
    return tool.model_copy(update={"fn": _wrappers[key]})


class _Delivered(Host):
    def __init__(self, tool: FunctionTool, args: Any, kwargs: Any) -> None:
        self._tool, self._args, self._kwargs = tool, args, kwargs
        self._returned: list[Any] = []
        self.resumes = resumes(tool.fn)

    async def tool(self, call: Call) -> Mapping[str, Any] | None:
        return definition(self._tool)

    async def run(self, tasks: Tasks) -> Any:
        task, number = get_task_context(), get_task_leg_number()
        if task is None:  # The server's own code gave it to the queue.
            return await self._call()
        where = (_resolve_docket(), task.task_scope, task.task_id)
        state, answers = await input_store.load_pending_input(*where)
        retries = [each for each in self._kwargs.values() if isinstance(each, Retry)]
        will_retry = any(each.attempts is None or each.attempt < each.attempts for each in retries)
        answers = answers and {key: on_the_wire(answer) for key, answer in answers.items()}
        ending = await deliver(tasks, Delivery(task.task_id, number, state, answers, will_retry), self._handler, self)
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
        if self._returned:
            return self._returned[0]
        result = CallToolResult.model_validate(ending.reply["result"])
        return ToolResult(result.content, result.structured_content, result.meta, result.is_error)

    async def _handler(self, call: Call) -> Json:
        for context in (_current_context.get(), *self._kwargs.values()):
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
        pending = self._tool.fn(*self._args, **self._kwargs)
        return [item async for item in pending] if inspect.isasyncgen(pending) else await pending
