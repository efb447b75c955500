"""One step's run: the checkpoint before it, and what its end says of its effect."""

from collections.abc import Awaitable, Callable
from typing import NoReturn

from ..core.callbacks import NoThread
from ..core.ledger.records import Checkpoint, Resolution
from ..core.protocol import NoEffect, Refused, Value, replace
from ..core.request import Leg
from ..core.telemetry import log
from .archive import Archive
from .journal import FlowError, How, JournalEntry
from .sequencer import Halt
from .values import Codec

_HOUR = 3_600_000  # ms
_SAFE_TO_REPEAT = {
    "ensure": 23 * _HOUR,  # Services forget an idempotency key after a day.
    "transact": 7 * 24 * _HOUR,  # Its receipt may be cleaned up.
}
_LONG_AGO = 1  # as the `began` of a step that only the operator can free from its doubt
_NAMED = 1000  # finished steps in a checkpoint, and as many in doubt
_NAMED_OF_SEGMENTS = 100  # of those, the ones that have moved to a segment

Action = Callable[[bool], Awaitable[str]]
"""Is told whether an earlier try is in doubt. Returns the result as `stored`."""


class DidNotAct(Exception):
    """Carries the failure of a try that is known to have done nothing."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RolledBack(DidNotAct):
    """Nor has any earlier try, and none still can."""


class NotSent(DidNotAct):
    """It never got to its database, so it says nothing of an earlier try."""


class StepFailure(Value, frozen=True):
    key: str
    error: BaseException
    may_have_acted: bool
    may_pass: bool
    """Whether another try is safe, and could succeed."""
    was_not_sent: bool = False


class Steps:
    """The steps of one leg."""

    def __init__(self, leg: Leg, archive: Archive, *, resume: bool) -> None:
        self._leg, self._resume = leg, resume
        self._archive, self._journal = archive, archive.journal
        self.has_run = False
        """Whether any has acted in this leg."""
        self.failure: StepFailure | None = None
        """Of the latest step, unless another has begun since."""
        self.failed: str | None = None
        """The latest step that failed, also if the handler has gone on."""
        self._built_on_failure = self._has_warned = False
        found = leg.start.checkpoint
        if found and found.ruling and not found.ruling.is_of_a_queue:
            self._take(found, found.ruling)
        if leg.claim and leg.claim.record.resumes != resume:
            leg.claim.record = replace(leg.claim.record, resumes=resume)

    def _take(self, found: Checkpoint, ruling: Resolution) -> None:
        """Into the journal at once, since the handler may ask or die before it gets to that step."""
        notes = self._journal.notes
        for key in [key for key in notes if _text(key) == found.doubt]:
            if ruling.result is None:
                del notes[key]
            else:
                notes[key] = JournalEntry("step", notes[key].fingerprint, ruled=ruling.result.decode())

    @property
    def can_resume(self) -> bool:
        """Whether a retry could go on from here."""
        if not (self._resume and self._leg.claim):
            return False
        checkpoint = self._progress()
        return checkpoint.state is not None and checkpoint.repeatable and not 0 < checkpoint.until <= self._now()

    def settled(self, key: str, how: How, note: JournalEntry, codec: Codec) -> bool:
        """Whether the operator has given this step, which is in doubt, its result."""
        if ruled := note.ruled:
            note.ruled = None
            self.note()
            try:
                note.result = codec.dump(codec.parse(f"[{ruled}]"))
            except ValueError:
                note.began = _LONG_AGO  # It is known to have run, so `rerun_after_crash` must not repeat it.
                raise _unknown(f"The result that step {key!r} was settled with does not fit its annotation.") from None
        elif 0 < _safe_until(note) <= self._now():
            raise _unknown(f"Step {key!r} began too long ago to be tried again.")
        elif note.how == "step":  # Only `rerun_after_crash` and a queue's retry get here, straight after the crash.
            if not self._leg.start.checkpoint:
                raise _unknown(f"Step {key!r} is in doubt.")
            self._journal.crashed = True
        elif note.how != how and not note.is_vain:  # Neither a receipt nor a downstream key covers both tries.
            raise _unknown(f"Step {key!r} is in doubt, and has changed from {note.how} to {how} since.")
        return note.value is not None

    def record_caught_refusal(self) -> None:
        """The handler has gone on after a plain `NoEffect`, so a replay must raise that again."""
        failure = self.failure
        if failure and type(failure.error) is NoEffect and not failure.may_have_acted:
            self._journal.notes[failure.key] = JournalEntry("refused", value=str(failure.error))
            self.failure = None

    def refuse_again(self, key: str, note: JournalEntry) -> NoReturn:
        error = NoEffect(note.value)
        self.failed, self.failure = key, StepFailure(key, error, may_have_acted=False, may_pass=False)
        raise error

    async def run(self, key: str, how: How, fingerprint: str, action: Action) -> str:
        """Returns the result as the journal has it."""
        earlier = self._journal.notes.get(key)
        if earlier and earlier.is_vain:
            earlier = None
        began = earlier.began if earlier else 0
        if how != "step" and not began:
            began = self._now()
        note = self._journal.notes[key] = JournalEntry("step", fingerprint, how=how, began=began)
        self._built_on_failure |= self.failure is not None
        self.failure = None
        try:
            await self.checkpoint(f"Step {key!r} could not be recorded, so it did not run.")
        except BaseException:
            self._take_back(key, earlier)
            raise
        try:
            result = note.result = await action(earlier is not None)
        except Halt:
            self._take_back(key, earlier)
            raise
        except BaseException as raised:
            await self._fail(key, how, earlier, raised)
        self.has_run = True
        await self._done(key, "ran")
        return result

    async def _fail(self, key: str, how: How, earlier: JournalEntry | None, raised: BaseException) -> NoReturn:
        error = raised.error if isinstance(raised, DidNotAct) else raised
        says_no_effect = isinstance(raised, NoEffect) and not raised.inner
        if isinstance(raised, RolledBack):
            earlier = None
        if says_no_effect or isinstance(raised, DidNotAct):
            self._take_back(key, earlier)
        may_have_acted = key in self._journal.notes
        is_final = isinstance(error, NoEffect | Refused | FlowError) and not isinstance(error, NoThread)
        may_pass = (how != "step" or not may_have_acted) and not is_final
        self.has_run |= may_have_acted
        self.failed = key
        self.failure = StepFailure(key, error, may_have_acted, may_pass, isinstance(raised, NotSent))
        if isinstance(error, Exception):  # A cancellation is a crash, unless the flow outlives it.
            self.rule_out_a_rerun()
        await self._done(key, "failed" if may_have_acted else "no_effect")
        if earlier and says_no_effect and is_final:
            raise _unknown(f"Step {key!r} was refused, which says nothing of its earlier try. {error}".strip())
        raise error from error.__cause__

    def rule_out_a_rerun(self) -> None:
        """No crash has left the step that failed in doubt. Its record may stay all the same, as an undo's does."""
        note = self._journal.notes.get(self.failure.key) if self.failure else None
        if note and note.how == "step" and note.value is None and self._leg.request.retried_by != "a queue":
            note.began = _LONG_AGO

    def note(self) -> None:
        if self._leg.claim and (self._leg.claim.record.checkpoint or self._journal.steps()):
            self._leg.claim.note(self._progress)

    async def checkpoint(self, otherwise: str) -> None:
        """Return once the store has the journal, and the claim is known to be still this worker's."""
        if not self._leg.claim:
            return
        if not self._built_on_failure:
            await self._archive.move_out(self._leg.claim)
        try:
            await self._leg.claim.checkpoint(self._progress)
        except Refused:
            raise Halt(Refused("in_progress", otherwise)) from None

    async def _done(self, key: str, outcome: str) -> None:
        self.note()
        if self._leg.request.audit:
            await self._leg.request.audit.stepped(key, outcome)

    def _take_back(self, key: str, earlier: JournalEntry | None) -> None:
        """This try did not act. An earlier one stays in doubt."""
        if earlier is None:
            del self._journal.notes[key]

    def _progress(self) -> Checkpoint:
        journal, moved = self._journal, self._archive.moved
        recent, doubts, note = [], [], JournalEntry("step", how="ensure")
        for key, each in self._archive.recent().items():
            if each.kind == "step" and each.value is None:
                doubts.append(_text(key))
                note = each
            elif each.kind == "step":
                recent.append(key)
        named = (moved.steps[-_NAMED_OF_SEGMENTS:] + recent)[-_NAMED:]
        state = self._state()
        checkpoint = Checkpoint(
            self._leg.seed,
            state,
            finished=tuple(map(_text, named)),
            doubt=doubts[-1] if doubts else None,
            repeatable=note.how != "step",
            until=_safe_until(note),
            ruling=Resolution(note.ruled.encode()) if note.ruled and self._resume else None,
            undos=journal.undos_left(),
            earlier_doubts=tuple(doubts[-_NAMED:-1]),
            segments=tuple(moved.names) if state else (),
            unnamed=len(moved.steps) + len(recent) - len(named),
        )
        return checkpoint.hidden_from_older_workers() if moved.names or journal.has_failures() else checkpoint

    def _state(self) -> bytes | None:
        """`None` if nothing may go on from here."""
        if self._built_on_failure:  # A clean-up may have undone what a second try would build on.
            return None
        state = self._archive.dump()
        if state is None and not self._has_warned:
            assert self._leg.claim
            self._has_warned = True
            text = "The results of record %s are too large for a checkpoint. It goes on, but cannot resume from here."
            log.warning(text, self._leg.claim.flow.hex())
        return state

    def _now(self) -> int:
        assert self._leg.request.single_use_ledger
        return self._leg.request.single_use_ledger.now()


def _safe_until(note: JournalEntry) -> int:
    """0 for no limit."""
    return note.began + _SAFE_TO_REPEAT.get(note.how, 0) if note.began else 0


def _text(key: str) -> str:
    return key if key.isascii() else key.encode(errors="backslashreplace").decode()


def _unknown(detail: str) -> Halt:
    return Halt(Refused("outcome_unknown", detail))
