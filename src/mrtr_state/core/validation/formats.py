"""Formats as a tool's own validation reads them. JSON Schema would refuse `14:30:00` for lack of a time zone."""

import datetime
import uuid
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jsonschema_rs
from pydantic import AnyUrl, TypeAdapter

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


@cache
def _standard(name: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"format": name}, validate_formats=True)


def _reads(name: str, kind: Any, text: str) -> bool:
    try:
        _adapter(kind).validate_python(text)
    except ValueError:
        return _standard(name).is_valid(text)
    return True


_KINDS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": uuid.UUID,
    "uri": AnyUrl,
}
AS_TOOLS_READ: dict[str, Callable[[str], bool]] = {
    **{name: partial(_reads, name, kind) for name, kind in _KINDS.items()},
    "email": lambda text: _standard("idn-email").is_valid(text),
    "regex": lambda text: True,  # in the server's own dialect
}
