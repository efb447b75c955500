"""Sealed, single-use continuations and idempotency keys for MCP servers that ask questions."""

from importlib import import_module
from typing import TYPE_CHECKING

from .adapters import protect
from .core.audit import Event
from .core.policy import Policy
from .core.protocol import Call, Declined, InvalidAnswer, InvalidState, NoEffect, Refused
from .core.tokens import Sealer
from .core.validation.answers import validate_responses
from .guard import Guard

__all__ = [
    "Call",
    "Declined",
    "Event",
    "Flow",
    "Guard",
    "InvalidAnswer",
    "InvalidState",
    "NoEffect",
    "Policy",
    "Refused",
    "Sealer",
    "interactive",
    "protect",
    "validate_responses",
]

if TYPE_CHECKING:
    from .flow.decorator import interactive
    from .flow.flow import Flow
else:
    _ON_FIRST_USE = {"Flow": ".flow.flow", "interactive": ".flow.decorator"}  # `wrap` starts without them.

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_ON_FIRST_USE[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_ON_FIRST_USE]
