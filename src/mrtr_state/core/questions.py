"""Answers on their way in, and the one count of tries."""

from typing import Any

from .callbacks import awaited
from .ledger.moves import LegResult
from .policy import Policy
from .protocol import Call, Effect, InvalidAnswer, Json, Refused, Value, jsontext, limits, outcomes, replace
from .tokens import Continuation, digest
from .validation.answers import is_refusal, validate, with_reason


class Asking(Value, frozen=True):
    """A set of questions, and how far it has got."""

    requests: Json
    kept: Json = {}
    """The valid answers so far."""
    tries: int = 0
    """How often it was asked before."""
    reasons: dict[str, str] = {}
    """Why the last try failed, by key."""

    @classmethod
    def of(cls, continuation: Continuation) -> "Asking":
        return cls(jsontext.loads(continuation.questions), jsontext.loads(continuation.kept), continuation.tries)

    @property
    def exhausted(self) -> bool:
        return self.tries >= limits.TRIES

    @property
    def shown(self) -> Json:
        """The requests to send now."""
        return {
            key: with_reason(request, self.reasons[key]) if key in self.reasons else request
            for key, request in self.requests.items()
            if key not in self.kept
        }

    def dead_end(self) -> Refused | None:
        """Why the questions that failed cannot be asked again."""
        if self.exhausted:
            return Refused("invalid_answer", " ".join(self.reasons.values()))
        if len(jsontext.dumps(self.kept)) > limits.ANSWER_BYTES:
            return Refused("too_large", "The answers to one set of questions may take 4 MiB.")
        return None


async def receive(call: Call, policy: Policy, asking: Asking, responses: Any) -> Asking:
    """Hold answers to their schemas and then, once all have passed, to the policy's check. A failure is a try."""
    if not asking.requests:
        return asking
    input_schema = call.tool.get("inputSchema") if call.tool and policy.input_schema else None
    given = {name for name, value in call.arguments.items() if value is not None}
    unanswered = {key: request for key, request in asking.requests.items() if key not in asking.kept}
    answers, reasons = validate(unanswered, responses, input_schema, given)
    answers = asking.kept | answers
    accepted = [key for key, answer in answers.items() if not is_refusal(answer)]
    if policy.check and accepted and not reasons:
        try:
            await awaited(policy.check(replace(call, answers=answers), answers))
        except InvalidAnswer as invalid:
            reasons = dict.fromkeys([invalid.key] if invalid.key in accepted else accepted, str(invalid))
    kept = {key: answer for key, answer in answers.items() if key not in reasons}
    return Asking(asking.requests, kept, asking.tries + bool(reasons), reasons)


def refuse(call: Call, refused: Refused, effect: Effect, *, rejected: bool = False) -> LegResult:
    warning = " Earlier parts of the call may have taken effect: check before you start again."
    text = str(refused) if effect is Effect.NONE else f"{refused}{warning}"
    return LegResult(outcomes.failure(call, text, effect, refused.reason), effect, rejected=rejected)


def answers_digest(answers: object) -> bytes:
    """What tells a resend from another answer. Raises `Refused` past a limit."""
    try:  # The encoder measures far faster than the walk to the canonical form could.
        fits = len(jsontext.dumps(answers)) <= limits.ANSWER_BYTES
    except (RecursionError, ValueError):
        fits = False
    if not fits:
        raise Refused("too_large", f"The answers of one leg may take 4 MiB, and {limits.NESTING} levels.")
    return digest({} if answers is None else answers)
