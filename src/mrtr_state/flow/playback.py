"""One run of a handler against its journal: which calls return what was recorded, and which end the leg."""

import contextlib
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from ..callbacks import NoThread, off_loop
from ..guard.questions import Asking
from ..guard.turn import Turn
from ..protocol import Declined, DeclineReason, InvalidAnswer, Json, Refused, is_modern
from ..protocol.capabilities import missing_capabilities
from ..tokens import digest
from ..validation.answers import is_refusal
from .journal import APPROVALS, FlowError, FlowTypeError, Journal, Kind, Note
from .order import Order, Pending
from .values import result_codec

T = TypeVar("T")


class Playback:
    def __init__(self, turn: Turn, journal: Journal, *, last_round: bool) -> None:
        self.turn, self.journal, self.order = turn, journal, Order()
        self.offered: dict[str, list[str]] = {}
        """The options of each choice, for a client that cannot be asked."""
        self.rejected = False
        """Whether an earlier answer no longer holds."""
        self._last_round = last_round
        self._used: set[str] = set()
        self._unsettled: list[str] = []
        self._unreached = journal.binding_keys()
        self._declined = self._approved = self._approved_again = False
        self._failed_step: str | None = None

    def reach(self, key: str, kind: Kind) -> Note | None:
        if not isinstance(key, str):
            raise FlowTypeError("The key of a flow call must be a string.")
        note = self.journal.notes.get(key)
        if key in self._used or (note and note.kind != kind):
            raise FlowError(f"The key {key!r} is used twice. Give each question and step its own, in a loop too.")
        self._used.add(key)
        self._unreached.discard(key)
        self._unsettled.append(key)
        return note

    async def answer(
        self,
        key: str,
        kind: Kind,
        request: Json,
        judge: Callable[[Note, Json], Awaitable[T]],
        *,
        meaning: object = None,
        stand_in: Callable[[Note | None], Json | None] = lambda _: None,
    ) -> T:
        """What `judge` makes of the answer's content. It raises `InvalidAnswer` to ask again.

        An answer holds while `meaning` stays the same, by default the whole request. `stand_in` may supply content
        in place of asking.
        """
        note = self.reach(key, kind)
        self._approved |= kind in APPROVALS
        self._approved_again |= note is not None and note.was_yes is not None
        fingerprint, reason = digest(request if meaning is None else meaning)[:16].hex(), ""
        if note and note.answer is not None:
            try:
                if note.fingerprint != fingerprint and not note.settled:
                    raise InvalidAnswer("This has changed since your last answer.")
                if is_refusal(note.answer):
                    self.decline(key, note.answer["action"])
                return await judge(note, note.answer.get("content", {}))
            except InvalidAnswer as invalid:
                reason = str(invalid)
            self.journal.withdraw(key)
            self.rejected = True

        if content := stand_in(note):
            note = self.journal.notes[key] = Note(kind, fingerprint, answer={"action": "accept", "content": content})
            return await judge(note, content)
        note = note or Note(kind)
        if self._failed_step is not None:
            raise FlowError(f"Step {self._failed_step!r} failed and may have acted, so nothing more is asked.")
        if not self.can_ask(request):
            self.decline(key, "cannot_ask")
        asking = Asking({key: request}, {}, note.asks, {key: reason} if reason else {})
        if asking.exhausted or self._last_round:
            self.decline(key, "gave_up")
        note.fingerprint = fingerprint
        self.journal.notes[key], self.journal.pending = note, key
        raise Pending(asking)

    def can_ask(self, request: Json) -> bool:
        call = self.turn.call
        reachable = is_modern(call) or self.turn.bridge is not None
        return reachable and not missing_capabilities({"": request}, call.capabilities)

    def decline(self, key: str, reason: DeclineReason) -> NoReturn:
        self._declined = True
        raise Declined(key, reason)

    async def result(self, key: str, kind: Kind, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The recorded result of a step or a read. The function runs only if there is none."""
        codec = result_codec(key, fn)
        if note := self.reach(key, kind):
            if note.stale and not self.order.cleaning_up:
                raise FlowError(f"Step {key!r} ran on an answer that the user has since reversed, so the call ended.")
            if self._approved_again and note.fingerprint not in ("", _fingerprint(args, kwargs)):
                raise FlowError(
                    f"Step {key!r} ran with other arguments than the user has now approved, so the call ended."
                )
            return codec.load(note.value)
        if kind == "step":
            self._begin_step(key)
        fingerprint = _fingerprint(args, kwargs) if kind == "step" and self._approved else ""
        try:
            value = await off_loop(partial(fn, *args, **kwargs), self.turn.deadline)
            try:
                text = codec.dump(value)
                value = codec.load(text)
            except ValueError:
                raise FlowError(f"{key!r} ran, but its result does not match its return annotation.") from None
        except BaseException as error:
            if isinstance(error, NoThread) and not error.inner:
                self.journal.notes.pop(key, None)
            elif kind == "step":
                self._failed_step = key
            raise
        self.journal.notes[key] = Note(kind, fingerprint, value=text)
        return value

    def may_begin(self, key: object) -> bool:
        """Whether a step would now skip nothing of an earlier leg."""
        return not self._unreached or not isinstance(key, str) or key in self.journal.notes

    def check_return(self) -> None:
        self._check_nothing_skipped("The handler returned", excused=self._declined)

    def _begin_step(self, key: str) -> None:
        if not self.turn.single_use:
            raise FlowError(f"Step {key!r} needs single use: a store, and a policy without single_use=False.")
        if not self.order.cleaning_up:
            self._check_nothing_skipped(f"Step {key!r} was reached", excused=False)
        while self._unsettled:
            self.journal.settle(self._unsettled.pop())
        self.journal.notes[key] = Note("step")

    def _check_nothing_skipped(self, what: str, *, excused: bool) -> None:
        if self.order.forgot_await:
            raise FlowError(f"{what}, but an earlier flow call was not awaited.")
        if self._unreached and not excused:
            skipped = ", ".join(map(repr, sorted(self._unreached)))
            raise FlowError(
                f"{what}, but skipped {skipped} of an earlier leg, so the call was stopped. Things may have changed "
                "since then: check them, and start again. A loop over what its steps change needs flow.remember."
            )


def _fingerprint(args: Any, kwargs: Any) -> str:
    """Of those arguments that are JSON. Others, such as a connection, differ from leg to leg."""
    digests = []
    for argument in (*enumerate(args), *sorted(kwargs.items())):
        with contextlib.suppress(TypeError, Refused):
            digests.append(digest(argument).hex())
    return digest(digests)[:8].hex()
