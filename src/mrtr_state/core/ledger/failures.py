"""What becomes of a flow whose handler has raised. What its steps did decides that, and not the exception."""

from enum import Enum, auto

from ..protocol import Value


class Failure(Value, frozen=True, kw_only=True):
    """What is known when the handler raises."""

    has_acted: bool = False
    """Whether any step may have, in any leg."""
    is_refusal: bool = False
    """Whether the cause is a no, a refusal, or a step that had no effect."""
    sent_nothing: bool = False
    """Whether the cause is a database that could not be reached, and no step has run in this leg."""
    stopped_short: bool = False
    """Whether the leg took another over, and raised before it had replayed that one's steps."""
    is_in_doubt: bool = False
    """Whether a step has begun, and nobody knows if it acted."""
    may_try_again: bool = False
    """Whether the last step is safe to repeat, failed for a reason that may pass, and the flow can resume."""
    queue_will_retry: bool = False
    undos_are_due: bool = False


class Fate(Enum):
    GIVE_BACK = auto()
    """The same token or key works again."""
    FREE = auto()
    """It ends, and its key can run anew."""
    STAY = auto()
    """It stays as it was, unfinished."""
    RETRY = auto()
    """It stays, and the same call goes on with it."""
    END_IN_DOUBT = auto()
    UNDO = auto()
    END = auto()


def fate(failure: Failure) -> Fate:
    """The first row that fits."""
    is_clear = not (failure.stopped_short or failure.is_in_doubt or failure.undos_are_due)
    # fmt: off
    rows = (
        (failure.sent_nothing and is_clear,              Fate.GIVE_BACK),
        (failure.is_refusal and not failure.has_acted,   Fate.FREE),
        (failure.stopped_short,                          Fate.STAY),
        (failure.queue_will_retry,                       Fate.RETRY),
        (failure.is_in_doubt and failure.may_try_again,  Fate.RETRY),
        (failure.is_in_doubt,                            Fate.END_IN_DOUBT),
        (failure.undos_are_due,                          Fate.UNDO),
        (failure.may_try_again,                          Fate.RETRY),
    )
    # fmt: on
    return next((verdict for fits, verdict in rows if fits), Fate.END)
