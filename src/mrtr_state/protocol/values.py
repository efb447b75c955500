"""The values that the stages of a leg hand on. A leg makes dozens, and frozen dataclasses are slow to make."""

from typing import Any, TypeVar

import msgspec

from .call import Call

T = TypeVar("T", bound=msgspec.Struct | Call)


class Value(msgspec.Struct, frozen=True):
    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"  # Its fields may hold state, arguments or answers.


def replace(value: T, /, **changes: Any) -> T:
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **changes)
    copy = object.__new__(type(value))
    copy.__dict__.update(value.__dict__, **changes)
    return copy
