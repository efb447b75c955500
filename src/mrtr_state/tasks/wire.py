"""The words of the Tasks extension, as they are on the wire."""

from collections.abc import Mapping
from typing import Any

from ..core import protocol
from ..core.protocol import CAPABILITIES, MODERN, VERSION, Call, Json, is_modern, outcomes, replace

EXTENSION = "io.modelcontextprotocol/tasks"
TASK_METHODS = ("tasks/get", "tasks/update", "tasks/cancel")
OLDER_TASK_METHODS = ("tasks/result", "tasks/list")  # of 2025-11-25 alone

TOOL_CALL = Call("tools/call", "", {})
"""Only a tool can be a task, so a refusal inside one has that form."""

ACKNOWLEDGED = {"result": {"resultType": "complete"}}
NOT_FOUND = outcomes.error(outcomes.INVALID_PARAMS, "Task not found")
NO_SUCH_METHOD = outcomes.error(outcomes.METHOD_NOT_FOUND, "Method not found")
UNDECLARED = outcomes.error(
    outcomes.MISSING_CAPABILITY,
    "This is about a task, and the request does not declare the tasks extension.",
    {"requiredCapabilities": {"extensions": {EXTENSION: {}}}},
)


def declares_tasks(call: Call) -> bool:
    extensions = (call.capabilities or {}).get("extensions")
    return is_modern(call) and isinstance(extensions, Mapping) and EXTENSION in extensions


def without_the_extension(call: Call) -> Call:
    if not declares_tasks(call):
        return call
    declared = dict(call.capabilities or {})
    declared["extensions"] = {name: value for name, value in declared["extensions"].items() if name != EXTENSION}
    return replace(call, capabilities=declared, meta={**call.meta, CAPABILITIES: declared})


def meta_for(caller: Call) -> Json:
    """Of the guard's own request about a task."""
    capabilities = {**(caller.capabilities or {}), "extensions": {EXTENSION: {}}}
    return {VERSION: max(caller.protocol_version, MODERN), CAPABILITIES: capabilities}


def listens_undeclared(params: Any) -> bool:
    """Whether a `subscriptions/listen` names a task, and does not declare the extension."""
    match params:
        case {"_meta": {protocol.CAPABILITIES: {"extensions": dict(extensions)}}} if EXTENSION in extensions:
            return False
        case {"notifications": {"taskIds": ids}}:
            return bool(ids)
    return False


def without_task_ids(params: Any, depth: int = 2) -> Any:
    """The params of `subscriptions/listen`. A task's notifications would go around the guard."""
    if not (depth and isinstance(params, dict)):
        return params
    kept = (name for name in params if "".join(filter(str.isalpha, name.upper())).casefold() != "taskids")
    return {name: without_task_ids(params[name], depth - 1) for name in kept}


def final_reply(account: Json) -> Json | None:
    """The reply that the call would have had without a task, once that has ended."""
    match account:
        case {"status": "completed", "result": dict(result)}:
            return {"result": result}
        case {"status": "failed", "error": {"code": int(), "message": str()} as error}:
            return {"error": error}
    return None


def ended_with(account: Json, reply: Json) -> Json:
    """The account of the same task, with `reply` in place of its result."""
    return still_working(account) | {"status": "failed" if "error" in reply else "completed"} | reply


def still_working(account: Json) -> Json:
    return {name: value for name, value in account.items() if name != "result"} | {"status": "working"}
