"""Python values into the journal and back, so that every leg sees the value that was made.

A value is kept as its annotation's JSON. Where that would come back as another value, its exact form follows on a
second line.
"""

import contextlib
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from ..core.telemetry import log
from . import exact
from .exact import ExactForm, Unkeepable
from .journal import FlowError, FlowTypeError

_LOSSLESS = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")
_NO_JSON = "[]"


class Codec:
    def __init__(self, annotation: Any) -> None:
        # A model takes no config from outside; a tuple around it does.
        self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[annotation], config=_LOSSLESS)
        self._classes = exact.classes_in(self._adapter.core_schema)
        self.masks = "'writeOnly': True" in repr(self._adapter.json_schema())

    def dump(self, value: object) -> str:
        """Raises `ValueError` if it does not match the annotation, or would come back different."""
        made = ExactForm(value, self._classes)
        text, through_json = self._through_json(value)
        if through_json and through_json.tree == made.tree:
            _warn_of_losses(made, through_json)
            return text
        if through_json and through_json.has_foreign_types and made.has_foreign_types:
            changing = type(value).__name__
            raise Unkeepable(
                f"a {changing} that JSON changes, with a part that only JSON can keep. Return plainer data"
            )
        if made.is_readable and self._fits(exact.read(made.tree, self._classes)):
            text = f"{text}\n{json.dumps(made.tree, separators=(',', ':'))}"
            _warn_of_losses(made, ExactForm(self.load(text), self._classes))
            return text
        if through_json is None:
            raise ValueError("It does not match its annotation.")
        _warn("A result of type %s does not match its annotation, and is converted to it.", type(value).__qualname__)
        return text

    def load(self, text: str) -> Any:
        plain, _, exact_form = text.partition("\n")
        if exact_form:
            return exact.read(json.loads(exact_form), self._classes)
        return self._adapter.validate_json(plain, by_alias=True, by_name=True)[0]

    def _through_json(self, value: object) -> tuple[str, ExactForm | None]:
        """Its JSON, and what comes back from that. A validator may raise anything when it meets its own output."""
        text = _NO_JSON
        with contextlib.suppress(Exception):
            text = self._adapter.dump_json((value,), round_trip=True, by_alias=True, warnings=False).decode()
            return text, ExactForm(self.load(text), self._classes)
        return text, None

    def _fits(self, copy: object) -> bool:
        with contextlib.suppress(Exception):
            self._adapter.validate_python((copy,), strict=True)
            return True
        return False


def _warn_of_losses(made: ExactForm, back: ExactForm) -> None:
    for part, returned in itertools.zip_longest(made.left_out, back.left_out):
        with contextlib.suppress(Exception):  # Not everything can be compared.
            if part and part != returned:
                return _warn("A result loses a part of %s, which its annotation does not hold.", part[0].__qualname__)


@functools.lru_cache(maxsize=1024)
def _warn(text: str, name: str) -> None:
    log.warning(text, name)


codec_for: Callable[[Any], Codec] = functools.lru_cache(maxsize=256)(Codec)


stub_codec: ContextVar[Callable[[object], Codec | None]] = ContextVar("mrtr_state.stub_codec")
"""`testing.run` keeps the results of mocks, which have no annotation."""


def result_codec(key: str, fn: Callable[..., Any]) -> Codec:
    if not callable(fn):
        raise FlowTypeError(
            f"{key!r} needs a function, and then its arguments: write `fn, x`, not `fn(x)`. It got the result of a "
            "call, so a sync function has run outside the flow."
        )
    while isinstance(fn, functools.partial):
        fn = fn.func
    if (stubs := stub_codec.get(None)) and (codec := stubs(fn)):
        return codec
    target = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)
    if "return" not in getattr(target, "__annotations__", ()):
        name = getattr(target, "__name__", "")
        if inspect.isfunction(target) and name != "<lambda>":
            fix = f"Add one, such as `def {name}(...) -> None:` or `-> str`."
        else:
            fix = "Wrap a lambda, a class or a built-in in a def that has one, such as `-> None` or `-> str`."
        raise FlowTypeError(f"The function for {key!r} needs a return annotation, by which its result is stored. {fix}")
    try:
        # Only the return annotation is resolved: the others may name types that exist for type checkers alone.
        only_return = SimpleNamespace(__annotations__={"return": target.__annotations__["return"]})
        codec = codec_for(typing.get_type_hints(only_return, target.__globals__, include_extras=True)["return"])
    except Exception as error:
        raise FlowTypeError(
            f"The return annotation of the function for {key!r} must exist at run time, and be a type that pydantic "
            "can store. Return plain data, such as an id, and import its type outside `if TYPE_CHECKING`."
        ) from error
    if codec.masks:
        raise FlowTypeError(
            f"The result of {key!r} has a pydantic secret, which would be stored as asterisks. Use str."
        )
    return codec


def stored(key: str, codec: Codec, value: object) -> str:
    try:
        return codec.dump(value)
    except Unkeepable as cause:
        raise FlowError(f"{key!r} ran, but its result cannot be kept: it has {cause}.") from None
    except (ValueError, TypeError, LookupError, RecursionError):
        raise FlowError(f"{key!r} ran, but its result does not match its return annotation.") from None
