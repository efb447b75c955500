"""The exceptions that users raise and catch, and the sentence that goes with each outcome."""

from typing import Literal

Reason = Literal[
    "already_answered",
    "already_done",
    "in_progress",
    "outcome_unknown",
    "key_conflict",
    "key_required",
    "invalid_answer",
    "declined",
    "forbidden",
    "store_unavailable",
    "too_large",
    "rate_limited",
    "repeated",
    "needs_confirmation",
    "retry_later",
    "awaiting_approval",
]
DeclineReason = Literal["decline", "cancel", "cannot_ask", "no_options", "gave_up"]

# A model reads these: each says what happened and what to do next.
SENTENCES: dict[Reason, str] = {
    "already_answered": "This question got another answer first, and that one stands. Check the result before you "
    "start again.",
    "already_done": "This call already ran, and its reply could not be kept. Do not repeat it: look up its result.",
    "in_progress": "This call is still running. Send the same request again later.",
    "outcome_unknown": "This call may or may not have taken effect. Check whether it did before you try again.",
    "key_conflict": "This idempotency key was already used with other arguments, so nothing ran. If this is a new "
    "action, use a new key.",
    "key_required": "This call needs an idempotency key, so nothing ran. Call again with a unique string as the key, "
    "and reuse it only to retry.",
    "invalid_answer": "The question got no valid answer in three tries, so the call ended. Ask the user how to go on.",
    "declined": "The call ended without the answer that it needed. Do not repeat it unless the user asks.",
    "forbidden": "The caller is not allowed to make this call. Do not try again.",
    "store_unavailable": "The server cannot reach its records, so it did not act on this request. It is safe to send "
    "the same request again.",
    "too_large": "The call is past a size limit. Try again with less data.",
    "repeated": "This call did not run, because the same call came before it. Do not send it again unless "
    "the user asks.",
    "needs_confirmation": "This call has not run: it needs a yes to the question below.",
    "retry_later": "This call is unfinished. Send the same call again later, with the same idempotency key: a new key "
    "would start again.",
    "awaiting_approval": "This call has not run: it waits for a person's approval, which you cannot give. Tell the "
    "user, and send the same call again.",
    "rate_limited": "This caller has started too many calls, so this one was not taken on. Wait a minute, then "
    "try again.",
}


class InvalidState(Exception):
    """A token failed verification. The message is the same for every `cause`, which is for the log alone."""

    def __init__(self, cause: str) -> None:
        super().__init__("Invalid or expired requestState")
        self.cause = cause


class InvalidAnswer(ValueError):
    """Raise this from a check to ask again. The user sees the message.

    In a `Policy.check`, `key` names the one question to repeat. Without it, every accepted answer is asked again.
    """

    def __init__(self, message: str = "That answer cannot be used.", *, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key


class Declined(Exception):
    """A question of a `Flow` got no accepted answer."""

    def __init__(self, key: str, reason: DeclineReason) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason


class NoEffect(Exception):
    """Raise this to fail having done nothing, which frees the idempotency key. The caller sees the message."""

    inner = False
    """Set once it has left a `Guard.once`. It speaks of that action, and not of whatever ran around it."""


class Refused(Exception):
    """An outcome other than the handler's reply. `detail` is added to the reason's sentence."""

    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail
        self._text = f"{SENTENCES[reason]} {detail}".rstrip()

    def __str__(self) -> str:
        return self._text


class InnerRefusal(Refused):
    """From a `Guard.once` inside a handler. Its sentence would be untrue of the call around it, so it has its own."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self._text = f"An action inside this call was refused ({reason}). What came before it may have taken effect."


class Closed(Refused):
    """Of a record that an operator has resolved. How they did is not known."""

    def __init__(self) -> None:
        super().__init__("already_done")
        self._text = "The server's operator has closed this call. Do not repeat it: ask them what became of it."


class LegEnded(Exception):
    """Carries control from `@interactive` back to the guard, where a framework has no better way."""


class CannotAsk(Exception):
    """An older client has no such method, whatever it declared."""


class NotRun(Exception):
    """An adapter is certain that the request never reached the handler, so the claim is given back."""
