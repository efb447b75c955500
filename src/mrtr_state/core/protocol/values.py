"""What the stages of a leg hand on: frozen values, and the one answer to "may it have acted?"."""

from enum import IntEnum
from typing import Any, TypeVar

import msgspec

from .call import Call

T = TypeVar("T", bound=msgspec.Struct | Call)


class Value(msgspec.Struct, frozen=True):
    """A leg makes dozens, and frozen dataclasses are slow to make."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # Its fields may hold state, arguments or answers.


def replace(value: T, /, **changes: Any) -> T:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **changes)
    copy = object.__new__(type(value))
    copy.__dict__.update(value.__dict__, **changes)
    return copy


class Effect(IntEnum):
    """In rising order, so that `max` joins two."""

    NOT_REACHED = 0
    """This request did not get to its handler, by the guard's own knowledge or the server's word."""
    NONE = 1
    """The flow is known to have done nothing."""
    UNKNOWN = 2
    """A handler ran, and the guard cannot see into it. Its own word can make this `NONE`."""
    STARTED = 3
    """A step began, or a worker died while it ran the flow. Nothing takes that back."""
