"""A flow's reply, made fit for whoever gets it. Their protocol version and capabilities may not be the first one's."""

from typing import Any

from .protocol import Call, Json, Refused, is_modern, missing_capabilities, outcomes

_MODERN_FIELDS = ("resultType", "cacheScope", "ttlMs")


def for_caller(call: Call, reply: Json, replayed: bool = False) -> Json:
    if "error" in reply:
        return reply
    result = dict(reply["result"])
    if replayed:
        result["_meta"] = {**outcomes.notes(reply), outcomes.REPLAYED: True}
    if outcomes.is_question(reply):
        return _question(call, result)
    is_of_another_version = ("resultType" in result) != is_modern(call)
    if replayed and is_of_another_version and "structuredContent" in result:
        result["structuredContent"] = _across_versions(call, result["structuredContent"])
    if is_modern(call):
        result.setdefault("resultType", "complete")
        if call.method == "resources/read" or "cacheScope" in result:
            result.update(cacheScope="private", ttlMs=0)
    elif replayed:
        result = {name: value for name, value in result.items() if name not in _MODERN_FIELDS}
        result["_meta"].pop(outcomes.SERVER_INFO, None)
    return {"result": result}


def in_place_of_a_task(call: Call, reply: Json) -> Json:
    """A client that asked for a task of 2025-11-25 can read a task or an error, so a refusal becomes an error."""
    if not call.wants_task or is_modern(call):
        return reply
    match reply:
        case {"result": {"isError": True, "content": list(content), "_meta": {outcomes.REASON: reason, **marks}}}:
            return outcomes.error(outcomes.REFUSED, _text_of(content), {"reason": reason, **marks})
    return reply


def _text_of(content: list[Any]) -> str:
    return "\n\n".join(str(block["text"]) for block in content if isinstance(block, dict) and "text" in block)


def _question(call: Call, result: Json) -> Json:
    if not is_modern(call):
        return outcomes.refusal(call, Refused("in_progress", "It waits for a newer client's answer."))
    if missing := missing_capabilities(result.get("inputRequests") or {}, call.capabilities):
        text = "The client did not declare a capability that this call's question needs."
        return outcomes.error(outcomes.MISSING_CAPABILITY, text, {"requiredCapabilities": missing})
    return {"result": result}


def _across_versions(call: Call, content: Any) -> Any:
    """Older versions allow only objects as structured content, so servers wrap other values in `result`."""
    if not is_modern(call):
        return content if isinstance(content, dict) else {"result": content}
    schema = (call.tool or {}).get("outputSchema")
    is_no_object = schema and schema.get("type") != "object"
    is_wrapped = isinstance(content, dict) and list(content) == ["result"]
    return content["result"] if is_no_object and is_wrapped else content
