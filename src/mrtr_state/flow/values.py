"""Python values into the journal and back, so that every leg sees the same type."""

import functools
import inspect
import typing
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from .. import jsontext
from ..errors import InvalidAnswer
from ..jsontext import Json

M = TypeVar("M", bound=BaseModel)

_LOSSLESS = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


class Codec:
    def __init__(self, annotation: Any) -> None:
        # A model takes no config from outside; a tuple around it does.
        self._adapter: TypeAdapter[tuple[Any]] = TypeAdapter(tuple[annotation], config=_LOSSLESS)

    def dump(self, value: object) -> str:
        return self._adapter.dump_json((value,), round_trip=True, by_alias=True, warnings=False).decode()

    def load(self, text: str) -> Any:
        return self._adapter.validate_json(text, by_alias=True, by_name=True)[0]


_codec: Callable[[Any], Codec] = functools.lru_cache(maxsize=256)(Codec)


def result_codec(key: str, fn: Callable[..., Any]) -> Codec:
    while isinstance(fn, functools.partial):
        fn = fn.func
    target = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)
    try:
        # Only the return annotation is resolved: the others may name types that exist for type checkers alone.
        only_return = SimpleNamespace(__annotations__={"return": target.__annotations__["return"]})
        return _codec(typing.get_type_hints(only_return, target.__globals__, include_extras=True)["return"])
    except Exception as error:
        raise TypeError(
            f"The function for {key!r} needs a return annotation that pydantic can store, such as `-> None` or "
            "`-> str`. Wrap a lambda or a built-in in a def that has one."
        ) from error


def validated(model: type[M], content: Json) -> M:
    try:
        return model.model_validate_json(jsontext.dumps(content))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        field = f"{first['loc'][0]}: " if first["loc"] else ""
        raise InvalidAnswer(field + first["msg"].removeprefix("Value error, ")) from None


def frozen(answer: BaseModel) -> Json:
    fields = type(answer).model_fields.items()
    values = {
        name: _codec(field.annotation).dump(value)
        for name, field in fields
        if (value := getattr(answer, name)) is not None
    }
    return {"values": values, "set": sorted(answer.model_fields_set)}


def thawed(model: type[M], kept: Json) -> M:
    """The model as it was judged, without running its validators again."""
    texts = kept["values"]
    values = {
        name: _codec(field.annotation).load(texts[name]) if name in texts else None
        for name, field in model.model_fields.items()
    }
    return model.model_construct(set(kept["set"]), **values)
