"""Replies that the guard makes or reshapes. A reply is `{"result": ...}` or `{"error": ...}`."""

from typing import Any

from .call import Call, is_modern
from .errors import SENTENCES, InvalidState, NoEffect, Refused
from .jsontext import Json
from .validation.capabilities import missing_capabilities

REASON = "mrtr-state/reason"
REPLAYED = "mrtr-state/replayed"
NO_EFFECT = "mrtr-state/no-effect"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"

INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
MISSING_CAPABILITY = -32021
URL_ELICITATION_REQUIRED = -32042
REFUSED = -31000  # outside the range that JSON-RPC reserves


def error(code: int, message: str, data: object = None) -> Json:
    return {"error": {"code": code, "message": message} | ({} if data is None else {"data": data})}


def crash() -> Json:
    return error(INTERNAL_ERROR, "Internal server error")


def invalid_state(invalid: InvalidState) -> Json:
    return error(INVALID_PARAMS, str(invalid), {"reason": "invalid_request_state"})


def failure(call: Call, text: str, *, reason: str | None = None, harmless: bool = False) -> Json:
    """A failure that a model can read. A `harmless` one frees the flow's key."""
    notes: Json = {NO_EFFECT: True} if harmless else {}
    if reason:
        notes[REASON if call.method == "tools/call" else "reason"] = reason
    if call.method == "tools/call":
        return {"result": {"content": [{"type": "text", "text": text}], "isError": True, "_meta": notes}}
    return error(REFUSED, text, notes)


def refusal(call: Call, refused: Refused, *, harmless: bool = False) -> Json:
    return failure(call, str(refused), reason=refused.reason, harmless=harmless)


def no_effect(call: Call, raised: NoEffect, *, harmless: bool) -> Json:
    return failure(call, str(raised) or "The call failed.", harmless=harmless)


def question(requests: Json, state: str | None = None) -> Json:
    result = {"resultType": "input_required", "inputRequests": requests or None, "requestState": state}
    return {"result": {name: value for name, value in result.items() if value is not None}}


def is_question(reply: Json) -> bool:
    return bool(reply.get("result", {}).get("resultType") == "input_required")


def frees_key(reply: Json) -> bool:
    return _notes(reply).get(NO_EFFECT) is True or reply.get("error", {}).get("code") == URL_ELICITATION_REQUIRED


def label(reply: Json) -> str:
    """A word for telemetry, from a fixed set."""
    notes = _notes(reply)
    reason = notes.get(REASON if "result" in reply else "reason")
    if isinstance(reason, str) and (reason in SENTENCES or reason == "invalid_request_state"):
        return reason
    if "error" in reply or reply["result"].get("isError"):
        return "error"
    return "asked" if is_question(reply) else "completed"


def for_caller(call: Call, reply: Json, *, replayed: bool = False) -> Json:
    """Shape a flow's reply for this caller, whose protocol version and capabilities may not be the first one's."""
    if "error" in reply:
        return reply
    result = dict(reply["result"])
    if replayed:
        result["_meta"] = {**_notes(reply), REPLAYED: True}
    if is_question(reply):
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


def _notes(reply: Json) -> Json:
    notes = reply["result"].get("_meta") if "result" in reply else reply["error"].get("data")
    return notes if isinstance(notes, dict) else {}
