"""`Sealer`: tokens on their own."""

import time

import msgspec

from ..policy import check_seconds
from ..protocol import Call, InvalidState, Refused
from .binding import Binding, Clock, bind, decode_state, encode_state, milliseconds, pack, text_digest
from .keys import KeyRing, Keys
from .spelling import from_base64, to_base64

_PURPOSE = b"mrtr-state sealer"
_unpack = msgspec.msgpack.Decoder(tuple[int, Binding, memoryview]).decode


class Sealer:
    """Encrypted, bound, expiring tokens, with no store and no event loop. They open any number of times."""

    def __init__(self, keys: Keys, *, ttl: float = 600, audience: str = "", clock: Clock = time.time) -> None:
        check_seconds("ttl", ttl)
        self._ring, self._ttl, self._clock = KeyRing(keys), ttl, clock
        self._audience = text_digest(audience.strip())

    def seal(self, state: str, call: Call) -> str:
        """Raises `Refused` if the state or the arguments are past a limit."""
        plain = pack((milliseconds(self._clock() + self._ttl), bind(self._audience, call), encode_state(state)))
        return to_base64(self._ring.encrypt(_PURPOSE, plain))

    def open(self, token: str, call: Call) -> str:
        """Return the state that was sealed for this call, or raise `InvalidState`."""
        expires, binding, state = _unpack(self._ring.decrypt(_PURPOSE, from_base64(token)))
        try:
            binding.verify(bind(self._audience, call))
        except Refused:  # No token was ever sealed for such arguments.
            raise InvalidState("another request") from None
        if milliseconds(self._clock()) >= expires:
            raise InvalidState("expired")
        return decode_state(state)
