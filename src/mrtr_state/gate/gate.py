"""Whether a call may go on to its handler, or what must be asked first."""

from typing import Any

import msgspec

from ..callbacks import awaited
from ..ledger.claims import Claim
from ..policy import Policy
from ..protocol import Call, Json, Value, hint
from ..tokens import CODE, GATE, pack
from ..validation.answers import ELICIT
from . import wording
from .window import Earlier, Window

KEY = "confirm"
YES = {"action": "accept", "content": {KEY: True}}
_FORM = {"type": "object", "properties": {KEY: {"type": "boolean", "title": "Confirm"}}, "required": [KEY]}


class Mark(msgspec.Struct, array_like=True, frozen=True):
    """Says that an open question is the gate's. It takes the place of the handler's state, whatever the policy is
    by then: a handler that got a no as its own answer would ignore it, and act."""

    confirms: bool
    repeats: bool = False
    saw: bytes | None = None
    """The version of the window's record, which a yes may replace."""

    def as_state(self, *, code: bool) -> bytes:
        return (CODE if code else GATE + b"\x00") + pack(self)

    @staticmethod
    def read(state: bytes | None) -> "Mark | None":
        return msgspec.msgpack.decode(state[2:], type=Mark) if state and state.startswith(GATE) else None


class Question(Value, frozen=True):
    mark: Mark
    text: str
    earlier_content: tuple[Any, ...] = ()

    @property
    def requests(self) -> Json:
        return requests(self.text)


def requests(text: str = "") -> Json:
    return {KEY: {"method": ELICIT, "params": {"mode": "form", "message": text, "requestedSchema": _FORM}}}


def may_repeat(call: Call) -> bool:
    return hint(call, "readOnlyHint") is True or hint(call, "idempotentHint") is True


async def check(call: Call, policy: Policy, window: Window | None, yes: Mark | None) -> Question | Claim | None:
    """For a first leg, before or after a `yes`. Anything but a question lets it pass, a claim within its window."""
    text = None if yes else await confirmation(call, policy)
    if window is None:
        return Question(Mark(confirms=True), text) if text else None
    if text:
        earlier = await window.look()
        if earlier.seconds_ago >= window.seconds:
            return Question(Mark(confirms=True, saw=earlier.version), text)
    else:
        saw = yes.saw if yes else None
        found = await window.claim(
            lambda each: each.seconds_ago >= window.seconds if saw is None else each.version == saw
        )
        if not isinstance(found, Earlier):
            return found
        earlier, text = found, await confirmation(call, policy) if yes else None
    message = f"{wording.repeat_notice(earlier)} A yes runs it again.\n\n{text or wording.default_question(call)}"
    return Question(Mark(bool(text), True, earlier.version), message, earlier.content)


async def confirmation(call: Call, policy: Policy) -> str | None:
    wanted = await awaited(policy.confirm(call)) if callable(policy.confirm) else policy.confirm
    return (wanted if isinstance(wanted, str) else wording.default_question(call)) if wanted else None
