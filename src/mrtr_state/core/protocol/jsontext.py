"""JSON text for replies and questions, which must come back from a record exactly as they went in."""

import json
from decimal import Decimal
from typing import Any, Self

import msgspec

Json = dict[str, Any]

SCALARS = frozenset({str, int, float, bool, type(None)})


class Number(float):
    """A number that `float` would spell otherwise, such as `19.90`. It is written back as it was read."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def is_rounded(self) -> bool:
        """Whether a reader with exact decimals sees another value than the float does."""
        try:
            return Decimal(self.text) != Decimal(repr(self))
        except ArithmeticError:
            return True


def number(text: str) -> float:
    value = float(text)
    return value if repr(value) == text else Number(text)


def _spell(value: object) -> msgspec.Raw:
    if isinstance(value, Number):
        return msgspec.Raw(value.text)
    raise TypeError(f"A value of type {type(value).__name__} is not JSON.")


_encode = msgspec.json.Encoder(enc_hook=_spell).encode
_decode = msgspec.json.Decoder(float_hook=number).decode


def dumps(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # A lone surrogate has no UTF-8 form, only an escape.
        return json.dumps(value, separators=(",", ":")).encode()


def loads(data: bytes) -> Any:
    try:
        return _decode(data)
    except msgspec.DecodeError:  # It takes no escape of a lone surrogate.
        return json.loads(data.decode(), parse_float=number)
