"""MCP's words and this library's outcomes."""

from .call import (
    ASKING_METHODS,
    CAPABILITIES,
    KEY_ARGUMENT,
    MODERN,
    OLDER_TASK_METHODS,
    TASK_METHODS,
    VERSION,
    Call,
    Handler,
    hint,
    is_modern,
)
from .effect import Effect
from .errors import (
    CannotAsk,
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
from .values import Value, replace
