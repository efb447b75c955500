"""Confirmation codes, by which a model carries a yes where its client cannot be asked."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..policy import Policy
from ..protocol import Call, Json, Refused, outcomes
from ..tokens import digest
from .gate import KEY, Question, may_repeat
from .selection import Selection

ARGUMENT = "confirmation_code"
META = "mrtr-state/confirmation-code"
ANSWERED = digest(ARGUMENT, "yes")  # in place of the digest of answers, which no client can match
WRONG = (
    f"That {ARGUMENT} is wrong or has expired, so this request was not acted on. If you sent the code before, that "
    "call may have run, and the server can no longer tell: check whether it did. Otherwise call again without it."
)

_PROPERTY = {
    "type": "string",
    "description": "Leave this out, unless an earlier reply to this same call gave you a code and told you to pass it.",
}


def has_own(tool: Mapping[str, Any] | None) -> bool:
    return ARGUMENT in (((tool or {}).get("inputSchema") or {}).get("properties") or {})


def listed(call: Call, policy: Policy) -> Mapping[str, Any] | None:
    """The call's tool as `tools/list` shows it."""
    confirms = policy.confirm(call) if isinstance(policy.confirm, Selection) else policy.confirm
    can_repeat = policy.repeat_window and not may_repeat(call)
    relayed = (policy.relay and confirms) or (can_repeat and confirms is not True)
    if not (relayed and call.tool) or has_own(call.tool):
        return call.tool
    schema = call.tool.get("inputSchema") or {"type": "object"}
    return {
        **call.tool,
        "inputSchema": {**schema, "properties": {**(schema.get("properties") or {}), ARGUMENT: _PROPERTY}},
    }


def pending(question: Question) -> Json:
    """The ledger keeps a code as it does any question. `handed_out` gives it its form on the way out."""
    asked = outcomes.question(question.requests)["result"]
    return {"result": {**asked, META: list(question.earlier_content)}}


def handed_out(call: Call, result: Json) -> Json:
    code, question = result["requestState"], result["inputRequests"][KEY]["params"]["message"]
    detail = (
        f"Ask the user if you are not sure of their answer. For a yes, call again with the same arguments and "
        f'{ARGUMENT}="{code}". For a no, do nothing.\n\n{question}'
    )
    reply = with_earlier(outcomes.refusal(call, Refused("needs_confirmation", detail)), result[META])
    reply["result"]["_meta"][META] = code
    return reply


def spent(call: Call, replayed: Json) -> Json:
    content = replayed.get("result", {}).get("content")
    if "error" in replayed:
        content = [{"type": "text", "text": replayed["error"]["message"]}]
    fate = "ran" if replayed and not outcomes.is_failure(replayed) else "may have run"
    refusal = outcomes.refusal(call, Refused("repeated", f"The call that used this code {fate}."))
    return with_earlier(refusal, content if isinstance(content, list) else ())


def with_earlier(failure: Json, content: Iterable[Any]) -> Json:
    """A caller who timed out never saw the earlier reply."""
    if content := list(content):
        failure["result"]["content"] += [{"type": "text", "text": "The earlier call's reply follows."}, *content]
    return failure
