"""A value's exact form: JSON that says each part's type, so that reading it back guesses nothing and runs no validator.

It can name only the classes of the value's annotation, and a fixed list of others.
"""

import contextlib
import copy
import dataclasses
import ipaddress
import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pybase64
from pydantic import AnyHttpUrl, AnyUrl, BaseModel, HttpUrl
from pydantic.fields import FieldInfo
from pydantic_core import to_json

from ..core.protocol import Json

_BYTES: dict[str, Any] = {kind.__name__: kind for kind in (bytes, bytearray)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_PLAINER: tuple[Any, ...] = (*_BYTES.values(), *_COLLECTIONS.values(), deque, int, float)
_TIMES: dict[str, Any] = {"datetime": datetime, "time": time}
_OF_TIME = (datetime, time, timedelta)
_FROM_TEXT: dict[type, Callable[[str], object]] = {
    kind: kind
    for kind in (
        *(Decimal, Fraction, complex, UUID, type(Path()), PurePosixPath, PureWindowsPath, AnyUrl, AnyHttpUrl, HttpUrl),
        *(ipaddress.IPv4Address, ipaddress.IPv4Interface, ipaddress.IPv4Network),
        *(ipaddress.IPv6Address, ipaddress.IPv6Interface, ipaddress.IPv6Network),
    )
} | {date: date.fromisoformat}


class Unkeepable(ValueError):
    """Its text says which part of a value, and holds nothing of it."""


def classes_in(core_schema: object) -> dict[str, type]:
    """By the name that an exact form has for each. It leaves out the module, which differs with how a server starts."""
    found, pending, seen = dict.fromkeys(_FROM_TEXT), [core_schema], set()
    for node in pending:
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            pending.extend(node.values() if isinstance(node, dict) else node)
        kind = type(node) if isinstance(node, Enum) else node  # A `Literal` has members, and not their class.
        if isinstance(kind, type) and _has_parts(kind):
            found[kind] = None
    named: dict[str, type] = {}
    for kind in found:
        name = kind.__qualname__
        while name in named:
            name += "'"
        named[name] = kind
    return named


def _has_parts(kind: type) -> bool:
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_make")
    return is_named_tuple or issubclass(kind, BaseModel | Enum) or dataclasses.is_dataclass(kind)


class _Pairs(list[Any]):
    """Those of a mapping, whose order does not make it another."""

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Pairs) and sorted(self, key=repr) == sorted(other, key=repr)


class ExactForm:
    def __init__(self, value: object, classes: Mapping[str, type], *, in_full: bool = False) -> None:
        """`in_full` adds what is no field, and which no validator will make again when the tree is read."""
        self._names = {kind: name for name, kind in classes.items()}
        self._in_full = in_full
        self.left_out: list[tuple[type, object]] = []
        """What the tree does not hold, with the type that it belongs to."""
        self.foreign: list[type] = []
        """The types that it cannot name. The tree has plainer ones in their place."""
        self.opaque: list[object] = []
        """The parts that have no plainer type. With one of them, the tree cannot be read."""
        self.instances = 0
        """How many of its parts are more than JSON's values, bytes and collections."""
        self.built: list[Any] = []
        """The trees of the parts whose class has run code on their fields."""
        self.unset: list[list[str]] = []
        """For each model, the fields that were left at their defaults."""
        self.tree = self._write(value)

    @property
    def text(self) -> str:
        """Unlike trees, texts tell 1 from 1.0 and from True."""
        return json.dumps(self.tree, separators=(",", ":"))

    def _write(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (str, int, bool):
            return value
        if kind is float:
            return value if math.isfinite(value) else ["float", repr(value)]
        if kind in _BYTES.values():
            return [kind.__name__, pybase64.b64encode_as_string(value)]
        if kind in _MAPPINGS.values():
            return [kind.__name__, _Pairs([self._write(key), self._write(item)] for key, item in value.items())]
        if kind in _COLLECTIONS.values():
            items = [self._write(item) for item in value]
            return [kind.__name__, items if kind in (list, tuple) else sorted(items, key=repr)]
        if kind is deque:
            return ["deque", [self._write(item) for item in value], value.maxlen]
        known = next((base for base in kind.__mro__ if base in self._names or base in _OF_TIME), None)
        if known is None:
            return self._foreign(value)
        if known is not kind:
            self.left_out.append((kind, None))
        self.instances += 1
        return self._instance(value, known)

    def _instance(self, value: Any, kind: Any) -> Any:
        if kind is timedelta:
            return ["timedelta", [value.days, value.seconds, value.microseconds]]
        if kind in (datetime, time):
            zone = _zone(value)
            return [kind.__name__, kind.isoformat(value), zone, 0 if zone else value.fold]
        name = self._names[kind]
        if kind in _FROM_TEXT:
            return ["instance", name, str(value)]
        if issubclass(kind, Enum):
            return ["instance", name, self._write(value.value)]
        if issubclass(kind, tuple):
            return ["instance", name, self._write(list(value))]
        is_model = issubclass(kind, BaseModel)
        tree = ["instance", name, self._model(value, kind) if is_model else self._dataclass(value, kind)]
        if hasattr(kind, "__pydantic_validator__") or hasattr(kind, "__post_init__"):
            self.built.append(tree)
        return tree

    def _model(self, value: Any, kind: type[BaseModel]) -> Json:
        fields = {name: getattr(value, name, None) for name in kind.model_fields}
        excluded = [fields.pop(name) for name in _excluded(kind)]
        unset = [name for name in fields if name not in value.model_fields_set]
        if kind.model_config.get("extra") == "allow":
            fields |= value.__pydantic_extra__ or {}
        private = value.__pydantic_private__ or {}
        if excluded or private:
            self.left_out.append((kind, (excluded, private)))
        self.unset.append(unset)
        declared = {name: item for name, item in private.items() if name in kind.__private_attributes__}
        return self._contents(fields, declared, unset)

    def _dataclass(self, value: Any, kind: type) -> Json:
        fields = _fields(value, kind)
        attributes = getattr(value, "__dict__", {})
        others = {name: item for name, item in attributes.items() if name not in fields and not name.startswith("__")}
        excluded = [others.pop(name, None) for name in _excluded(kind)]
        if excluded or others:
            self.left_out.append((kind, (excluded, others)))
        return self._contents(fields, others if type(value) is kind else {}, [])

    def _contents(self, fields: Json, others: Json, unset: list[str]) -> Json:
        contents: Json = {"fields": {name: self._write(item) for name, item in fields.items()}}
        if self._in_full and unset:
            contents["unset"] = unset
        if self._in_full and others:
            contents["others"] = _plain_ones(others)
        return contents

    def _foreign(self, value: Any) -> Any:
        if hasattr(value, "get_secret_value"):
            raise Unkeepable("a pydantic secret, which would be stored as asterisks. Use str")
        self.left_out.append((type(value), None))
        self.foreign.append(type(value))
        if isinstance(value, BaseModel):
            return self._write(value.model_dump(by_alias=True, round_trip=True, warnings=False))
        if isinstance(value, Mapping):
            return self._write(dict(value))
        if dataclasses.is_dataclass(value):
            return self._write(_fields(value, value))
        if isinstance(value, Enum):
            return self._write(value.value)
        for plainer in _PLAINER:
            if isinstance(value, plainer):
                return self._write(plainer(value))
        if not isinstance(value, Iterator):  # To look into one would use it up.
            with contextlib.suppress(ValueError):
                return self._write(json.loads(to_json(value)))
        self.opaque.append(value)
        return ["opaque"]


def _plain_ones(attributes: Json) -> Json:
    """The trees of those that need no class of the annotation. Others may be anything, such as a connection."""
    trees = {}
    for name, item in attributes.items():
        with contextlib.suppress(Unkeepable, RecursionError):
            form = ExactForm(item, classes_in(None))
            if not form.left_out:
                trees[name] = form.tree
    return trees


def _fields(value: object, dataclass: Any) -> Json:
    names = [field.name for field in dataclasses.fields(dataclass) if field.name not in _excluded(dataclass)]
    return {name: getattr(value, name, None) for name in names}


def _excluded(kind: Any) -> dict[str, FieldInfo]:
    """Of a model, or of a pydantic dataclass."""
    return {name: field for name, field in getattr(kind, "__pydantic_fields__", {}).items() if field.exclude}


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
        case ["timedelta", parts]:
            return timedelta(*parts)
        case ["deque", items, longest]:
            return deque((read(item, classes) for item in items), longest)
        case [kind, text] if kind in _BYTES:
            return _BYTES[kind](pybase64.b64decode(text))
        case [kind, pairs] if kind in _MAPPINGS:
            return _MAPPINGS[kind]({read(key, classes): read(item, classes) for key, item in pairs})
        case [kind, items]:
            return _COLLECTIONS[kind](read(item, classes) for item in items)
        case [kind, text, zone, fold]:
            moment = _TIMES[kind].fromisoformat(text).replace(fold=fold)
            return _in_zone(moment, ZoneInfo(zone)) if zone else moment
        case ["instance", name, contents] if name in classes:
            return _read_instance(classes[name], contents, classes)
        case list():
            raise ValueError("A stored value is of a class that its annotation no longer has.")
    return tree


def _in_zone(moment: Any, zone: ZoneInfo) -> Any:
    """Of an hour that comes twice, the offset says which."""
    zoned = moment.replace(tzinfo=zone)
    return zoned if zoned.utcoffset() == moment.utcoffset() else zoned.replace(fold=1)


def _read_instance(kind: Any, contents: Any, classes: Mapping[str, type]) -> Any:
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](contents)
    if issubclass(kind, Enum):
        return kind(read(contents, classes))
    if issubclass(kind, tuple):
        return kind._make(read(contents, classes))
    fields = {name: read(item, classes) for name, item in contents["fields"].items()}
    others = {name: read(item, classes) for name, item in contents.get("others", {}).items()}
    if issubclass(kind, BaseModel):
        instance, names = _model_of(kind, fields, others, contents.get("unset", ())), list(kind.model_fields)
    else:
        instance, names = _dataclass_of(kind, fields | others), [field.name for field in dataclasses.fields(kind)]
    missing = [name for name in names if not hasattr(instance, name)]
    missing += [name for name, field in _excluded(kind).items() if field.is_required()]
    if missing:
        raise Unkeepable(f"a {kind.__qualname__} whose field {missing[0]} is not stored, and has no default")
    return instance


def _dataclass_of(kind: Any, attributes: Json) -> Any:
    instance = object.__new__(kind)
    for name, field in _excluded(kind).items():
        if not field.is_required():
            object.__setattr__(instance, name, field.get_default(call_default_factory=True, validated_data=attributes))
    for name, item in attributes.items():
        object.__setattr__(instance, name, item)
    return instance


def _model_of(kind: type[BaseModel], fields: Json, private: Json, unset: list[str]) -> Any:
    # This runs a model's own `model_post_init`, which must not change the fields a second time.
    given = copy.deepcopy(fields) if kind.__pydantic_post_init__ else fields
    model = kind.model_construct(**{name: item for name, item in given.items() if name != "cls"})
    # pydantic 2.12 leaves this attribute out after such a `model_post_init`.
    object.__setattr__(model, "__pydantic_private__", getattr(model, "__pydantic_private__", None))
    vars(model).update({name: item for name, item in fields.items() if name in kind.model_fields})
    object.__setattr__(model, "__pydantic_fields_set__", set(fields) - set(unset))
    for name in private.keys() & kind.__private_attributes__.keys():
        setattr(model, name, private[name])
    return model
