"""What a flow has asked and done. It is the handler's state, so it travels in the continuation."""

import json
from typing import Any, Literal

import msgspec

from ..core.protocol import Effect, Json, jsontext

Kind = Literal["ask", "choose", "choose_many", "confirm", "visit", "sample", "roots", "step", "remember", "refused"]
"""The last is a step whose `NoEffect` the handler caught. Its value is the message."""

How = Literal["step", "ensure", "transact"]

APPROVALS = ("confirm", "visit")  # They hold for exactly the text that the user saw, so they never settle.
_ALWAYS_WRITTEN = ("format", "notes", "pending", "crashed")
_OF_ANOTHER_KIND = "This flow began under a handler of another kind. Start the call again."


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
    """When an `ensure` or `transact` was first tried."""
    ruled: str | None = None
    """The operator's result for a step in doubt, until it is held to the step's annotation."""
    exact: str = ""
    """The exact form of a result, where `value` alone would come back different."""
    is_vain: bool = False
    """Whether it is an undo that has failed with no effect. It waits for a retry or the operator, as if in doubt."""

    @property
    def result(self) -> str:
        return f"{self.value}\n{self.exact}" if self.exact else str(self.value)

    @result.setter
    def result(self, stored: str) -> None:
        self.value, _, self.exact = stored.partition("\n")


class Apology(msgspec.Struct, frozen=True):
    """What the caller is told of a failure."""

    text: str
    reason: str | None = None


class Journal(msgspec.Struct):
    format: Literal[1] = 1
    notes: dict[str, JournalEntry] = {}
    pending: str | None = None
    crashed: bool = False
    """Whether a leg died and was taken over. It may have had effects that are not noted."""
    undos_added: int = 0
    undos_dropped: int = 0
    """The oldest, by `Flow.keep`."""
    undos_run: int = 0
    """The newest."""
    failing: Apology | None = None
    """Set before the first undo. From then on the flow never goes forward."""
    rewinds: int = 0
    """How often this leg has forgotten what followed an answer. It is not written."""

    @staticmethod
    def load(state: str | None) -> "Journal":
        try:
            return Journal() if state is None else Journal.of(json.loads(state))
        except ValueError:
            raise FlowError(_OF_ANOTHER_KIND) from None

    @staticmethod
    def of(fields: Json) -> "Journal":
        try:
            return msgspec.convert(fields, Journal)
        except ValueError:
            raise FlowError(_OF_ANOTHER_KIND) from None

    def fields(self) -> Json:
        """Those that are written."""
        fields = msgspec.structs.asdict(self)
        del fields["rewinds"]
        return {name: value for name, value in fields.items() if value or name in _ALWAYS_WRITTEN}

    def dump(self) -> str:
        return jsontext.dumps(msgspec.to_builtins(self.fields())).decode()

    def receive(self, answers: Json | None, tries: int) -> None:
        if answers and self.pending in answers:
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

    def begin_failing(self, apology: Apology) -> None:
        """A replay must get as far as this run did, so no answer is judged again."""
        self.failing, self.pending = apology, None
        for key in self.notes:
            self.settle(key)

    def undos_left(self) -> int:
        return self.undos_added - self.undos_dropped - self.undos_run

    def has_failures(self) -> bool:
        return self.failing is not None or any(note.kind == "refused" for note in self.notes.values())

    def has_result(self, key: str) -> bool:
        return key in self.notes and self.notes[key].value is not None

    def in_doubt(self) -> list[str]:
        return [key for key in self.steps() if self.notes[key].value is None]

    def binding_keys(self) -> set[str]:
        """The answers and steps that a later leg may not skip."""
        return {key for key, note in self.notes.items() if note.answer is not None or note.kind == "step"}

    def effect(self) -> Effect:
        return Effect.STARTED if self.crashed or self.steps() else Effect.NONE

    def steps(self) -> list[str]:
        return [key for key, note in self.notes.items() if note.kind == "step" and not note.is_vain]

    def history(self) -> str:
        steps = list(map(repr, self.steps()))
        if self.crashed:
            steps.append("any of an attempt that crashed")
        return f"Steps that ran: {', '.join(steps)}." if steps else "No step ran."

    def _forget_after(self, key: str) -> None:
        """Whatever was read, answered or done after an answer may depend on it."""
        self.rewinds += 1
        keys = list(self.notes)
        for later in keys[keys.index(key) + 1 :]:
            note = self.notes[later]
            if note.kind in ("remember", "refused"):
                del self.notes[later]
            elif note.kind == "step":
                note.stale = True
            elif not note.settled:
                note.answer = note.value = None


def _is_yes(answer: Json) -> bool:
    return answer.get("action") == "accept" and all(answer.get("content", {}).values())
