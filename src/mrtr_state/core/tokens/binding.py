"""What every token says: who and what it is for, until when, and the handler's state."""

from collections.abc import Callable
from hashlib import sha256

import msgspec

from ..protocol import Call, InvalidState, Refused, limits
from .canonical import digest

Clock = Callable[[], float]
"""Seconds since the epoch."""

pack = msgspec.msgpack.Encoder().encode


class Binding(msgspec.Struct, array_like=True, frozen=True):
    """Separate digests, so that the log can say which one differed."""

    audience: bytes
    principal: bytes
    request: bytes

    def verify(self, presented: "Binding") -> None:
        # These are no secrets, and only an authentic token gets here: timing tells nothing.
        if self.audience != presented.audience:
            raise InvalidState("another audience")
        if self.principal != presented.principal:
            raise InvalidState("another principal")
        if self.request != presented.request:
            raise InvalidState("another request")


def text_digest(text: str | None) -> bytes:
    return b"" if text is None else sha256(text.encode("utf-8", "surrogatepass")).digest()


def bind(audience: bytes, call: Call) -> Binding:
    return Binding(audience, text_digest(call.principal), digest(call.method, call.name, call.variant, call.arguments))


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def encode_state(state: str) -> bytes:
    data = state.encode("utf-8", "surrogatepass")
    if len(data) > limits.STATE_BYTES:
        raise Refused("too_large", "The state between two legs may take 1 MiB.")
    return data


def decode_state(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")
