"""One step's run: the checkpoint before it, and what its end says of its effect."""

from collections.abc import Awaitable, Callable

from ..core.callbacks import NoThread
from ..core.ledger.records import Checkpoint, Resolution
from ..core.protocol import NoEffect, Refused, limits, replace
from ..core.request import Leg
from .journal import FlowError, How, Journal, JournalEntry
from .sequencer import Halt
from .values import Codec

_KEY_LIFE = 23 * 3_600_000  # ms. Services forget an idempotency key after a day.
_NAMED = 1000  # finished steps in a checkpoint


class RolledBack(Exception):
    """Carries the failure of a try that is known to have done nothing."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Steps:
    """The steps of one leg."""

    def __init__(self, leg: Leg, journal: Journal, *, resume: bool) -> None:
        self._leg, self._journal, self._resume = leg, journal, resume
        self.failed: str | None = None
        self.harmless: BaseException | None = None
        """The failure of a step that did not act."""
        self.repeatable: BaseException | None = None
        """The failure of a step that a retry may try again."""
        self._built_on_failure = self._too_large = False
        self._found = leg.start.checkpoint
        if self._found and self._found.ruling:
            self._take(self._found, self._found.ruling)
        if leg.claim and leg.claim.record.resumes != resume:
            leg.claim.record = replace(leg.claim.record, resumes=resume)

    def _take(self, found: Checkpoint, ruling: Resolution) -> None:
        """Into the journal at once, since the handler may ask or die before it gets to that step."""
        for key in [key for key in self._journal.steps() if _text(key) == found.doubt]:
            if ruling.result is None:
                del self._journal.notes[key]
            else:
                self._journal.notes[key] = replace(
                    self._journal.notes[key], how="step", began=0, ruled=ruling.result.decode()
                )

    def settled(self, key: str, note: JournalEntry, codec: Codec) -> bool:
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
        began = earlier.began if earlier else 0
        if how == "ensure" and not began:
            began = self._now()
        note = notes[key] = JournalEntry("step", fingerprint, how=how, began=began)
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
            rolled_back = isinstance(raised, RolledBack)
            says_no_effect = isinstance(error, NoEffect) and not error.inner
            acted = not (rolled_back or says_no_effect)
            self.failed = key
            if not acted:
                self._take_back(key, earlier)
                self.harmless = error
            is_final = isinstance(error, NoEffect | Refused | FlowError) and not isinstance(error, NoThread)
            is_safe_to_repeat = how != "step" or not acted
            can_resume = self._resume and not self._built_on_failure
            if is_safe_to_repeat and can_resume and not is_final:
                self.repeatable = error
            await self._done(key, "failed" if acted or earlier else "no_effect")
            raise error from error.__cause__
        await self._done(key, "ran")
        return text

    def note(self) -> None:
        if self._leg.claim and (self._journal.steps() or self._leg.claim.record.checkpoint):
            self._leg.claim.note(self._progress)

    async def _checkpoint(self, key: str) -> None:
        if not self._leg.claim:
            return
        try:
            await self._leg.claim.checkpoint(self._progress)
        except Refused:
            raise Halt(Refused("in_progress", f"Step {key!r} could not be recorded, so it did not run.")) from None

    async def _done(self, key: str, outcome: str) -> None:
        self.note()
        if self._leg.request.audit:
            await self._leg.request.audit.stepped(key, outcome)

    def _take_back(self, key: str, earlier: JournalEntry | None) -> None:
        """This try did not act. An earlier one stays in doubt."""
        if earlier is None:
            del self._journal.notes[key]

    def _progress(self) -> Checkpoint:
        finished, doubt, note = [], None, JournalEntry("step", how="ensure")
        for key, each in self._journal.notes.items():
            if each.kind == "step" and each.value is None:
                doubt, note = key, each
            elif each.kind == "step":
                finished.append(_text(key))
        # A clean-up may have undone what a second try would build on.
        state = None if self._built_on_failure or self._too_large else self._journal.dump().encode()
        if state and len(state) > limits.STATE_BYTES:
            state, self._too_large = None, True
        ruling = Resolution(note.ruled.encode()) if note.ruled and self._resume else None
        return Checkpoint(
            self._leg.seed,
            state,
            finished=tuple(finished[-_NAMED:]),
            doubt=None if doubt is None else _text(doubt),
            repeatable=note.how != "step",
            until=note.began + _KEY_LIFE if note.began else 0,
            ruling=ruling,
        )

    def _now(self) -> int:
        assert self._leg.request.single_use_ledger
        return self._leg.request.single_use_ledger.now()


def _text(key: str) -> str:
    return key if key.isascii() else key.encode(errors="backslashreplace").decode()


def _unknown(detail: str) -> Halt:
    return Halt(Refused("outcome_unknown", detail))
