"""The `params` of a request on the wire, read into a `Call` and written back for the handler."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import Any

from ..core.protocol import CAPABILITIES, Call, Json

Fetch = Callable[[str, Json], Awaitable[Json]]

_PAGES = 100
_OPTIONAL = (dict, type(None))


def name_field(method: str) -> str:
    return "uri" if method == "resources/read" else "taskId" if method.startswith("tasks/") else "name"


def read_call(method: str, params: object, **fields: Any) -> Call | None:
    """`None` if the params are malformed."""
    if method in ("tools/list", "tasks/list") and isinstance(params, _OPTIONAL):  # They name nothing.
        params = {"_meta": (params or {}).get("_meta"), name_field(method): ""}
    if not isinstance(params, dict):
        return None
    name, meta = params.get(name_field(method)), params.get("_meta")
    arguments = params.get("arguments") if name_field(method) == "name" else None
    if not (isinstance(name, str) and isinstance(arguments, _OPTIONAL) and isinstance(meta, _OPTIONAL)):
        return None
    meta = meta or {}
    declared = meta.get(CAPABILITIES)
    fields.setdefault("capabilities", declared if isinstance(declared, dict) else {})
    fields["wants_task"] = isinstance(params.get("task"), dict)
    token, answers = params.get("requestState"), params.get("inputResponses")
    return Call(method, name, arguments or {}, token=token, answers=answers, meta=meta, **fields)


def write_params(params: Mapping[str, Any], call: Call) -> Json:
    # FastMCP 4.2.8, which fastmcp-tasks pins, would hand these unchecked spellings to the handler.
    written = {name: value for name, value in params.items() if name not in ("request_state", "input_responses")}
    if call.method in ("tools/call", "prompts/get") and params.get("arguments"):
        written["arguments"] = call.arguments
    if params.get("_meta"):
        written["_meta"] = call.meta
    for name, value in (("requestState", call.state), ("inputResponses", call.answers)):
        if value is None:
            written.pop(name, None)
        else:
            written[name] = value
    return written


def rewritten(message: Json, call: Call) -> Json:
    return {**message, "params": write_params(message["params"], call)} if message.get("params") else message


def read_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


async def listed(kind: str, fetch: Fetch) -> AsyncIterator[Json]:
    """Each of the server's `"tools"` or `"prompts"`."""
    async for page in pages(kind, fetch):
        for item in page.get(kind) or ():
            yield item


async def pages(kind: str, fetch: Fetch) -> AsyncIterator[Json]:
    """They end at a cursor that has been followed before, since it leads to nothing new."""
    params: Json = {}
    followed = []
    for _ in range(_PAGES):
        page = await fetch(f"{kind}/list", params)
        yield page
        cursor = page.get("nextCursor")
        if cursor is None or cursor in followed:
            return
        followed.append(cursor)
        params = {"cursor": cursor}
    raise RuntimeError(f"{kind}/list did not end within {_PAGES} pages.")
