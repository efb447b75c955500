"""How the guard treats one tool, prompt or resource."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .protocol import KEY_ARGUMENT, Call

_LONGEST = 10 * 365 * 86_400


def key_argument(call: Call) -> str | None:
    return call.arguments.get(KEY_ARGUMENT)


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    least = 0 if zero else math.ulp(0)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not least <= value <= _LONGEST:
        raise ValueError(f"{name} must be a positive number of seconds, ten years at most.")


def check_function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function that takes a Call.")


@dataclass(frozen=True, kw_only=True)
class Policy:
    single_use: bool = True
    """False for a read-only handler: its tokens are sealed, reusable until they expire, and have no record."""
    idempotency_key: Callable[[Call], str | None] | None = key_argument
    require_key: bool = False
    retain: float = 86_400
    """Seconds that a keyed flow is remembered after it ends."""
    rerun_after_crash: bool = False
    """True for a handler that is safe to run twice."""
    input_schema: bool = True
    """Hold an answer to the rules of the omitted argument that it stands in for."""
    check: Callable[[Call, dict[str, Any]], Awaitable[None] | None] | None = None
    """Judges answers that passed their schema. Raise `InvalidAnswer` to ask again."""

    def __post_init__(self) -> None:
        check_seconds("retain", self.retain)
        check_function("idempotency_key", self.idempotency_key)
        check_function("check", self.check)
        if not self.single_use and relies_on_keys(self):
            raise ValueError("Idempotency keys need a record. Drop single_use=False, or the policy's key settings.")
        if self.require_key and self.idempotency_key is None:
            raise ValueError("require_key=True would refuse every call. Drop idempotency_key=None.")


def relies_on_keys(policy: Policy) -> bool:
    return policy.require_key or policy.idempotency_key not in (None, key_argument)
