"""Python values into the journal and back, so that every leg sees the value that was made.

A value is kept as its annotation's JSON. Where that would come back as another value, its exact form follows on a
second line.
"""

import contextlib
import copy
import functools
import inspect
import itertools
import json
import typing
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import SimpleNamespace, UnionType
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter

from ..core.telemetry import log
from . import exact
from .exact import ExactForm, Unkeepable
from .journal import FlowError, FlowTypeError

_LOSSLESS = ConfigDict(
    ser_json_bytes="base64",
    val_json_bytes="base64",
    ser_json_inf_nan="constants",
    revalidate_instances="always",  # It reaches only plain dataclasses, whose fields nothing has checked.
)
_NO_JSON = "[]"


class Codec:
    def __init__(self, annotation: Any) -> None:
        # A model takes no config from outside; a tuple around it does.
        self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[annotation], config=_LOSSLESS)
        self._classes = exact.classes_in(self._adapter.core_schema)
        is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
        self._members = typing.get_args(annotation) if is_union else (annotation,)
        self.masks = "'writeOnly': True" in repr(self._adapter.json_schema())

    def dump(self, value: object) -> str:
        """Raises `ValueError` if it does not match the annotation, or would come back different."""
        if isinstance(value, Iterator):
            value = list(value)
        made = self._form(value)
        text, back = self._through_json(value)
        if not (_is_kept(made, back) or self._fits(value, made)):
            value = self._converted(value, made, text)
            made = self._form(value)
        if back and _is_kept(made, back):
            _warn_of_losses(made, back)
            return text
        if made.opaque or (made.foreign and back and back.foreign):
            raise _unkeepable(made)
        return self._with_exact_form(text, value, made)

    def load(self, text: str) -> Any:
        plain, _, exact_form = text.partition("\n")
        if exact_form:
            return exact.read(json.loads(exact_form), self._classes)
        return self.parse(plain)

    def parse(self, plain: str) -> Any:
        """From JSON, in a list of one, and through the annotation's validators."""
        return self._adapter.validate_json(plain, by_alias=True, by_name=True)[0]

    def _form(self, value: object) -> ExactForm:
        return ExactForm(value, self._classes)

    def _through_json(self, value: object) -> tuple[str, ExactForm | None]:
        """Its JSON, and what comes back from that. A validator may raise anything when it meets its own output."""
        text = _NO_JSON
        with contextlib.suppress(Exception):
            text = self._adapter.dump_json((value,), round_trip=True, by_alias=True, warnings=False).decode()
            return text, self._form(self.parse(text))
        return text, None

    def _with_exact_form(self, text: str, value: object, made: ExactForm) -> str:
        text = f"{text}\n{ExactForm(value, self._classes, in_full=True).text}"
        back = self._form(self.load(text))
        if back.text != made.text:
            raise Unkeepable(f"a part that would come back different, in a {type(value).__qualname__}")
        _warn_of_losses(made, back)
        return text

    def _validated(self, value: object, *, strict: bool | None = None) -> object:
        """A copy, since a validator may change what it is given."""
        return self._adapter.validate_python((copy.deepcopy(value),), strict=strict, by_alias=True, by_name=True)[0]

    def _fits(self, value: object, made: ExactForm) -> bool:
        """Even strict validation makes a model of a dict and a float of a `Decimal`, so instances are counted."""
        if isinstance(value, BaseModel) and type(value) in self._members:
            return True  # Its validators might refuse their own output.
        with contextlib.suppress(Exception):
            return self._form(self._validated(value, strict=True)).instances == made.instances
        return False

    def _converted(self, value: object, made: ExactForm, text: str) -> object:
        """It stays as it is if that would change a model in it, whose validators have had their turn."""
        name = type(value).__qualname__
        ways: list[Callable[[], object]] = [lambda: self.parse(text)]
        if not made.opaque:  # An iterator in it is used up by now.
            ways.insert(0, lambda: self._validated(value))
        for convert in ways:
            with contextlib.suppress(Exception):
                converted = convert()
                if not set(map(repr, made.built)) <= set(map(repr, self._form(converted).built)):
                    return value
                _warn("A result of type %s does not match its annotation, and is converted to it.", name)
                return converted
        raise _unkeepable(made) if made.opaque else ValueError("It does not match its annotation.")


def _unkeepable(made: ExactForm) -> Unkeepable:
    name = (type(made.opaque[0]) if made.opaque else made.foreign[0]).__qualname__
    return Unkeepable(f"a part of type {name}, and would not come back from JSON as it is. Return plainer data")


def _is_kept(made: ExactForm, back: ExactForm | None) -> bool:
    """Whether JSON is enough. Where an exact form would lose a part, an equal value will do."""
    if back is None:
        return False
    if made.foreign and back.foreign:
        return made.tree == back.tree and _are_among(made.opaque, back.opaque)
    return made.text == back.text and (made.unset == back.unset or bool(made.left_out))


def _are_among(parts: list[object], others: list[object]) -> bool:
    """A set may have changed their order."""
    comparable = (part for part in parts if type(part).__eq__ is not object.__eq__)
    with contextlib.suppress(Exception):  # Not everything can be compared.
        return parts == others or all(part in others for part in comparable)
    return True


def _warn_of_losses(made: ExactForm, back: ExactForm) -> None:
    for part, returned in itertools.zip_longest(made.left_out, back.left_out):
        with contextlib.suppress(Exception):  # Not everything can be compared.
            if part and part != returned:
                return _warn("A result loses a part of %s, which its annotation does not hold.", part[0].__qualname__)


@functools.lru_cache(maxsize=1024)
def _warn(text: str, name: str) -> None:
    log.warning(text, name)


def codec_for(annotation: Any) -> Codec:
    """`A | B` equals `B | A`, yet they read the same JSON as different values. Their texts tell them apart."""
    return _codec(annotation, repr(annotation))


@functools.lru_cache(maxsize=256)
def _codec(annotation: Any, text: str) -> Codec:
    return Codec(annotation)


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
    except RecursionError:
        raise FlowError(f"{key!r} ran, but its result cannot be kept: it holds itself, or is too deep.") from None
    except Exception:  # A validator may raise anything, and with the value in its text.
        raise FlowError(f"{key!r} ran, but its result does not match its return annotation.") from None
