"""The content of an accepted form, held to its schema and to the arguments that it stands in for."""

import math
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import quote

import jsonschema_rs

from ..protocol import InvalidAnswer, Json, jsontext
from .schemas import BadQuestion, branches, compiled, json_types

_TOOL = "urn:mrtr-state:tool"
_EXPLAINED = 1 << 26  # bytes of answer times bytes of schema
_UNEXPLAINED = "The answer does not fit the form."


def clean_form(schema: Json, content: object, input_schema: Mapping[str, Any] | None, given: Collection[str]) -> Json:
    """`given` names the arguments that the call did pass."""
    if content is None:
        content = {}
    if not isinstance(content, Mapping):
        raise InvalidAnswer("The content must be an object.")
    fields = schema.get("properties", {})
    values = {name: _value(name, content[name], field, schema) for name, field in fields.items() if name in content}
    omitted = [name for name in values if name not in given]
    schemas = [schema, *_argument_rules(schema, omitted, input_schema or {})]
    validators = list(map(compiled, schemas))

    # Clients send null or "" for a field that the user skipped. It is absent, unless the field takes that value.
    for name in [name for name, value in values.items() if value is None or value == ""]:
        if any(error.instance_path for each in validators for error in each.iter_errors({name: values[name]})):
            del values[name]

    for validator in validators:
        if not validator.is_valid(values):
            # An error holds a copy of the value for each branch that it failed.
            affordable = len(jsontext.dumps(values)) * len(jsontext.dumps(schemas)) <= _EXPLAINED
            raise InvalidAnswer(_explain(next(validator.iter_errors(values))) if affordable else _UNEXPLAINED)
    return values


def _value(name: str, value: object, field: object, schema: Json) -> object:
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and "integer" in json_types(field, schema) else float(value)
    if value is None or isinstance(value, int) or _is_text(value):
        return value
    if isinstance(value, list) and all(map(_is_text, value)):
        items = field.get("items") if isinstance(field, Mapping) else None
        is_choice = any("enum" in branch or "const" in branch for branch in branches(items, schema))
        return list(dict.fromkeys(value)) if is_choice else value  # An option cannot be ticked twice.
    raise InvalidAnswer(f"{name}: a form holds only valid text, finite numbers, booleans and lists of text.")


def _is_text(value: object) -> bool:
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeEncodeError:
        return False


def _same_type(field: set[str], argument: set[str]) -> bool:
    field, argument = ({"number" if name == "integer" else name for name in types} for types in (field, argument))
    return not field or not argument or bool(field & argument - {"null"})


def _argument_rules(form: Json, omitted: list[str], tool: Mapping[str, Any]) -> list[Json]:
    """A schema for the fields that stand in for arguments, if there are any."""
    arguments = tool.get("properties")
    if not isinstance(arguments, Mapping) or not (names := [name for name in omitted if name in arguments]):
        return []
    try:
        compiled(tool)
    except BadQuestion as bad:
        raise BadQuestion(f"{bad} It is the tool's input schema: mend it, or set Policy(input_schema=False).") from None
    pointers = {
        name: {"$ref": f"{_TOOL}#/properties/{_pointer(name)}"}
        for name in names
        if _same_type(json_types(form["properties"][name], form), json_types(arguments[name], tool))
    }
    return [{"properties": pointers, "$defs": {"tool": {**tool, "$id": _TOOL}}}]  # whole, so that its `$ref`s hold


def _pointer(name: str) -> str:
    return quote(name.replace("~", "~0").replace("/", "~1"))


def _explain(error: jsonschema_rs.ValidationError) -> str:
    field = f"{error.instance_path[0]}: " if error.instance_path else ""
    causes = [cause for branch in getattr(error.kind, "context", ()) for cause in branch]
    if causes and all(cause.schema_path[-1] == "const" for cause in causes):
        return f"{field}the value is not one of the options."
    return f"{field}{(causes[0] if causes else error).message[:200]}."
