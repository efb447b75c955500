"""Confirmation codes, by which a model carries a yes where its client cannot be asked."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..core.admission import log_invalid_token, with_tool
from ..core.idempotency import without_arguments
from ..core.ledger.moves import LegResult
from ..core.policy import Policy, is_placeholder
from ..core.protocol import Call, Effect, InvalidState, Json, Refused, is_modern, outcomes
from ..core.request import Proceed, Request
from ..core.tokens import digest
from .questions import KEY, YES, Question, form, may_repeat
from .selection import Selection
from .wording import CUT_OFF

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
    relays_confirmation = policy.relay and confirms
    relays_repeat = can_repeat and confirms is not True
    if not (relays_confirmation or relays_repeat) or not call.tool or has_own(call.tool):
        return call.tool
    schema = call.tool.get("inputSchema") or {"type": "object"}
    return {
        **call.tool,
        "inputSchema": {**schema, "properties": {**(schema.get("properties") or {}), ARGUMENT: _PROPERTY}},
    }


def pending(question: Question) -> Json:
    """The ledger keeps a code as it does any question. `for_client` gives it its form on the way out."""
    asked = outcomes.question(question.requests)["result"]
    return {"result": {**asked, META: list(question.previous_content)}}


async def redeem(request: Request, proceed: Proceed) -> LegResult:
    """A code stands for a token and a yes. A client that can be asked is asked instead."""
    code = await _take_code(request) if ARGUMENT in request.call.arguments else None
    can_be_asked = request.can_ask(form())
    if code is None or request.token is not None or (can_be_asked and is_modern(request.call)):
        return await proceed()
    request.token, request.token_is_code = code, True
    request.answers, request.answers_digest = {KEY: YES}, ANSWERED
    try:
        return await _as_second_call(request.call, proceed)
    except InvalidState as invalid:
        if can_be_asked and request.attempt is None:  # An older client gets a code if it refuses to be asked.
            request.token, request.token_is_code = None, False
            request.answers, request.answers_digest = None, b""
            return await proceed()
        log_invalid_token(request.config, request.call, invalid)
        return LegResult(outcomes.failure(request.call, WRONG, reason="invalid_request_state"), Effect.NOT_REACHED)


async def _take_code(request: Request) -> object:
    call = await with_tool(request)
    may_be_the_tools_own = call.tool is None and request.can_ask(form())
    if has_own(call.tool) or may_be_the_tools_own:
        return None
    code = call.arguments[ARGUMENT]
    request.call = without_arguments(call, [ARGUMENT])
    if isinstance(code, str):
        return None if is_placeholder(code) else code.strip()
    return code


async def _as_second_call(call: Call, proceed: Proceed) -> LegResult:
    """A model that sends a code twice may mean a second call, so a replayed success would be a lie."""
    try:
        result = await proceed()
    except Refused as refused:
        if refused.reason not in ("already_answered", "already_done"):
            raise
        return LegResult(_spent(call, {}), Effect.NONE)
    if isinstance(result.error, InvalidState):
        raise result.error
    if result.replayed and result.reply and not outcomes.is_question(result.reply):
        return LegResult(_spent(call, result.reply), Effect.NONE)
    return result


def for_client(request: Request, result: LegResult) -> LegResult:
    """A retry may find the question of a code, and its client may be one that can be asked."""
    if not _is_pending(result):
        return result
    assert result.reply
    if is_modern(request.call) and request.can_ask(form()):
        return unmarked(result)
    return LegResult(_handed_out(request.call, result.reply["result"]), result.effect)


def unmarked(result: LegResult) -> LegResult:
    """Only the gate hands out codes, and no handler."""
    if result.reply and _is_pending(result):
        del result.reply["result"][META]
    return result


def _is_pending(result: LegResult) -> bool:
    return result.reply is not None and META in result.reply.get("result", ()) and outcomes.is_question(result.reply)


def _handed_out(call: Call, result: Json) -> Json:
    code, question = result["requestState"], result["inputRequests"][KEY]["params"]["message"]
    detail = (
        f"Ask the user if you are not sure of their answer. For a yes, call again with the same arguments and "
        f'{ARGUMENT}="{code}". For a no, do nothing.\n\n{question}'
    )
    text = str(Refused("needs_confirmation", detail))
    if question.startswith(CUT_OFF):  # The usual sentence says that it has not run.
        text = f"This call needs a yes to the question below. {detail}"
    reply = with_previous_reply(outcomes.failure(call, text, reason="needs_confirmation"), result[META])
    reply["result"]["_meta"][META] = code
    return reply


def _spent(call: Call, replayed: Json) -> Json:
    content = replayed.get("result", {}).get("content")
    if "error" in replayed:
        content = [{"type": "text", "text": replayed["error"]["message"]}]
    fate = "ran" if replayed and not outcomes.is_failure(replayed) else "may have run"
    refusal = outcomes.refusal(call, Refused("repeated", f"The call that used this code {fate}."))
    return with_previous_reply(refusal, content if isinstance(content, list) else ())


def with_previous_reply(failure: Json, content: Iterable[Any]) -> Json:
    """A caller who timed out never saw the earlier reply."""
    if content := list(content):
        failure["result"]["content"] += [{"type": "text", "text": "The earlier call's reply follows."}, *content]
    return failure
