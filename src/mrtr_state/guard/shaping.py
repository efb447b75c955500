"""A flow's reply, made fit for whoever gets it."""

from typing import Any

from ..gate import codes
from ..protocol import Call, Json, Refused, is_modern
from ..protocol.capabilities import missing_capabilities
from ..protocol.outcomes import MISSING_CAPABILITY, REPLAYED, SERVER_INFO, error, is_question, notes, refusal
from .admission import can_be_asked
from .host import Host


def for_caller(call: Call, reply: Json, replayed: bool = False) -> Json:
    """Shape a flow's reply for this caller, whose protocol version and capabilities may not be the first one's."""
    if "error" in reply:
        return reply
    result = dict(reply["result"])
    if replayed:
        result["_meta"] = {**notes(reply), REPLAYED: True}
    if is_question(reply):
        if codes.META in result and not (is_modern(call) and can_be_asked(call, Host())):
            return for_caller(call, codes.handed_out(call, result))
        result.pop(codes.META, None)
        if not is_modern(call):
            return for_caller(call, refusal(call, Refused("in_progress", "It waits for a newer client's answer.")))
        if missing := missing_capabilities(result.get("inputRequests") or {}, call.capabilities):
            text = "The client did not declare a capability that this call's question needs."
            return error(MISSING_CAPABILITY, text, {"requiredCapabilities": missing})
        return {"result": result}
    if replayed and "structuredContent" in result and ("resultType" in result) != is_modern(call):
        result["structuredContent"] = _across_versions(call, result["structuredContent"])
    if is_modern(call):
        result.setdefault("resultType", "complete")
        if call.method == "resources/read" or "cacheScope" in result:
            result.update(cacheScope="private", ttlMs=0)
    elif replayed:
        result = {name: value for name, value in result.items() if name not in ("resultType", "cacheScope", "ttlMs")}
        result["_meta"].pop(SERVER_INFO, None)
    return {"result": result}


def _across_versions(call: Call, content: Any) -> Any:
    """Older versions allow only objects as structured content, so servers wrap other values in `result`."""
    if not is_modern(call):
        return content if isinstance(content, dict) else {"result": content}
    schema = (call.tool or {}).get("outputSchema")
    wrapped = schema and schema.get("type") != "object" and isinstance(content, dict) and list(content) == ["result"]
    return content["result"] if wrapped else content
