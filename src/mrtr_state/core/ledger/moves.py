"""The state machine, with no clock and no I/O: what a request may do with a record, and how a claim ends.

A record lists what was issued, not what was spent. So a store that loses it refuses its token, and cannot revive it.
"""

from enum import Enum, auto
from typing import Any

from ..protocol import Effect, Json, Refused, Value
from ..tokens import Binding, Continuation, Token
from .records import AssumedRecord, Known, Record, RecordInfo, StoredRecord


class Attempt(Value, frozen=True):
    """A verified and authorized request for a claim. Without a token, it is the first leg of a keyed flow."""

    flow: bytes
    binding: Binding
    retain: float
    may_rerun: bool
    token: Token | None = None
    answers: Any = None
    answered: bytes = b""
    """The digest of `answers`."""
    known: Known = None
    limited: bool = False
    """Whether it would count as a new flow of its principal."""
    about: RecordInfo | None = None
    resumes: bool = False
    """Whether its handler is known to have all its effects in steps."""


Move = Enum("Move", "CLAIM TAKE_OVER REISSUE REPLAY WAIT INVALID ANSWERED CONFLICT UNKNOWN")
CLAIM, TAKE_OVER, REISSUE, REPLAY, WAIT, INVALID, ANSWERED, CONFLICT, UNKNOWN = Move

# A resend has the ticket and the answers of the latest leg. A retry has a key and the same arguments.
# A leg is dead once its lease has run out, and `may_go_on` says whether it can be taken over. A record is doubtful if
# the store may have rolled it back. REISSUE hands out the open question again.
# fmt: off
_COLUMNS =             ("answer", "resend",  "expired", "other token", "retry",   "other arguments")
_MOVES = {
    "missing":         (INVALID,  INVALID,   INVALID,   INVALID,       CLAIM,     CLAIM),
    "open":            (CLAIM,    REPLAY,    INVALID,   ANSWERED,      REISSUE,   CONFLICT),
    "running":         (ANSWERED, WAIT,      INVALID,   ANSWERED,      WAIT,      CONFLICT),
    "dead":            (ANSWERED, UNKNOWN,   INVALID,   ANSWERED,      UNKNOWN,   CONFLICT),
    "dead, may go on": (ANSWERED, TAKE_OVER, INVALID,   ANSWERED,      TAKE_OVER, CONFLICT),
    "ended":           (ANSWERED, REPLAY,    INVALID,   ANSWERED,      REPLAY,    CONFLICT),
    "freed":           (ANSWERED, REPLAY,    INVALID,   ANSWERED,      CLAIM,     CLAIM),
    "freed, doubtful": (ANSWERED, REPLAY,    INVALID,   ANSWERED,      UNKNOWN,   UNKNOWN),
    "open, doubtful":  (UNKNOWN,  UNKNOWN,   UNKNOWN,   UNKNOWN,       UNKNOWN,   UNKNOWN),
    "unreadable":      (UNKNOWN,  UNKNOWN,   UNKNOWN,   UNKNOWN,       UNKNOWN,   UNKNOWN),
}
# fmt: on


def decide(attempt: Attempt, known: Known, now: int) -> Move:
    expired = attempt.token is not None and attempt.token.has_expired(now)
    record = known.record if known else None
    goes_on = record is not None and not expired and may_go_on(record, now, may_rerun=attempt.may_rerun)
    return _MOVES[standing(known, goes_on=goes_on)][_COLUMNS.index(_column(attempt, record, expired))]


def may_go_on(record: Record, now: int, *, may_rerun: bool = False) -> bool:
    """Whether another worker may take this record's leg over, if it is dead."""
    checkpoint = record.checkpoint
    if checkpoint is None:
        return record.answers is not None and (may_rerun or record.resumes)
    if checkpoint.state is None:
        return False
    if checkpoint.ruling:
        return True
    if 0 < checkpoint.until <= now:
        return False
    return may_rerun or (record.resumes and checkpoint.repeatable)


def standing(known: Known, *, goes_on: bool = False) -> str:
    """The record's row in the table."""
    if known is None:
        return "missing"
    if isinstance(known, AssumedRecord):
        return "open"
    if known.record is None:
        return "unreadable"
    phase = known.record.phase
    if phase != "running":
        return f"{phase}, doubtful" if known.doubtful and phase != "ended" else phase
    if known.alive:
        return "running"
    if known.record.handle_in_doubt:  # Its leg got as far as to make a task, and that was its effect.
        return "ended"
    return "dead, may go on" if goes_on and not known.doubtful else "dead"


def _column(attempt: Attempt, record: Record | None, expired: bool) -> str:
    if attempt.token is None:
        return "retry" if record and record.binding == attempt.binding else "other arguments"
    if record and record.spent[-1:] == (attempt.token.ticket,) and record.answered == attempt.answered:
        return "resend"
    if expired:
        return "expired"
    return "answer" if record and record.ticket == attempt.token.ticket else "other token"


class LegResult(Value, frozen=True):
    """How the work of a leg, or of a `once`, came out."""

    reply: Json | None
    effect: Effect
    continuation: Continuation | None = None
    """With it, `reply` is a question. The ledger adds its token."""
    error: Exception | None = None
    """For the caller to raise. A resend gets `reply`."""
    resumable: bool = False
    """Whether it has failed, and its record stays for a retry or the operator to go on from."""
    rejected: bool = False
    """Whether an answer was found wanting."""
    replayed: bool = False
    untouched: bool = False
    """Whether `reply` is that of a handler that knows nothing of flows."""
    is_stuck: bool = False
    """Whether it has failed in a way that needs a person."""


class Close(Enum):
    GIVE_BACK = auto()
    """The record is as before the claim, so the same token or key works again."""
    ABANDON = auto()
    """It is as a crash would leave it."""
    SUSPEND = auto()
    """The same, but the caller hears why."""
    ASK = auto()
    FREE = auto()
    END = auto()


def close(result: LegResult, before: Effect, *, blind: bool) -> tuple[Close, Effect]:
    """What becomes of a claim's record, and what the whole flow may have done. `before` is as the claim found it.

    A `blind` leg was taken over from a handler that may have acted outside its steps.
    """
    effect = Effect.STARTED if before is Effect.STARTED else result.effect
    if result.effect is Effect.NOT_REACHED:
        return Close.GIVE_BACK, before
    if result.reply is None and isinstance(result.error, Refused):
        return Close.ABANDON, effect
    if result.resumable:
        return Close.SUSPEND, effect
    if blind and result.rejected:  # Perhaps by the dead leg's own effect, such as the room that it took.
        return Close.ABANDON, effect
    if result.continuation:
        return Close.ASK, effect
    return Close.FREE if effect is Effect.NONE else Close.END, effect


def may_forget(seen: StoredRecord | None, *, failed: bool) -> bool:
    """Whether an operator may drop the record: only if no request can take its flow on to a good end."""
    row = standing(seen)
    return failed if row == "ended" else row in ("dead", "freed", "freed, doubtful", "open, doubtful")
