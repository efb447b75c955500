"""The content of an accepted form, held to its schema and to the arguments that it stands in for."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jsonschema_rs

from ..protocol import InvalidAnswer, Json, jsontext
from .arguments import rules_for
from .schemas import Validators, branches, compiled, json_types

_ZONED = {"properties": {"at": {"format": "date-time"}}}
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
    omitted = [name for name in values if name not in given] if input_schema else []
    rules = {name: rule for name in omitted if (rule := rules_for(name, schema, input_schema or {}))}
    # Clients send null, "" or [] for a field that the user skipped. It is absent, unless the field takes that value.
    if blanks := {name: value for name, value in values.items() if value in (None, "", [])}:
        (lax,) = compiled({keyword: rule for keyword, rule in schema.items() if keyword != "required"})
        refused = {str(error.instance_path[0]) for error in lax.iter_errors(blanks) if error.instance_path}
        for name, value in blanks.items():
            if value == [] and isinstance(fields[name], Mapping) and fields[name].get("default"):
                continue  # Whoever unticks every option does not mean the default.
            if name in refused or (name in rules and not _passes(rules[name], {name: value})):
                del values[name]

    if not _passes(compiled(schema), values):
        _check(compiled(lenient := _trusting_defaults(schema, values)), values, lenient)
    for name in values:
        if name in rules:
            _check(rules[name], {name: values[name]}, input_schema)
    return values


def _passes(validators: Validators, values: Json) -> bool:
    return any(validator.is_valid(values) for validator in validators)


def _check(validators: Validators, values: Json, schema: object) -> None:
    if _passes(validators, values):
        return
    reason = _UNEXPLAINED
    # An error holds a copy of the value for each branch that it failed.
    if len(jsontext.dumps(values)) * len(jsontext.dumps(schema)) <= _EXPLAINED:
        reason = _explain(next(validators[0].iter_errors(values)))
    raise InvalidAnswer(reason)


def _trusting_defaults(schema: Json, values: Json) -> Json:
    """A form does not refuse what it offered: its default, or another local time where the default is one."""
    fields = dict(schema.get("properties", {}))
    for name, value in values.items():
        if not isinstance(field := fields[name], Mapping) or "default" not in field:
            continue
        if jsontext.dumps(field["default"]) == jsontext.dumps(value):
            fields[name] = {}
        elif field.get("format") == "date-time" and _is_local_time(field["default"]) and _is_local_time(value):
            fields[name] = {keyword: rule for keyword, rule in field.items() if keyword != "format"}
    return {**schema, "properties": fields}


def _is_local_time(value: object) -> bool:
    return isinstance(value, str) and _passes(compiled(_ZONED), {"at": f"{value}Z"})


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


def _explain(error: jsonschema_rs.ValidationError) -> str:
    field = f"{error.instance_path[0]}: " if error.instance_path else ""
    causes = [cause for branch in getattr(error.kind, "context", ()) for cause in branch]
    first = causes[0] if causes else error
    if first.schema_path[-1:] in (["enum"], ["const"]):
        return f"{field}the value is not one of the options."
    return f"{field}{first.message[:200]}."
