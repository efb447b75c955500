"""What a flow has asked and done. It is the handler's state, so it travels in the continuation."""

import json
from typing import Any, Literal

import msgspec

from ..core.protocol import Effect, Json, jsontext

Kind = Literal["ask", "choose", "choose_many", "confirm", "visit", "sample", "roots", "step", "remember"]

How = Literal["step", "ensure", "transact"]

APPROVALS = ("confirm", "visit")  # They hold for exactly the text that the user saw, so they never settle.


class FlowError(RuntimeError):
    """The handler broke a rule of `Flow`. The caller sees the message, and which steps ran."""


class FlowTypeError(FlowError, TypeError):
    """The handler passed something that a flow call cannot use."""


class JournalEntry(msgspec.Struct, omit_defaults=True):
    kind: Kind
    fingerprint: str = ""
    """Of the question as it was asked, or of a step's arguments."""
    asks: int = 0
    answer: Json | None = None
    value: Any = None
    """A step's result, or what was made of an answer."""
    settled: bool = False
    was_yes: bool | None = None
    """The earlier answer to an approval that is being asked again."""
    stale: bool = False
    """Whether an approval before this step has since been reversed."""
    how: How = "step"
    began: int = 0
    """When an `ensure` was first tried."""
    ruled: str | None = None
    """The operator's result for a step in doubt, until it is held to the step's annotation."""


class Journal(msgspec.Struct):
    format: Literal[1] = 1
    notes: dict[str, JournalEntry] = {}
    pending: str | None = None
    crashed: bool = False
    """Whether a leg died and was taken over. It may have had effects that are not noted."""

    @staticmethod
    def load(state: str | None) -> "Journal":
        try:
            return Journal() if state is None else msgspec.convert(json.loads(state), Journal)
        except ValueError:
            raise FlowError("This flow began under a handler of another kind. Start the call again.") from None

    def dump(self) -> str:
        return jsontext.dumps(msgspec.to_builtins(self)).decode()

    def receive(self, answers: Json | None, tries: int) -> None:
        if self.pending is not None and answers:
            note = self.notes[self.pending]
            note.answer, note.asks = answers[self.pending], tries + 1
            if note.was_yes not in (None, _is_yes(answers[self.pending])):
                self._forget_after(self.pending)
        self.pending = None

    def withdraw(self, key: str) -> None:
        """Forget an answer. What followed an approval stands unless the next answer reverses it."""
        note = self.notes[key]
        if note.kind in APPROVALS:
            note.was_yes = _is_yes(note.answer or {})
        else:
            self._forget_after(key)
        note.answer = note.value = None

    def settle(self, key: str) -> None:
        note = self.notes.get(key)
        if note and note.answer is not None and note.kind not in APPROVALS:
            note.settled = True

    def binding_keys(self) -> set[str]:
        """The answers and steps that a later leg may not skip."""
        return {key for key, note in self.notes.items() if note.answer is not None or note.kind == "step"}

    def effect(self) -> Effect:
        return Effect.STARTED if self.crashed or self.steps() else Effect.NONE

    def steps(self) -> list[str]:
        return [key for key, note in self.notes.items() if note.kind == "step"]

    def history(self) -> str:
        steps = list(map(repr, self.steps()))
        if self.crashed:
            steps.append("any of an attempt that crashed")
        return f"Steps that ran: {', '.join(steps)}." if steps else "No step ran."

    def _forget_after(self, key: str) -> None:
        """Whatever was read, answered or done after an answer may depend on it."""
        keys = list(self.notes)
        for later in keys[keys.index(key) + 1 :]:
            note = self.notes[later]
            if note.kind == "remember":
                del self.notes[later]
            elif note.kind == "step":
                note.stale = True
            elif not note.settled:
                note.answer = note.value = None


def _is_yes(answer: Json) -> bool:
    return answer.get("action") == "accept" and all(answer.get("content", {}).values())
