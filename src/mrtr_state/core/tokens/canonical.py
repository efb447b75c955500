"""One byte string for each JSON value, however a client spelled it.

The form is MessagePack, because JSON encoders turn NaN into null and fail on lone surrogates.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from msgspec.msgpack import Encoder, Ext

from ..protocol import Number, Refused
from ..protocol.limits import NESTING

_encode = Encoder().encode


def canonical(*values: object) -> bytes:
    """Raises `Refused` past the limit of nesting, and `TypeError` for what is not JSON."""
    return _encode([_normal(value, NESTING) for value in values])


def digest(*values: object) -> bytes:
    return sha256(canonical(*values)).digest()


def too_deep() -> Refused:
    return Refused("too_large", f"Values may be nested {NESTING} levels deep.")


def _normal(value: Any, room: int) -> object:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else Ext(1, b"%x" % value)
    if value is None:
        return None
    if isinstance(value, float):
        if isinstance(value, Number) and value.is_rounded():
            return Ext(2, value.text.encode())
        return _normal(int(value), room) if value.is_integer() else float(value)
    if not room:
        raise too_deep()
    if isinstance(value, (list, tuple)):
        return [_normal(item, room - 1) for item in value]
    if isinstance(value, (dict, Mapping)):
        # Unbound, `str.encode` raises TypeError for a key that is no string.
        return {str.encode(key, "utf-8", "surrogatepass"): _normal(value[key], room - 1) for key in sorted(value)}
    raise TypeError(f"A value of type {type(value).__name__} is not JSON. Pass strings, numbers, lists and dicts.")
