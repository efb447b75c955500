"""Questions on their way out into a continuation, and answers on their way back in."""

from typing import Any, NamedTuple

from msgspec.structs import replace

from . import jsontext, limits, outcomes
from .call import Call, changed
from .callbacks import settled
from .canonical import digest
from .errors import InvalidAnswer, Refused
from .host import Turn
from .jsontext import Json
from .policy import Policy
from .records import Continuation
from .telemetry import log
from .tokens import encode_state
from .validation.answers import Validated, check_questions, is_refusal, validate, with_reason
from .validation.schemas import BadQuestion


class Ending(NamedTuple):
    """How a leg ends: in a final reply, or in a question that still lacks its token."""

    reply: Json
    continuation: Continuation | None = None
    acted: bool = False
    """Whether the flow is known to have begun an effect."""
    guarded: bool = True
    """False for the reply of a handler that knows nothing of flows."""
    rejected: bool = False
    """Whether an answer was found wanting."""


def end_of_turn(turn: Turn, reply: Json) -> Ending:
    if not (isinstance(reply, dict) and len(reply) == 1 and isinstance(reply.get("result", reply.get("error")), dict)):
        raise TypeError('A handler must return {"result": {...}} or {"error": {...}}.')
    if not outcomes.is_question(reply):
        return Ending(reply, None, turn.acted, turn.interactive or turn.reply is not None, turn.withdrew)
    requests, state = reply["result"].get("inputRequests") or {}, reply["result"].get("requestState")
    try:
        check_questions(requests)
        if not isinstance(state, str | None):
            raise BadQuestion("requestState must be a string.")
        questions = jsontext.dumps(turn.asked or requests)
        if len(questions) > limits.REPLY_BYTES:
            raise Refused("too_large", "The questions of one leg may take 1 MiB.")
        encoded = None if state is None else encode_state(state)
    except BadQuestion as bad:
        log.error("A handler's question was not sent. %s", bad)
        return Ending(outcomes.crash())
    except Refused as refused:
        return Ending(_cut_short(turn.call, refused, harmless=turn.harmless))
    tries = turn.tries if turn.interactive else 0  # Any other handler's question is a new one.
    continuation = Continuation(turn.flow_seed(), encoded, questions, b"{}", tries, turn.harmless)
    return Ending(reply, continuation, turn.acted, rejected=turn.withdrew)


def _cut_short(call: Call, refused: Refused, *, harmless: bool) -> Json:
    warning = "" if harmless else " Earlier parts of the call may have taken effect: check before you start again."
    return outcomes.failure(call, f"{refused}{warning}", reason=refused.reason, harmless=harmless)


def answers_digest(answers: object) -> bytes:
    """What tells a resend from another answer. Raises `Refused` past a limit."""
    try:  # The encoder measures far faster than the walk to the canonical form could.
        fits = len(jsontext.dumps(answers)) <= limits.ANSWER_BYTES
    except (RecursionError, ValueError):
        fits = False
    if not fits:
        raise Refused("too_large", f"The answers of one leg may take 4 MiB, and {limits.NESTING} levels.")
    return digest({} if answers is None else answers)


async def receive_answers(call: Call, policy: Policy, continuation: Continuation, responses: Any) -> Json | Ending:
    """A valid answer to every question, or the ending of a leg that does not reach the handler."""
    requests = jsontext.loads(continuation.questions)
    answers, reasons = await judge(call, policy, requests, responses, jsontext.loads(continuation.kept))
    if not reasons:
        return answers
    kept, tries = jsontext.dumps(answers), continuation.tries + 1
    if tries >= limits.TRIES:
        refused = Refused("invalid_answer", " ".join(reasons.values()))
    elif len(kept) > limits.ANSWER_BYTES:
        refused = Refused("too_large", "The answers to one set of questions may take 4 MiB.")
    else:
        again = {key: with_reason(requests[key], reason) for key, reason in reasons.items()}
        return Ending(outcomes.question(again), replace(continuation, kept=kept, tries=tries), rejected=True)
    return Ending(_cut_short(call, refused, harmless=continuation.harmless), rejected=True)


async def judge(call: Call, policy: Policy, requests: Json, responses: Any, kept: Json) -> Validated:
    """Hold answers to their schemas and then, once all have passed, to the policy's check."""
    input_schema = call.tool.get("inputSchema") if call.tool and policy.input_schema else None
    given = {name for name, value in call.arguments.items() if value is not None}
    unanswered = {key: request for key, request in requests.items() if key not in kept}
    answers, reasons = validate(unanswered, responses, input_schema, given)
    answers = kept | answers
    accepted = [key for key, answer in answers.items() if not is_refusal(answer)]
    if policy.check and accepted and not reasons:
        try:
            await settled(policy.check(changed(call, answers=answers), answers))
        except InvalidAnswer as invalid:
            reasons = dict.fromkeys([invalid.key] if invalid.key in accepted else accepted, str(invalid))
    return Validated({key: answer for key, answer in answers.items() if key not in reasons}, reasons)
