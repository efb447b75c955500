"""How the guard treats one tool, prompt or resource."""

import functools
import inspect
import math
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .protocol import KEY_ARGUMENT, Call

_PLACEHOLDERS = ("", "null", "none", "nil", "undefined", "n/a")
T = TypeVar("T")

_PROTECTIONS = {"approve": "False", "confirm": "False", "repeat_window": "0", "require_key": "False", "check": "None"}
"""Each with the value that turns it off."""
_LONGEST = 10 * 365 * 86_400


def key_argument(call: Call) -> str | None:
    name = key_name(call.arguments)
    return None if name is None else call.arguments[name]


def key_name(arguments: Mapping[str, Any]) -> str | None:
    """The argument that holds the idempotency key, in any of its usual spellings."""
    names = [name for name in filter(names_the_key, arguments) if not is_placeholder(arguments[name])]
    return KEY_ARGUMENT if KEY_ARGUMENT in names else min(names, default=None)


def names_the_key(name: object) -> bool:
    return isinstance(name, str) and name.lower() in (KEY_ARGUMENT, "idempotencykey", "idempotency-key")


def is_placeholder(value: object) -> bool:
    """What a model writes for an optional argument that it means to leave out."""
    return value is None or (isinstance(value, str) and value.strip().strip("\"'<>()[]{}").lower() in _PLACEHOLDERS)


def check_seconds(name: str, value: object, *, zero: bool = False) -> None:
    least = 0 if zero else math.ulp(0)
    if isinstance(value, bool) or not isinstance(value, (int, float)) or not least <= value <= _LONGEST:
        raise ValueError(f"{name} must be a positive number of seconds, ten years at most.")


def check_function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function that takes a Call.")


def _noting_keywords(cls: type[T]) -> type[T]:
    """A setting that was turned off can then be told from one that was forgotten."""
    init = cls.__init__

    @functools.wraps(init)
    def noting(self: T, **keywords: Any) -> None:
        init(self, **keywords)
        vars(self)["_keywords"] = frozenset(keywords)

    cls.__init__ = noting  # type: ignore[method-assign, assignment]
    return cls


@_noting_keywords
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
    ignore_arguments: Collection[str] = ()
    """Arguments that a framework makes anew for each try. They are no part of a call's binding."""
    confirm: bool | Callable[[Call], Awaitable[str | bool | None] | str | bool | None] = False
    """Ask before a tool runs. A function returns the question, `True` for the default one, or nothing."""
    repeat_window: float = 0
    """Seconds in which the same call of a tool, with no key, does not run again unasked."""
    relay: bool = False
    """Where the client cannot be asked, let the model carry the answer to `confirm`."""
    approve: bool | Callable[[Call], Awaitable[str | bool | None] | str | bool | None] = False
    """Like `confirm`, but a person decides on the page of `Guard(approvals=...)`."""
    label: Callable[[Call], object] | None = None
    """Up to 200 characters by which the operator can tell a record, such as an order's number."""

    def __post_init__(self) -> None:
        check_seconds("retain", self.retain)
        check_function("idempotency_key", self.idempotency_key)
        check_function("check", self.check)
        check_function("label", self.label)
        if inspect.iscoroutinefunction(self.label):
            raise TypeError("label must be a plain function, and no `async def`.")
        check_seconds("repeat_window", self.repeat_window, zero=True)
        if not (isinstance(self.confirm, bool) or callable(self.confirm)) or not isinstance(self.relay, bool):
            raise TypeError("confirm must be True, False or a function that takes a Call, and relay True or False.")
        if not self.single_use and is_gated(self):
            raise ValueError("confirm and repeat_window need a record. Drop single_use=False.")
        if not (isinstance(self.approve, bool) or callable(self.approve)):
            raise TypeError("approve must be True, False or a function that takes a Call.")
        if not self.single_use and self.approve:
            raise ValueError("approve needs a record. Drop single_use=False.")
        ignored = self.ignore_arguments
        if not (isinstance(ignored, (tuple, list, set, frozenset)) and all(isinstance(name, str) for name in ignored)):
            raise TypeError('ignore_arguments must be a tuple of names, such as ("toolCallId",).')
        object.__setattr__(self, "ignore_arguments", tuple(name.strip() for name in ignored))
        if not self.single_use and relies_on_keys(self):
            raise ValueError("Idempotency keys need a record. Drop single_use=False, or the policy's key settings.")
        if self.require_key and self.idempotency_key is None:
            raise ValueError("require_key=True would refuse every call. Drop idempotency_key=None.")


def forgotten(own: Policy, default: Policy) -> dict[str, str]:
    """The protections of `default` that `own` does not mention, each with the value that would turn it off."""
    stated = vars(own).get("_keywords", ())
    return {name: off for name, off in _PROTECTIONS.items() if getattr(default, name) and name not in stated}


def relies_on_keys(policy: Policy) -> bool:
    return policy.require_key or policy.idempotency_key not in (None, key_argument)


def is_gated(policy: Policy) -> bool:
    return bool(policy.confirm or policy.repeat_window)
