"""One step's run: the checkpoint before it, and what its end says of its effect."""

from collections.abc import Awaitable, Callable

from ..callbacks import NoThread
from ..guard.turn import Turn
from ..ledger.records import Checkpoint, Ruling
from ..protocol import NoEffect, Refused, limits, replace
from .journal import FlowError, How, Journal, Note
from .order import Halt
from .values import Codec

_KEY_LIFE = 23 * 3_600_000  # ms. Services forget an idempotency key after a day.
_NAMED = 1000  # finished steps in a checkpoint


class RolledBack(Exception):
    """Carries the failure of a try that is known to have done nothing."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Steps:
    """The steps of one leg."""

    def __init__(self, turn: Turn, journal: Journal, *, resume: bool) -> None:
        self._turn, self._journal, self._resume = turn, journal, resume
        self.failed: str | None = None
        self.harmless: BaseException | None = None
        """The failure of a step that did not act."""
        self.repeatable: BaseException | None = None
        """The failure of a step that a retry may try again."""
        self._built_on_failure = self._too_large = False
        self._found = turn.start.dead.checkpoint if turn.start.dead else None
        if self._found and self._found.ruling:
            self._take(self._found, self._found.ruling)
        if turn.claim and turn.claim.record.resumes != resume:
            turn.claim.record = replace(turn.claim.record, resumes=resume)

    def _take(self, found: Checkpoint, ruling: Ruling) -> None:
        """Into the journal at once, since the handler may ask or die before it gets to that step."""
        for key in [key for key in self._journal.steps() if _text(key) == found.doubt]:
            if ruling.result is None:
                del self._journal.notes[key]
            else:
                self._journal.notes[key] = replace(
                    self._journal.notes[key], how="step", began=0, ruled=ruling.result.decode()
                )

    def settled(self, key: str, note: Note, codec: Codec) -> bool:
        """Whether the operator has given this step, which is in doubt, its result."""
        if ruled := note.ruled:
            note.ruled = None
            self.note()
            try:
                note.value = codec.dump(codec.load(f"[{ruled}]"))
            except ValueError:
                raise _unknown(f"The result that step {key!r} was settled with does not fit its annotation.") from None
        elif note.began and self._now() >= note.began + _KEY_LIFE:
            raise _unknown(f"Step {key!r} began too long ago to be tried again.")
        elif note.how == "step":  # which only `rerun_after_crash` gets to, and only straight after the crash
            if not self._found:
                raise _unknown(f"Step {key!r} is in doubt.")
            self._journal.crashed = True
        return note.value is not None

    async def run(self, key: str, how: How, fingerprint: str, action: Callable[[], Awaitable[str]]) -> str:
        """Returns the result as the journal has it."""
        notes, earlier = self._journal.notes, self._journal.notes.get(key)
        began = (earlier and earlier.began) or (self._now() if how == "ensure" else 0)
        note = notes[key] = Note("step", fingerprint, how=how, began=began)
        self._built_on_failure |= self.failed is not None
        self.repeatable = None
        try:
            await self._checkpoint(key)
        except BaseException:
            self._take_back(key, earlier)
            raise
        try:
            text = note.value = await action()
        except BaseException as raised:
            error = raised.error if isinstance(raised, RolledBack) else raised
            acted = not (error is not raised or (isinstance(error, NoEffect) and not error.inner))
            self.failed = key
            if not acted:
                self._take_back(key, earlier)
                self.harmless = error
            final = isinstance(error, NoEffect | Refused | FlowError) and not isinstance(error, NoThread)
            if (how != "step" or not acted) and not final and self._resume and not self._built_on_failure:
                self.repeatable = error
            await self._done(key, "failed" if acted or earlier else "no_effect")
            raise error from error.__cause__
        await self._done(key, "ran")
        return text

    def note(self) -> None:
        if self._turn.claim and (self._journal.steps() or self._turn.claim.record.checkpoint):
            self._turn.claim.note(self._progress)

    async def _checkpoint(self, key: str) -> None:
        if not self._turn.claim:
            return
        try:
            await self._turn.claim.checkpoint(self._progress)
        except Refused:
            raise Halt(Refused("in_progress", f"Step {key!r} could not be recorded, so it did not run.")) from None

    async def _done(self, key: str, outcome: str) -> None:
        self.note()
        if self._turn.audit:
            await self._turn.audit.stepped(key, outcome)

    def _take_back(self, key: str, earlier: Note | None) -> None:
        """This try did not act. An earlier one stays in doubt."""
        if earlier is None:
            del self._journal.notes[key]

    def _progress(self) -> Checkpoint:
        finished, doubt, note = [], None, Note("step", how="ensure")
        for key, each in self._journal.notes.items():
            if each.kind == "step" and each.value is None:
                doubt, note = key, each
            elif each.kind == "step":
                finished.append(_text(key))
        # A clean-up may have undone what a second try would build on.
        state = None if self._built_on_failure or self._too_large else self._journal.dump().encode()
        if state and len(state) > limits.STATE_BYTES:
            state, self._too_large = None, True
        ruling = Ruling(note.ruled.encode()) if note.ruled and self._resume else None
        until = note.began and note.began + _KEY_LIFE
        return Checkpoint(
            self._turn.seed, state, tuple(finished[-_NAMED:]), doubt and _text(doubt), note.how != "step", until, ruling
        )

    def _now(self) -> int:
        assert self._turn.ledger
        return self._turn.ledger.now()


def _text(key: str) -> str:
    return key if key.isascii() else key.encode(errors="backslashreplace").decode()


def _unknown(detail: str) -> Halt:
    return Halt(Refused("outcome_unknown", detail))
