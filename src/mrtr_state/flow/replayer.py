"""One run of a handler against its journal: which calls return what was recorded, and which end the leg."""

import contextlib
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, NoReturn, TypeVar

from ..core.callbacks import awaited
from ..core.protocol import Declined, DeclineReason, InvalidAnswer, Json, Refused, jsontext
from ..core.questions import Asking
from ..core.request import Leg
from ..core.tokens import digest
from ..core.validation.answers import is_refusal
from .journal import APPROVALS, FlowError, FlowTypeError, How, Journal, JournalEntry, Kind
from .sequencer import CallSequencer, Interruption, Pending
from .steps import Action, Steps
from .undos import Undos
from .values import Codec, stored

T = TypeVar("T")

_undoing: ContextVar["tuple[Replayer, CallSequencer] | None"] = ContextVar("mrtr_state.undoing", default=None)


class Replayer:
    def __init__(self, leg: Leg, journal: Journal, steps: Steps, *, last_round: bool) -> None:
        self.leg, self.journal, self.steps, self.undos = leg, journal, steps, Undos(journal)
        self._handlers_sequencer = CallSequencer()
        self.offered: dict[str, list[str]] = {}
        """The options of each choice, for a client that cannot be asked."""
        self.rejected = False
        """Whether an earlier answer no longer holds."""
        self.running_step: str | None = None
        """The step whose end the handler cannot have heard of yet."""
        self._last_round = last_round
        self._used: set[str] = set()
        self._unsettled: list[str] = []
        self._unreached = journal.binding_keys()
        self._declined = self._approved = self._approved_again = False

    @property
    def sequencer(self) -> CallSequencer:
        """Undos have their own. A task that the handler left behind still gets the handler's, which is closed."""
        undoing = _undoing.get()
        return undoing[1] if undoing and undoing[0] is self else self._handlers_sequencer

    @property
    def is_undoing(self) -> bool:
        return self.sequencer is not self._handlers_sequencer

    @property
    def has_skipped_a_step(self) -> bool:
        return not self._unreached.isdisjoint(self.journal.steps())

    async def undo(self) -> None:
        """Run the undos, up to one that raises or leaves a step in doubt."""
        for callback in self.undos.newest_first():
            sequencer = CallSequencer()
            reset = _undoing.set((self, sequencer))
            try:
                await awaited(callback())
            finally:
                _undoing.reset(reset)
                await sequencer.close()
                if sequencer.pending:
                    raise sequencer.pending
            is_last = self.journal.undos_left() == 1
            leaves_a_doubt = any(is_last or key in self._used for key in self._unsettled_doubts())
            if sequencer.forgot_await or leaves_a_doubt:
                return

    def _unsettled_doubts(self) -> set[str]:
        return {key for key in self.journal.in_doubt() if not self.journal.notes[key].ruled}

    def reach(self, key: str, kind: Kind) -> JournalEntry | None:
        if not isinstance(key, str):
            raise FlowTypeError("The key of a flow call must be a string.")
        self.steps.record_caught_refusal()
        note = self.journal.notes.get(key)
        kinds = ("step", "refused") if kind == "step" else (kind,)
        if key in self._used or (note and note.kind not in kinds):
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
        judge: Callable[[JournalEntry, Json], Awaitable[T]],
        *,
        meaning: object = None,
        stand_in: Callable[[JournalEntry | None], Json | None] = lambda _: None,
    ) -> T:
        """What `judge` makes of the answer's content. It raises `InvalidAnswer` to ask again.

        An answer holds while `meaning` stays the same, by default the whole request. `stand_in` may supply content
        in place of asking.
        """
        if self.is_undoing:
            raise FlowError(f"An undo cannot ask {key!r}, or any other question.")
        note = self.reach(key, kind)
        self._approved |= kind in APPROVALS
        self._approved_again |= note is not None and note.was_yes is not None
        fingerprint, reason = digest(request if meaning is None else meaning)[:16].hex(), ""
        if note and note.answer is not None:
            try:
                has_changed = note.fingerprint != fingerprint or self._answers_another(key, note, request)
                if has_changed and not (note.settled or self.journal.failing):
                    raise InvalidAnswer("This has changed since your last answer.")
                if is_refusal(note.answer):
                    self.decline(key, note.answer["action"])
                return await judge(note, note.answer.get("content", {}))
            except InvalidAnswer as invalid:
                reason = str(invalid)
            self.journal.withdraw(key)
            self.rejected = True

        if content := stand_in(note):
            note = self.journal.notes[key] = JournalEntry(
                kind, fingerprint, answer={"action": "accept", "content": content}
            )
            return await judge(note, content)
        note = note or JournalEntry(kind)
        if self.steps.failed is not None:
            raise FlowError(f"Step {self.steps.failed!r} failed and may have acted, so nothing more is asked.")
        if not self.can_ask(request):
            self.decline(key, "cannot_ask")
        asking = Asking({key: request}, {}, note.asks, {key: reason} if reason else {})
        if asking.exhausted or self._last_round:
            self.decline(key, "gave_up")
        self._stop_if_failing()
        note.fingerprint = fingerprint
        self.journal.notes[key], self.journal.pending = note, key
        raise Pending(asking)

    def _answers_another(self, key: str, note: JournalEntry, request: Json) -> bool:
        """Whether this leg's answer is to other words. Earlier releases do not mark a question as a wrapper's."""
        if note.answer is not (self.leg.call.answers or {}).get(key):
            return False
        asked = Asking.of(self.leg.start.continuation).requests[key]
        ours = jsontext.loads(jsontext.dumps(request))  # as it would have come back
        return bool((asked.get("params") or {}).get("message") != (ours.get("params") or {}).get("message"))

    def can_ask(self, request: Json) -> bool:
        return self.leg.request.can_ask({"": request})

    def decline(self, key: str, reason: DeclineReason) -> NoReturn:
        self._declined = True
        raise Declined(key, reason)

    async def read(self, key: str, codec: Codec, work: Callable[[], Awaitable[Any]]) -> Any:
        """The recorded result of a read. It runs only if there is none."""
        if not (note := self.reach(key, "remember")):
            self._stop_if_failing()
            note = JournalEntry("remember")
            note.result = stored(key, codec, await work())
            self.journal.notes[key] = note
        return codec.load(note.result)

    async def step(self, key: str, how: How, codec: Codec, action: Action, arguments: Any) -> Any:
        """The recorded result of a step. `action` runs only if there is none."""
        note = self.reach(key, "step")
        if note and note.kind == "refused":
            self.steps.refuse_again(key, note)
        self.running_step = key
        try:
            if note:
                self._check_still_stands(key, note, arguments)
            if note and (note.value is not None or self.steps.settled(key, how, note, codec)):
                return codec.load(note.result)
            self._begin_step(key)
            fingerprint = _fingerprint(*arguments) if self._approved else ""
            return codec.load(await self.steps.run(key, how, fingerprint, action))
        finally:  # A step may be done, and still raise: a timeout can strike while the audit hook hears of it.
            self.running_step = None
            if self.journal.has_result(key):
                self.undos.note_a_step(self.sequencer.caller)

    def _check_still_stands(self, key: str, note: JournalEntry, arguments: Any) -> None:
        if note.stale and not self.sequencer.cleaning_up:
            raise FlowError(f"Step {key!r} ran on an answer that the user has since reversed, so the call ended.")
        if self._approved_again and note.fingerprint not in ("", _fingerprint(*arguments)):
            raise FlowError(f"Step {key!r} ran with other arguments than the user has now approved, so the call ended.")

    def may_begin(self, key: object) -> bool:
        """Whether a step would now skip nothing of an earlier leg."""
        if not isinstance(key, str):  # It is about to be refused.
            return True
        return self.journal.has_result(key) or self.is_undoing or self._unreached <= {key}

    def check_return(self) -> None:
        skipped = [self.journal.notes[key] for key in self._unreached if key in self.journal.notes]
        skipped_a_step = any(entry.kind == "step" and not entry.stale for entry in skipped)
        owed = self.leg.start.dead and skipped_a_step  # The dead leg had the same no, and went on to its steps.
        hides_a_doubt = any(entry.kind == "step" and entry.value is None for entry in skipped)
        self._check_nothing_skipped("The handler returned", excused=self._declined and not (owed or hides_a_doubt))

    def _begin_step(self, key: str) -> None:
        if not self.leg.request.single_use_ledger:
            raise FlowError(f"Step {key!r} needs single use: a store, and a policy without single_use=False.")
        self._stop_if_failing()
        if self.is_undoing and not self._unsettled_doubts() <= self._used:
            raise FlowError(f"Step {key!r} was reached, but an undo has skipped its step in doubt.")
        if not (self.sequencer.cleaning_up or self.is_undoing):
            self._check_nothing_skipped(f"Step {key!r} was reached", excused=False)
        while self._unsettled:
            self.journal.settle(self._unsettled.pop())

    def _stop_if_failing(self) -> None:
        """The handler of a failing flow is replayed only as far as it has results."""
        if self.journal.failing and not self.is_undoing:
            raise Interruption

    def _check_nothing_skipped(self, what: str, *, excused: bool) -> None:
        if self.sequencer.forgot_await:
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
