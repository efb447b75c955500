"""Compiled JSON Schemas, and the JSON types that a schema is about."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from ..protocol import jsontext

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


class BadQuestion(ValueError):
    """The server's own question or schema cannot be used. The message holds nothing of it."""


def compiled(schema: Mapping[str, Any]) -> jsonschema_rs.Validator:
    return _compile(jsontext.dumps(schema))


@lru_cache(maxsize=256)
def _compile(text: bytes) -> jsonschema_rs.Validator:
    try:
        # Unless it is offline, the library follows `$ref` to files and hosts. The mask keeps answers out of messages.
        return jsonschema_rs.validator_for(text.decode(), validate_formats=True, offline=True, mask="the value")
    except (ValueError, jsonschema_rs.ReferencingError):
        raise BadQuestion("A schema is not valid JSON Schema, or has a $ref to another document.") from None


def branches(schema: object, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and those that it combines or refers to."""
    pending, followed = [schema], set()
    while pending:
        branch = pending.pop()
        if not isinstance(branch, Mapping):
            continue
        yield branch
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending.extend(branch.get(keyword, ()))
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
