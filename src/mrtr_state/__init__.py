"""Sealed, single-use continuations and idempotency keys for MCP servers that ask questions."""

from .adapters import protect
from .core.audit import Event
from .core.policy import Policy
from .core.protocol import Call, Declined, InvalidAnswer, InvalidState, NoEffect, Refused
from .core.tokens import Sealer
from .core.validation.answers import validate_responses
from .flow.decorator import interactive
from .flow.flow import Flow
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
