"""What a caller is told of a flow that has failed. A model reads it, so it says what is known and what to do."""

from collections.abc import Mapping, Sequence

from ..core.protocol import Declined, Refused

UNDONE = "What it had done has been undone."
NOT_UNDONE = "What it had done has not all been undone."
NOT_SENT = "Its database could not be reached. It is safe to send the same request again."

_WHY = {
    "decline": "the user declined",
    "cancel": "the user dismissed it",
    "cannot_ask": "this client cannot be asked",
    "no_options": "there is nothing to choose from",
    "gave_up": "it was asked too often, or the call has used up its questions",
}


def sentences(*texts: str) -> str:
    return " ".join(filter(None, texts))


def doubt(steps: Sequence[str]) -> str:
    return sentences(*(f"Step {key!r} may have acted." for key in steps))


def declined(error: Declined, offered: Mapping[str, Sequence[str]]) -> Refused:
    detail = f"Question {error.key!r}: {_WHY[error.reason]}."
    if error.reason == "cannot_ask" and error.key in offered:
        detail += f" Ask the user yourself, and call again with their choice of: {', '.join(offered[error.key])}."
    return Refused("declined", detail)
