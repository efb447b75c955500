"""The wire form of each question, and the flat form that a pydantic model or a set of options stands for."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn

from pydantic import BaseModel, PydanticUserError

from ..protocol import Json
from ..validation.answers import ELICIT
from ..validation.schemas import branches
from .journal import FlowTypeError

Options = list[str] | tuple[str, ...] | Mapping[str, str]

_FORMATS = ("email", "uri", "date", "date-time")
_KEYWORDS = {
    "string": ("minLength", "maxLength"),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "boolean": (),
    "array": ("minItems", "maxItems"),
}


def form(message: str, schema: Json) -> Json:
    return {"method": ELICIT, "params": {"mode": "form", "message": message, "requestedSchema": schema}}


def link(message: str, url: str) -> Json:
    return {"method": ELICIT, "params": {"mode": "url", "message": message, "url": url}}


def one_field(message: str, name: str, field: Json) -> Json:
    return form(message, {"type": "object", "properties": {name: field}, "required": [name]})


def choices(options: Options, titled: str) -> Json:
    """`titled` is the keyword for options with labels: `oneOf` for one choice, `anyOf` for several."""
    if not isinstance(options, (list, tuple, Mapping)) or not all(isinstance(value, str) for value in options):
        raise FlowTypeError("options must be a list or tuple of strings, or a mapping from each value to its label.")
    if isinstance(options, Mapping):
        return {"type": "string", titled: [{"const": value, "title": str(label)} for value, label in options.items()]}
    return {"type": "string", "enum": list(dict.fromkeys(options))}


@lru_cache(maxsize=256)
def schema_of(model: type[BaseModel]) -> Json:
    """Only what the protocol's forms know. The model's other rules are applied to the answer."""
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise FlowTypeError("flow.ask needs a pydantic model class. For one value, use a model with one field.")
    try:
        root = model.model_json_schema()
    except PydanticUserError as error:
        raise FlowTypeError(
            f"The fields of {model.__name__} ({', '.join(model.model_fields)}) make no form."
        ) from error
    whole = {key: value for branch in branches(root, root) for key, value in branch.items()}
    if "properties" not in whole:
        raise FlowTypeError(f"{model.__name__} has no named fields, so it makes no form.")
    fields = {name: _field(f"{model.__name__}.{name}", field, root) for name, field in whole["properties"].items()}
    return {"type": "object", "properties": fields, "required": whole.get("required", [])}


def _field(name: str, field: Json, root: Json) -> Json:
    source = _single_type(name, field, root)
    kind = source["type"]
    flat = {"type": kind} | {keyword: source[keyword] for keyword in _KEYWORDS[kind] if keyword in source}
    flat |= {
        keyword: field[keyword] for keyword in ("title", "description", "default") if field.get(keyword) is not None
    }
    if source.get("format") in _FORMATS:
        flat["format"] = source["format"]
    elif source.get("format") == "password":
        raise FlowTypeError(f"{name} is a secret, which a form must not ask for. Use flow.visit.")
    if values := _values(source):
        flat["enum"] = values if kind == "string" else _inexpressible(name)
    if kind == "array":
        item = _single_type(name, source.get("items"), root)
        values = _values(item) if item["type"] == "string" else []
        flat["items"] = {"type": "string", "enum": values or _inexpressible(name)}
    if kind == "number" and isinstance(flat.get("default"), str):  # of a Decimal
        flat["default"] = float(flat["default"])
    return flat


def _single_type(name: str, field: object, root: Json) -> Mapping[str, Any]:
    typed = [branch for branch in branches(field, root) if branch.get("type", "null") != "null"]
    if sorted(str(branch["type"]) for branch in typed) == ["number", "string"]:  # a Decimal
        typed = [branch for branch in typed if branch["type"] == "number"]
    return typed[0] if len(typed) == 1 and str(typed[0]["type"]) in _KEYWORDS else _inexpressible(name)


def _values(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def _inexpressible(name: str) -> NoReturn:
    raise FlowTypeError(
        f"A form cannot express {name}. Use text, a number, a boolean, or one or more of a set of strings."
    )
