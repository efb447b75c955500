"""A tool's `NoEffect`, caught before its framework makes an error of it that says nothing."""

import functools
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

from ...core.handler import running_leg
from ...core.protocol import NoEffect

_is_inside: ContextVar[object] = ContextVar("mrtr_state.is_inside_a_tool", default=None)


def noticing(call_tool: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
    """Around a server's `call_tool`. What another tool raises says nothing of the one that called it."""

    @functools.wraps(call_tool)
    async def call(*args: Any, **kwargs: Any) -> Any:
        leg = running_leg()
        if leg is None or kwargs.get("run_middleware") is False:  # FastMCP comes here again after its middleware.
            return await call_tool(*args, **kwargs)
        is_inner = _is_inside.get() is leg
        reset = _is_inside.set(leg)
        try:
            return await call_tool(*args, **kwargs)
        except Exception as error:
            if isinstance(error.__cause__, NoEffect) and _is_the_frameworks(error):
                error.__cause__.inner |= is_inner
                leg.raised = None if is_inner else error.__cause__
            raise
        finally:
            _is_inside.reset(reset)

    return call


def _is_the_frameworks(error: Exception) -> bool:
    """A tool that raises an error of its own from a `NoEffect` has not said that it did nothing."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(("mcp.", "fastmcp."))
