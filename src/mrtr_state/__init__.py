"""Sealed, single-use continuations and idempotency keys for MCP servers that ask questions."""

from .adapters import protect
from .flow.decorator import interactive
from .flow.flow import Flow
from .guard.audit import Event
from .guard.guard import Guard
from .policy import Policy
from .protocol import Call, Declined, InvalidAnswer, InvalidState, NoEffect, Refused
from .tokens import Sealer
from .validation.answers import validate_responses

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
