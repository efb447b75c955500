"""A tool's schema with the flags of its compiled patterns, which pydantic leaves out."""

import inspect
import re
import typing
from collections.abc import Callable
from functools import lru_cache
from typing import Any

_FLAGS = {re.IGNORECASE: "i", re.MULTILINE: "m", re.DOTALL: "s", re.VERBOSE: "x"}


def with_flags(schema: Any, fn: Callable[..., Any] | None) -> Any:
    try:
        flagged = _flagged(fn) if fn else None
    except (TypeError, ValueError, NameError):  # It has no signature that can be read.
        return schema
    return _replaced(schema, flagged) if flagged else schema


@lru_cache(maxsize=1024)
def _flagged(fn: Callable[..., Any]) -> dict[str, str]:
    parameters = inspect.signature(fn, eval_str=True).parameters.values()
    pending, found = [part for each in parameters for part in (each.annotation, each.default)], {}
    while pending:
        node = pending.pop()
        metadata = getattr(node, "metadata", None)
        pending += [*typing.get_args(node), *(metadata if isinstance(metadata, list) else ())]
        if isinstance(pattern := getattr(node, "pattern", None), re.Pattern) and (
            flags := "".join(letter for flag, letter in _FLAGS.items() if pattern.flags & flag)
        ):
            found[pattern.pattern] = f"(?{flags}){pattern.pattern}"
    return found


def _replaced(node: Any, flagged: dict[str, str], name: str = "") -> Any:
    if isinstance(node, dict):
        return {key: _replaced(value, flagged, key) for key, value in node.items()}
    if isinstance(node, list):
        return [_replaced(item, flagged) for item in node]
    return flagged.get(node, node) if name == "pattern" else node
