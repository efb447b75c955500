"""The wire form of each question, and the flat form that a pydantic model or a set of options stands for."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NoReturn, TypeVar

from pydantic import AnyUrl, BaseModel, PydanticUserError

from ..core.protocol import Json
from ..core.validation.answers import ELICIT
from ..core.validation.schemas import branches
from .journal import FlowTypeError

C = TypeVar("C", bound=str)
Options = list[C] | tuple[C, ...] | Mapping[C, str]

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


def link(key: str, message: str, url: object) -> Json:
    url = str(url).strip()
    if not _is_absolute(url):
        raise FlowTypeError(f"{key!r} needs a whole URL, such as https://example.com/pay. It got {url[:200]!r}.")
    return {"method": ELICIT, "params": {"mode": "url", "message": message, "url": url}}


def _is_absolute(url: str) -> bool:
    """To a parser, `localhost:8000/pay` has the scheme localhost, and `https:///pay` has the host pay."""
    try:
        scheme = AnyUrl(url).scheme
    except ValueError:
        return False
    rest = url[len(scheme) :]
    lacks_host = scheme in ("http", "https") and rest.startswith(":///")
    return scheme in ("mailto", "tel", "sms") or (rest.startswith("://") and not lacks_host)


def one_field(message: str, name: str, field: Json) -> Json:
    return form(message, {"type": "object", "properties": {name: field}, "required": [name]})


def choices(options: Options[C], titled: str) -> Json:
    """`titled` is the keyword for options with labels: `oneOf` for one choice, `anyOf` for several."""
    if not isinstance(options, (list, tuple, Mapping)) or not all(isinstance(value, str) for value in options):
        raise FlowTypeError("options must be a list or tuple of strings, or a mapping from each value to its label.")
    if isinstance(options, Mapping):
        return {"type": "string", titled: [{"const": value, "title": str(label)} for value, label in options.items()]}
    return {"type": "string", "enum": list(dict.fromkeys(options))}


def several(options: Options[C], least: int, most: int | None) -> Json:
    if type(least) is not int or least < 0 or not (most is None or (type(most) is int and most >= max(least, 1))):
        raise FlowTypeError("at_least must be 0 or more, and at_most must be 1 or more and no less than at_least.")
    bounds = {name: bound for name, bound in (("minItems", least), ("maxItems", most)) if bound}
    return {"type": "array", "items": choices(options, "anyOf"), **bounds}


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
    # The format date-time needs a time zone, which these refuse.
    local = {info.alias or name for name, info in model.model_fields.items() if "NaiveDatetime" in repr(info)}
    fields = {
        name: _field(f"{model.__name__}.{name}", field, root, local_time=name in local)
        for name, field in whole["properties"].items()
    }
    return {"type": "object", "properties": fields, "required": whole.get("required", [])}


def _field(name: str, field: Json, root: Json, *, local_time: bool) -> Json:
    source, options = _single_type(name, field, root)
    kind = source["type"]
    flat = {"type": kind} | {keyword: source[keyword] for keyword in _KEYWORDS[kind] if keyword in source}
    flat |= {
        keyword: field[keyword] for keyword in ("title", "description", "default") if field.get(keyword) is not None
    }
    if source.get("format") in _FORMATS and not local_time:
        flat["format"] = source["format"]
    elif source.get("format") == "password":
        raise FlowTypeError(f"{name} is a secret, which a form must not ask for. Use flow.visit.")
    if options is not None:
        flat |= choices(options, "oneOf") if kind == "string" else _inexpressible(name)
    if kind == "array":
        items = [branch["items"] for branch in branches(field, root) if "items" in branch]
        item, options = _single_type(name, {"allOf": items}, root)
        flat["items"] = choices(options, "anyOf") if options and item["type"] == "string" else _inexpressible(name)
    if kind == "number" and isinstance(flat.get("default"), str):  # of a Decimal
        flat["default"] = float(flat["default"])
    return flat


def _single_type(name: str, field: object, root: Json) -> tuple[Mapping[str, Any], Options[str] | None]:
    """The branch that says the field's type, and the options that every list of them in the field allows."""
    lists: list[dict[Any, str | None]] = []
    typed: list[Mapping[str, Any]] = []
    listed: set[int] = set()
    for branch in branches(field, root):
        if id(branch) in listed:
            continue
        typed += [branch] if branch.get("type", "null") != "null" else []
        lists += [labels] if (labels := _labels(branch, None)) else []
        for keyword in ("oneOf", "anyOf"):
            members = [member for member in branch.get(keyword, ()) if member.get("type") != "null"]
            if members and all(_labels(member, None) for member in members):
                lists.append({v: label for each in members for v, label in _labels(each, each.get("title")).items()})
                listed.update(map(id, members))
    if sorted(str(branch["type"]) for branch in typed) == ["number", "string"]:  # a Decimal
        typed = [branch for branch in typed if branch["type"] == "number"]
    if lists and not typed:
        typed = [{"type": "string"}]
    if len(typed) != 1 or str(typed[0]["type"]) not in _KEYWORDS:
        _inexpressible(name)
    if not lists:
        return typed[0], None
    values = [value for value in lists[0] if value is not None and all(value in each for each in lists)]
    if not values or not all(isinstance(value, str) for value in values):
        _inexpressible(name)
    labels = {value: label for each in lists for value, label in each.items() if label}
    return typed[0], {value: labels.get(value) or value for value in values} if labels else values


def _labels(schema: Mapping[str, Any], title: str | None) -> dict[Any, str | None]:
    values = [schema["const"]] if "const" in schema else schema.get("enum", ())
    names = schema.get("enumNames") or ([title] if len(values) == 1 else [])
    return {value: names[number] if number < len(names) else None for number, value in enumerate(values)}


def _inexpressible(name: str) -> NoReturn:
    raise FlowTypeError(
        f"A form cannot express {name}. Use text, a number, a boolean, or one or more of a set of strings."
    )
