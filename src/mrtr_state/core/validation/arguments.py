"""The rules of the tool's argument that a form's field stands in for."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ..protocol import Json
from .schemas import BadQuestion, Validators, compiled, json_types

_SECTIONS = ("properties", "$defs", "definitions")


def rules_for(name: str, form: Json, tool: Mapping[str, Any]) -> Validators | None:
    """They judge `{name: value}`. `None` unless the tool has an argument of that name and type."""
    arguments = tool.get("properties")
    if not isinstance(arguments, Mapping) or name not in arguments:
        return None
    with contextlib.suppress(TypeError, AttributeError):  # It is malformed, as compiling it will say.
        if not _same_type(json_types(form["properties"][name], form), json_types(arguments[name], tool)):
            return None
    try:
        return compiled(_alone(name, tool), as_argument=True)
    except BadQuestion as bad:
        raise BadQuestion(f"{bad} It is the tool's input schema: mend it, or set Policy(input_schema=False).") from None


def _same_type(field: set[str], argument: set[str]) -> bool:
    field, argument = ({"number" if name == "integer" else name for name in types} for types in (field, argument))
    return not field or not argument or bool(field & argument - {"null"})


def _alone(name: str, tool: Mapping[str, Any]) -> Json:
    """The one argument and what it refers to, so that nothing odd in another can matter."""
    sections = {section: tool[section] for section in _SECTIONS if isinstance(tool.get(section), Mapping)}
    kept: Json = {section: {} for section in sections}
    pending = [("properties", name)]
    while pending:
        section, member = pending.pop()
        if member not in sections.get(section, ()) or member in kept[section]:
            continue
        kept[section][member] = sections[section][member]
        for reference in _references(sections[section][member]):
            if reference.startswith("#/") and len(parts := unquote(reference).split("/")) > 2:
                pending.append((parts[1], parts[2].replace("~1", "/").replace("~0", "~")))
            else:  # An anchor or an id may be in any definition.
                pending += [(each, other) for each in sections if each != "properties" for other in sections[each]]
                kept |= {"$id": tool["$id"]} if "$id" in tool and not reference.startswith("#") else {}
    return kept


def _references(schema: object) -> Iterator[str]:
    pending = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, Mapping):
            yield from [node["$ref"]] if isinstance(node.get("$ref"), str) else []
            pending.extend(node.values())
        elif isinstance(node, list):
            pending.extend(node)
