"""A value's exact form: JSON that says each part's type, so that reading it back guesses nothing and runs no validator.

It can name only the classes of the value's annotation, and a fixed list of others.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pybase64
from pydantic import AnyHttpUrl, AnyUrl, BaseModel, HttpUrl, TypeAdapter
from pydantic_core import to_jsonable_python

from ..core.protocol import Json

_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_TIMES: dict[str, Any] = {"datetime": datetime, "time": time}
_SIMPLE = (date, timedelta, Decimal, UUID, Path, IPv4Address, IPv6Address, AnyUrl, AnyHttpUrl, HttpUrl)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Unkeepable(ValueError):
    """Its text says which part of a value, and holds nothing of it."""


def classes_in(core_schema: object) -> dict[str, type]:
    """By the name that an exact form has for each. It leaves out the module, which differs with how a server starts."""
    found, pending, seen = dict.fromkeys(_SIMPLE), [core_schema], set()
    for node in pending:
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            pending.extend(node.values() if isinstance(node, dict) else node)
        if isinstance(node, dict) and node.get("type") in ("model", "dataclass", "enum") and "cls" in node:
            found[node["cls"]] = None
    named: dict[str, type] = {}
    for kind in found:
        is_taken = kind.__qualname__ in named
        named[f"{kind.__qualname__} {len(named)}" if is_taken else kind.__qualname__] = kind
    return named


class ExactForm:
    def __init__(self, value: object, classes: Mapping[str, type]) -> None:
        self._names = {kind: name for name, kind in classes.items()}
        self.left_out: list[tuple[type, object]] = []
        """What the tree does not hold, with the type that it belongs to."""
        self.has_foreign_types = False
        """Whether the tree has a plainer type in place of one that it cannot name."""
        self.is_readable = True
        self.tree = self._write(value)

    def _write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind is bytes:
            return ["bytes", pybase64.b64encode_as_string(value)]
        if kind is dict:
            return ["dict", [[self._write(key), self._write(item)] for key, item in value.items()]]
        if kind in _COLLECTIONS.values():
            items = [self._write(item) for item in value]
            return [kind.__name__, items if kind in (list, tuple) else sorted(items, key=repr)]
        if isinstance(value, datetime | time):
            return ["datetime" if isinstance(value, datetime) else "time", value.isoformat(), _zone(value), value.fold]
        if known := next((base for base in kind.__mro__ if base in self._names), None):
            self.left_out += [] if known is kind else [(kind, None)]
            return ["instance", self._names[known], self._contents(value, known)]
        return self._foreign(value)

    def _contents(self, value: Any, kind: type) -> Any:
        if issubclass(kind, Enum):
            return self._write(value.value)
        if issubclass(kind, BaseModel):
            names = [name for name, field in kind.model_fields.items() if not field.exclude]
            excluded = [getattr(value, name, None) for name in kind.model_fields if name not in names]
            self.left_out.append((kind, (excluded, value.__pydantic_private__)))
            fields = {name: getattr(value, name, None) for name in names} | (value.__pydantic_extra__ or {})
        elif dataclasses.is_dataclass(kind):
            fields = _fields(value, kind)
            others = {name: item for name, item in getattr(value, "__dict__", {}).items() if name not in fields}
            self.left_out.append((kind, others))
        else:
            return _adapter(kind).dump_python(value, mode="json")
        return {name: self._write(item) for name, item in fields.items()}

    def _foreign(self, value: Any) -> Any:
        if hasattr(value, "get_secret_value"):
            raise Unkeepable("a pydantic secret, which would be stored as asterisks. Use str")
        self.left_out.append((type(value), None))
        self.has_foreign_types = True
        if isinstance(value, Mapping | BaseModel):
            return self._write(dict(value))
        if dataclasses.is_dataclass(value):
            return self._write(_fields(value, value))
        for plainer in (bytes, *_COLLECTIONS.values()):
            if isinstance(value, plainer) or (plainer is bytes and isinstance(value, bytearray)):
                return self._write(plainer(value))
        if isinstance(value, Iterator):  # To look into it would use it up.
            return self._unwritten(value)
        return self._write(to_jsonable_python(value, fallback=self._unwritten))

    def _unwritten(self, value: object) -> None:
        self.is_readable = False


def _fields(value: object, dataclass: Any) -> Json:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(dataclass)}


def _zone(moment: datetime | time) -> str | None:
    """Its name, unless the offset says it all."""
    zone = moment.tzinfo
    name: str | None = getattr(zone, "key", None) or getattr(zone, "zone", None)  # of zoneinfo, and of pytz
    if zone and not name and zone.utcoffset(None) is None:
        raise Unkeepable("a time zone without a name, which would come back as a fixed offset. Use zoneinfo")
    return name


def read(tree: Any, classes: Mapping[str, type]) -> Any:
    """Raises `ValueError` if the classes have changed since it was written, and it no longer fits them."""
    match tree:
        case ["float", text]:
            return float(text)
        case ["bytes", text]:
            return pybase64.b64decode(text)
        case ["dict", pairs]:
            return {read(key, classes): read(item, classes) for key, item in pairs}
        case [collection, items]:
            return _COLLECTIONS[collection](read(item, classes) for item in items)
        case [kind, text, zone, fold]:
            moment = _TIMES[kind].fromisoformat(text).replace(fold=fold)
            return _in_zone(moment, ZoneInfo(zone)) if zone else moment
        case ["instance", name, contents] if name in classes:
            return _instance(classes[name], contents, classes)
        case list():
            raise ValueError("A stored value is of a class that its annotation no longer has.")
    return tree


def _in_zone(moment: Any, zone: ZoneInfo) -> Any:
    """Of an hour that comes twice, the offset says which."""
    zoned = moment.replace(tzinfo=zone)
    return zoned if zoned.utcoffset() == moment.utcoffset() else zoned.replace(fold=1)


def _instance(kind: Any, contents: Any, classes: Mapping[str, type]) -> Any:
    if kind in _SIMPLE:
        return _adapter(kind).validate_python(contents)
    if issubclass(kind, Enum):
        return kind(read(contents, classes))
    fields = {name: read(item, classes) for name, item in contents.items()}
    if issubclass(kind, BaseModel):
        instance, names = kind.model_construct(**fields), list(kind.model_fields)
    else:
        instance, names = object.__new__(kind), [field.name for field in dataclasses.fields(kind)]
    for name in fields.keys() & names:  # A model's own `model_post_init` may have changed them again.
        object.__setattr__(instance, name, fields[name])
    if not all(hasattr(instance, name) for name in names):
        raise ValueError("A stored value lacks a field of its class.")
    return instance
