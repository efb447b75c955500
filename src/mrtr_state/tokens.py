"""What all tokens share: their one spelling, their binding and their expiry. `Sealer` is this and no more."""

import time
from hashlib import sha256

import msgspec
import pybase64

from . import limits
from .call import Call
from .canonical import digest
from .errors import InvalidState, Refused
from .keys import KeyRing, Keys
from .policy import check_seconds

pack = msgspec.msgpack.Encoder().encode


def spell(message: bytes) -> str:
    return pybase64.b64encode_as_string(message, altchars=b"-_", padded=False)


def unspell(token: object) -> bytes:
    if not isinstance(token, str) or len(token) > limits.TOKEN_CHARACTERS:
        raise InvalidState("malformed")
    try:  # Padded text takes the decoder's fast path.
        message = pybase64.b64decode(token + "=" * (-len(token) % 4), altchars=b"-_", ignorechars=b"")
    except ValueError:
        raise InvalidState("malformed") from None
    if spell(message) != token:  # Whatever a decoder forgives, such as padding and spare bits.
        raise InvalidState("malformed")
    return message


class Binding(msgspec.Struct, array_like=True, frozen=True):
    """Who and what a token is for, as separate digests so that the log can say which one differed."""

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


def expiry(ttl: float) -> int:
    """Milliseconds since the epoch, `ttl` seconds from now."""
    return int((time.time() + ttl) * 1000)


def has_passed(expires: int) -> bool:
    return time.time() * 1000 >= expires


def encode_state(state: str) -> bytes:
    data = state.encode("utf-8", "surrogatepass")
    if len(data) > limits.STATE_BYTES:
        raise Refused("too_large", "The state between two legs may take 1 MiB.")
    return data


def decode_state(data: bytes | memoryview) -> str:
    return str(data, "utf-8", "surrogatepass")


_PURPOSE = b"mrtr-state sealer"
_unpack = msgspec.msgpack.Decoder(tuple[int, Binding, memoryview]).decode


class Sealer:
    """Encrypted, bound, expiring tokens, with no store and no event loop. They open any number of times."""

    def __init__(self, keys: Keys, *, ttl: float = 600, audience: str = "") -> None:
        check_seconds("ttl", ttl)
        self._ring = KeyRing(keys)
        self._ttl = ttl
        self._audience = text_digest(audience.strip())

    def seal(self, state: str, call: Call) -> str:
        """Raises `Refused` if the state or the arguments are past a limit."""
        plain = pack((expiry(self._ttl), bind(self._audience, call), encode_state(state)))
        return spell(self._ring.encrypt(_PURPOSE, plain))

    def open(self, token: str, call: Call) -> str:
        """Return the state that was sealed for this call, or raise `InvalidState`."""
        expires, binding, state = _unpack(self._ring.decrypt(_PURPOSE, unspell(token)))
        try:
            binding.verify(bind(self._audience, call))
        except Refused:  # No token was ever sealed for such arguments.
            raise InvalidState("another request") from None
        if has_passed(expires):
            raise InvalidState("expired")
        return decode_state(state)
