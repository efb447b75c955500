"""What a flow has asked and done. It is the handler's state, so it travels in the continuation."""

from typing import Any, Literal

import msgspec

from .. import jsontext
from ..jsontext import Json

Kind = Literal["ask", "choose", "choose_many", "confirm", "visit", "sample", "roots", "step", "remember"]

_APPROVALS = ("confirm", "visit")  # They hold for exactly the text that the user saw, so they never settle.


class FlowError(RuntimeError):
    """The handler broke a rule of `Flow`. The caller sees the message."""


class Note(msgspec.Struct, omit_defaults=True):
    kind: Kind
    fingerprint: str = ""
    """Of the question as it was asked."""
    asks: int = 0
    answer: Json | None = None
    value: Any = None
    """A step's result, or what was made of an answer."""
    settled: bool = False


class Journal(msgspec.Struct):
    format: Literal[1] = 1
    notes: dict[str, Note] = {}
    pending: str | None = None

    @staticmethod
    def load(state: str | None) -> "Journal":
        try:
            return Journal() if state is None else msgspec.convert(jsontext.loads(state.encode()), Journal)
        except ValueError:
            raise FlowError("This flow began under a handler of another kind. Start the call again.") from None

    def dump(self) -> str:
        return jsontext.dumps(msgspec.to_builtins(self)).decode()

    def receive(self, answers: Json | None, tries: int) -> None:
        if self.pending is not None and answers:
            note = self.notes[self.pending]
            note.answer, note.asks = answers[self.pending], tries + 1
        self.pending = None

    def withdraw(self, key: str) -> None:
        """Forget an answer, and what was read on the strength of it."""
        note = self.notes[key]
        note.answer = note.value = None
        if note.kind not in _APPROVALS:
            keys = list(self.notes)
            for later in keys[keys.index(key) :]:
                if self.notes[later].kind == "remember":
                    del self.notes[later]

    def settle(self, key: str) -> None:
        note = self.notes.get(key)
        if note and note.answer is not None and note.kind not in _APPROVALS:
            note.settled = True

    def binding_keys(self) -> set[str]:
        """The answers and steps that a later leg may not skip."""
        return {key for key, note in self.notes.items() if note.answer is not None or note.kind == "step"}

    def steps(self) -> list[str]:
        return [key for key, note in self.notes.items() if note.kind == "step"]

    def history(self) -> str:
        steps = self.steps()
        return f"Steps that ran: {', '.join(map(repr, steps))}." if steps else "No step ran."
