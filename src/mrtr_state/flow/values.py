"""Python values into the journal and back, so that every leg sees the same type."""

import contextlib
import copy
import functools
import inspect
import typing
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from ..core.protocol import SCALARS, InvalidAnswer, Json, jsontext
from .journal import FlowError, FlowTypeError

M = TypeVar("M", bound=BaseModel)

_LOSSLESS = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


class Codec:
    def __init__(self, annotation: Any) -> None:
        # A model takes no config from outside; a tuple around it does.
        self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[annotation], config=_LOSSLESS)
        self.masks = "'writeOnly': True" in repr(self._adapter.json_schema())

    def dump(self, value: object) -> str:
        return self._adapter.dump_json((value,), round_trip=True, by_alias=True, warnings=False).decode()

    def load(self, text: str) -> Any:
        return self._adapter.validate_json(text, by_alias=True, by_name=True)[0]


_codec: Callable[[Any], Codec] = functools.lru_cache(maxsize=256)(Codec)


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
        codec = _codec(typing.get_type_hints(only_return, target.__globals__, include_extras=True)["return"])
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
        codec.load(text := codec.dump(value))
    except ValueError:
        raise FlowError(f"{key!r} ran, but its result does not match its return annotation.") from None
    return text


def validated(model: type[M], content: Json, form: Json) -> M:
    try:
        return model.model_validate_json(jsontext.dumps(content))
    except ValidationError as error:
        errors = error.errors(include_input=False)
    # A field that was skipped or left at its default, under a rule that the form could not state.
    failed = {str(each["loc"][0]): each["type"] for each in errors if each["loc"] and each["loc"][0] in content}
    if untouched := {
        name for name, rule in failed.items() if _untouched(content[name], form["properties"][name], rule)
    }:
        return validated(model, {name: value for name, value in content.items() if name not in untouched}, form)
    field = f"{errors[0]['loc'][0]}: " if errors[0]["loc"] else ""
    raise InvalidAnswer(field + errors[0]["msg"].removeprefix("Value error, "))


def _untouched(value: object, field: Json, rule: str) -> bool:
    """The default stands in for such a value. But a validator's no is a no to the default too."""
    default = field.get("default")
    return (
        value == ""
        or (value == [] and not default)
        or (value == default and rule not in ("value_error", "assertion_error"))
    )


def frozen(answer: BaseModel) -> Json:
    """Raises unless `thawed` gives the same answer back."""
    model, plain, typed = type(answer), {}, {}
    with contextlib.suppress(ValueError):
        for name, field in model.model_fields.items():
            value = getattr(answer, name)
            if all(type(each) in SCALARS for each in (value if type(value) is list else [value])):
                plain[name] = copy.copy(value)
            else:
                typed[name] = _codec(field.annotation).dump(value)
        kept = {"plain": plain, "typed": typed, "set": sorted(answer.model_fields_set)}
        if thawed(model, kept) == answer:
            return kept
    raise FlowTypeError(
        f"An answer to {model.__name__} would change when it is stored. Let its validators only check, "
        "and convert values or set private attributes in the handler."
    )


def thawed(model: type[M], kept: Json) -> M:
    """The model as it was judged, without running its validators again."""
    typed = {name: _codec(model.model_fields[name].annotation).load(text) for name, text in kept["typed"].items()}
    return model.model_construct(set(kept["set"]), **copy.deepcopy(kept["plain"]), **typed)
