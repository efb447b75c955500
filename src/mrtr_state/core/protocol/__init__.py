"""MCP's words and this library's outcomes."""

from .call import (
    ASKING_METHODS,
    CAPABILITIES,
    KEY_ARGUMENT,
    MODERN,
    VERSION,
    Call,
    Handler,
    hint,
    is_modern,
    missing_capabilities,
)
from .errors import (
    CannotAsk,
    Closed,
    Declined,
    DeclineReason,
    InnerRefusal,
    InvalidAnswer,
    InvalidState,
    LegEnded,
    NoEffect,
    NotRun,
    Refused,
)
from .jsontext import SCALARS, Json, Number
from .values import Effect, Value, replace
