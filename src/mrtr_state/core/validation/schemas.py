"""Compiled JSON Schemas, and the JSON types that a schema is about."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from ..protocol import Json, jsontext
from .formats import AS_TOOLS_READ

Validators = list[jsonschema_rs.Validator]

_SMALL = 8 << 10
_UNUSABLE = (ValueError, jsonschema_rs.ReferencingError)
_DRAFTS = (jsonschema_rs.Draft202012Validator, jsonschema_rs.Draft7Validator, jsonschema_rs.Draft4Validator)
_SYNTAXES = (jsonschema_rs.FancyRegexOptions(syntax="ecma262"), jsonschema_rs.FancyRegexOptions(syntax="engine"))
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class BadQuestion(ValueError):
    """The server's own question or schema cannot be used. The message holds nothing of it."""


def compiled(schema: Mapping[str, Any], *, as_argument: bool = False) -> Validators:
    """A value must pass one of these. A tool's own validation is more lenient than a form, and so is `as_argument`."""
    text = jsontext.dumps(schema)
    return (_small if len(text) <= _SMALL else _large)(text, as_argument)


def _compile(text: bytes, as_argument: bool) -> Validators:
    # Unless it is offline, the library follows `$ref` to files and hosts. The mask keeps answers out of messages.
    options: Json = {"validate_formats": True, "offline": True, "mask": "the value"}
    schema, found = json.loads(text), []
    if b"Of/" not in text:  # A `$ref` may lead into a list of options.
        _with_enums(schema)
    if not as_argument:
        with contextlib.suppress(*_UNUSABLE):
            found.append(jsonschema_rs.validator_for(schema, **options))
    else:  # Servers seldom say which draft they write, and never whose regular expressions they run.
        for syntax in _SYNTAXES:
            for draft in _DRAFTS:
                with contextlib.suppress(*_UNUSABLE):
                    found.append(draft(schema, formats=AS_TOOLS_READ, pattern_options=syntax, **options))
                    break
    if not found:
        raise BadQuestion("A schema is not valid JSON Schema, or has a $ref to another document.")
    return found


# Together they hold at most 2 MiB of small schemas, and the last few large ones.
_small, _large = lru_cache(maxsize=256)(_compile), lru_cache(maxsize=4)(_compile)


def _with_enums(schema: Any) -> None:
    """Labelled options as one `enum`, which the validator looks up. It would try them one by one."""
    if not isinstance(schema, dict):
        return
    for keyword in ("oneOf", "anyOf"):
        options = schema.get(keyword)
        if isinstance(options, list) and options and "enum" not in schema and all(map(_is_option, options)):
            schema["enum"] = list(dict.fromkeys(option["const"] for option in schema.pop(keyword)))
    for keyword in ("properties", "$defs"):
        for member in schema[keyword].values() if isinstance(schema.get(keyword), dict) else ():
            _with_enums(member)
    for member in (schema.get("items"), *(schema["anyOf"] if isinstance(schema.get("anyOf"), list) else ())):
        _with_enums(member)


def _is_option(schema: object) -> bool:
    return (
        isinstance(schema, dict)
        and "const" in schema
        and all(isinstance(text, str) and (text.isascii() or text.isprintable()) for text in schema.values())
        and schema.keys() <= {"const", "title", "description", "type"}
        and schema.get("type", "string") == "string"
    )


def branches(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and those that it combines or refers to."""
    pending, followed = [schema], set()
    while pending:
        branch = pending.pop()
        if not isinstance(branch, Mapping):
            continue
        yield branch
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending.extend(reversed(branch.get(keyword, ())))
        reference = branch.get("$ref")
        if reference and reference not in followed:
            followed.add(reference)
            pending.append(_resolve(reference, root))


def json_types(schema: object, root: Mapping[str, Any]) -> set[str]:
    """Empty if the schema does not say."""
    types: set[str] = set()
    for branch in branches(schema, root):
        if stated := branch.get("type"):
            types.update([stated] if isinstance(stated, str) else stated)
        else:
            values = [branch["const"]] if "const" in branch else branch.get("enum", ())
            types.update(_TYPES.get(type(value), "null") for value in values)
    return types


def _resolve(reference: str, root: Mapping[str, Any]) -> object:
    node: object = root if reference.startswith("#/") else None
    for part in unquote(reference).split("/")[1:]:
        node = node.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(node, Mapping) else None
    return node
