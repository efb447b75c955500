"""Replies that the guard makes or reshapes. A reply is `{"result": ...}` or `{"error": ...}`."""

from .call import Call
from .errors import SENTENCES, InvalidState, Refused
from .jsontext import Json
from .values import Effect

REASON = "mrtr-state/reason"
REPLAYED = "mrtr-state/replayed"
NO_EFFECT = "mrtr-state/no-effect"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"

METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022
URL_ELICITATION_REQUIRED = -32042
REFUSED = -31000  # outside the range that JSON-RPC reserves


def error(code: int, message: str, data: object = None) -> Json:
    return {"error": {"code": code, "message": message} | ({} if data is None else {"data": data})}


def crash() -> Json:
    return error(INTERNAL_ERROR, "Internal server error")


def invalid_state(invalid: InvalidState) -> Json:
    return error(INVALID_PARAMS, str(invalid), {"reason": "invalid_request_state"})


def failure(call: Call, text: str, effect: Effect = Effect.UNKNOWN, reason: str | None = None) -> Json:
    """A failure that a model can read."""
    marks: Json = {NO_EFFECT: True} if effect is Effect.NONE else {}
    if reason:
        marks[REASON if call.method == "tools/call" else "reason"] = reason
    if call.method == "tools/call":
        return {"result": {"content": [{"type": "text", "text": text}], "isError": True, "_meta": marks}}
    return error(REFUSED, text, marks)


def refusal(call: Call, refused: Refused, effect: Effect = Effect.UNKNOWN) -> Json:
    return failure(call, str(refused), effect, refused.reason)


def with_remark(failure: Json, remark: str, reason: str | None) -> Json:
    """Some clients show only the first text of a result, so the remark goes into that."""
    if not remark:
        return failure
    if "error" in failure:
        error = failure["error"] | {"message": _followed_by(str(failure["error"]["message"]), remark)}
        return {"error": error | {"data": notes(failure) | {"reason": reason}} if reason else error}
    match failure["result"].get("content"):
        case [{"type": "text", "text": str(text)} as first, *rest]:
            content = [first | {"text": _followed_by(text, remark)}, *rest]
        case others:
            content = [{"type": "text", "text": remark}, *(others or ())]
    marks = {"_meta": notes(failure) | {REASON: reason}} if reason else {}
    return {"result": failure["result"] | {"content": content} | marks}


def _followed_by(text: str, remark: str) -> str:
    """A framework's words may have no full stop."""
    return f"{text} {remark}" if text.endswith((".", "!", "?")) else f"{text}\n{remark}"


def question(requests: Json, state: str | None = None) -> Json:
    result = {"resultType": "input_required", "inputRequests": requests or None, "requestState": state}
    return {"result": {name: value for name, value in result.items() if value is not None}}


def with_state(reply: Json, state: str) -> Json:
    return {"result": {**reply["result"], "requestState": state}}


def is_reply(value: object) -> bool:
    if not (isinstance(value, dict) and len(value) == 1):
        return False
    return isinstance(value.get("result", value.get("error")), dict)


def is_question(reply: Json) -> bool:
    result = reply.get("result")  # That of a `Guard.once` may be any JSON.
    return isinstance(result, dict) and result.get("resultType") == "input_required"


def is_task(reply: Json) -> bool:
    result = reply.get("result")
    return isinstance(result, dict) and result.get("resultType") == "task" and isinstance(result.get("taskId"), str)


def is_failure(reply: Json) -> bool:
    return "error" in reply or (isinstance(reply["result"], dict) and bool(reply["result"].get("isError")))


def is_success(reply: Json | None) -> bool:
    return reply is not None and not is_failure(reply) and not is_question(reply)


def is_unknown(reply: Json | None) -> bool:
    return reply is not None and is_failure(reply) and label(reply) == "outcome_unknown"


def says_no_effect(reply: Json) -> bool:
    return notes(reply).get(NO_EFFECT) is True or reply.get("error", {}).get("code") == URL_ELICITATION_REQUIRED


def is_rejection(reply: Json) -> bool:
    """Whether the server asks the client to correct its request, and to send it again."""
    return reply.get("error", {}).get("code") in (HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_VERSION)


def rejects_a_question(reply: Json) -> bool:
    """Whether a rejection is for something that only a question needs, so that the handler has run up to one."""
    required = notes(reply).get("requiredCapabilities")
    return isinstance(required, dict) and any(name in required for name in ("elicitation", "sampling", "roots"))


def label(reply: Json) -> str:
    """A word for telemetry, from a fixed set."""
    reason = notes(reply).get(REASON if "result" in reply else "reason")
    if isinstance(reason, str) and (reason in SENTENCES or reason == "invalid_request_state"):
        return reason
    if is_failure(reply):
        return "error"
    return "asked" if is_question(reply) else "completed"


def notes(reply: Json) -> Json:
    found = reply["result"].get("_meta") if "result" in reply else reply["error"].get("data")
    return found if isinstance(found, dict) else {}
