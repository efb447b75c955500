"""Whether a call may go on to its handler, or what must be asked first."""

from typing import Any

import msgspec

from ..core.callbacks import awaited
from ..core.ledger.claims import Claim
from ..core.policy import Policy
from ..core.protocol import Call, Json, Value, hint
from ..core.tokens import COPIED_STATE, EXTENSION_STATE, pack
from ..core.validation.answers import ELICIT
from .window import PreviousCall, Window
from .wording import default_question, in_short_lines, repeat_notice

KEY = "confirm"
YES = {"action": "accept", "content": {KEY: True}}
_FIELD = {"type": "boolean", "title": "Confirm", "default": False}  # Without a default, a host may preselect true.
_FORM = {"type": "object", "properties": {KEY: _FIELD}, "required": [KEY]}


class GateState(msgspec.Struct, array_like=True, frozen=True):
    """Says that an open question is the gate's. It takes the place of the handler's state, whatever the policy is
    by then: a handler that got a no as its own answer would ignore it, and act."""

    confirms: bool
    repeats: bool = False
    saw: bytes | None = None
    """The version of the window's record, which a yes may replace."""

    def pack(self, as_code: bool) -> bytes:
        return (COPIED_STATE if as_code else EXTENSION_STATE + b"\x00") + pack(self)

    @staticmethod
    def read(state: bytes | None) -> "GateState | None":
        if state is None or not state.startswith(EXTENSION_STATE):
            return None
        return msgspec.msgpack.decode(state[2:], type=GateState)


class Question(Value, frozen=True):
    state: GateState
    text: str
    previous_content: tuple[Any, ...] = ()

    @property
    def requests(self) -> Json:
        return form(in_short_lines(self.text))


def form(text: str = "") -> Json:
    return {KEY: {"method": ELICIT, "params": {"mode": "form", "message": text, "requestedSchema": _FORM}}}


def may_repeat(call: Call) -> bool:
    return hint(call, "readOnlyHint") is True or hint(call, "idempotentHint") is True


async def check(
    call: Call, policy: Policy, window: Window | None, yes: GateState | None, approved: bytes | None
) -> Question | Claim | None:
    """For a first leg, before or after a `yes`. Anything but a question lets it pass, a claim within its window.

    `approved` is the seed of a flow whose repeat a person has approved already.
    """
    text = None if yes else await confirmation(call, policy)
    if window is None:
        return Question(GateState(confirms=True), text) if text else None
    if text:
        previous = await window.look()
        if window.has_passed(previous):
            return Question(GateState(confirms=True, saw=previous.version), text)
        return _about_a_repeat(call, previous, text)
    found = await window.claim(lambda previous: previous.is_of(approved) or _may_follow(window, yes, previous))
    if isinstance(found, Claim):
        return found
    return _about_a_repeat(call, found, await confirmation(call, policy) if yes else None)


def _may_follow(window: Window, yes: GateState | None, previous: PreviousCall) -> bool:
    """A yes holds for the previous call that its question knew of, and for no later one."""
    if yes is None or yes.saw is None:
        return window.has_passed(previous)
    return previous.version == yes.saw


def _about_a_repeat(call: Call, previous: PreviousCall, confirmation: str | None) -> Question:
    text = f"{repeat_notice(previous)} A yes runs it again.\n\n{confirmation or default_question(call)}"
    return Question(GateState(bool(confirmation), True, previous.version), text, previous.content)


async def confirmation(call: Call, policy: Policy) -> str | None:
    wanted = await awaited(policy.confirm(call)) if callable(policy.confirm) else policy.confirm
    if not wanted:
        return None
    return wanted if isinstance(wanted, str) else default_question(call)
