"""Formats as a tool's own validation reads them. JSON Schema would refuse `14:30:00` for lack of a time zone."""

import datetime
import uuid
from collections.abc import Callable
from functools import cache, partial

import jsonschema_rs

_KINDS = {
    "date": datetime.date,
    "date-time": datetime.datetime,
    "time": datetime.time,
    "duration": datetime.timedelta,
    "uuid": uuid.UUID,
}


@cache
def _reader(name: str) -> Callable[[str], object]:
    from pydantic import AnyUrl, TypeAdapter  # It is slow to import, and `wrap` seldom needs it.

    return TypeAdapter(AnyUrl if name == "uri" else _KINDS[name]).validate_python


@cache
def _standard(name: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"format": name}, validate_formats=True)


def _reads(name: str, text: str) -> bool:
    try:
        _reader(name)(text)
    except ValueError:
        return _standard(name).is_valid(text)
    return True


AS_TOOLS_READ: dict[str, Callable[[str], bool]] = {
    **{name: partial(_reads, name) for name in (*_KINDS, "uri")},
    "email": lambda text: _standard("idn-email").is_valid(text),
    "regex": lambda text: True,  # in the server's own dialect
}
