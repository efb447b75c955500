"""The guard's two kinds of token. The backend decides which is issued; every worker reads both.

A sealed token carries its continuation. An opaque one is the record's id and the question's random ticket.
"""

import os
from typing import NamedTuple

import msgspec

from ..protocol import Effect, InvalidState
from .binding import Binding, pack
from .keys import HEADER_BYTES, KEYLESS_HEADER, KeyRing
from .spelling import from_base64, to_base64

FLOW_BYTES = 32
TICKET_BYTES = 16
EXTENSION_STATE = b"\xff"
"""How the state of an extension's question begins. No text does, so no handler can be given one."""
COPIED_STATE = EXTENSION_STATE + b"\x01"
_PURPOSE = b"mrtr-state token"


class Continuation(msgspec.Struct, array_like=True, frozen=True):
    """What the next leg needs."""

    seed: bytes
    """Random, and the same on every leg of the flow."""
    state: bytes | None = None
    questions: bytes = b"{}"
    """JSON, as the handler asked them."""
    kept: bytes = b"{}"
    """JSON: the valid answers so far, while the guard asks for the others again."""
    tries: int = 0
    """How often these questions were asked before."""
    harmless: bool = False
    begun: bool = False
    """With `harmless`, the stored form of `effect`."""
    began: int = 0
    """When the flow did."""
    saw: bytes | None = None
    """The version of the repeat window's record, as the last leg found it."""
    undos: int = 0
    """How many are left if the flow ends without its handler."""
    has_doubt: bool = False
    """Whether a step of an earlier leg is still in doubt."""
    approved_by: bytes = b""
    """The id of the approval that the flow has spent."""
    has_steps: bool = False
    """Whether `state` is a journal without which a step would run again."""
    asked_outside_a_flow: bool = False
    """Whether other code than an `@interactive` handler has asked its questions, so that none takes their answers."""

    @classmethod
    def new(cls) -> "Continuation":
        return cls(os.urandom(16), harmless=True)

    @property
    def effect(self) -> Effect:
        if self.begun:
            return Effect.STARTED
        return Effect.NONE if self.harmless else Effect.UNKNOWN

    @property
    def needs_its_handler(self) -> bool:
        """Whether a flow that ends without its handler leaves work for a person."""
        return self.undos > 0 or self.has_doubt

    @property
    def is_blank(self) -> bool:
        """Whether nothing has been asked, and no handler has left a state."""
        return self.state is None and self.questions == b"{}"

    @property
    def is_of_an_extension(self) -> bool:
        """Whether its question is an extension's, and not the handler's."""
        return self.state is not None and self.state.startswith(EXTENSION_STATE)

    @property
    def was_issued_as_code(self) -> bool:
        """Whether a model will copy its token, which must then be short."""
        return self.state is not None and self.state.startswith(COPIED_STATE)

    def after(self, effect: Effect) -> "Continuation":
        return msgspec.structs.replace(self, harmless=effect is Effect.NONE, begun=effect is Effect.STARTED)


class Token(msgspec.Struct, array_like=True, frozen=True):
    flow: bytes
    """The record's id. Empty if the token is not single-use."""
    ticket: bytes
    expires: int
    binding: Binding
    retain: float
    continuation: Continuation | None

    @property
    def is_reusable(self) -> bool:
        return not self.flow

    def has_expired(self, now: int) -> bool:
        return now >= self.expires


class Pointer(NamedTuple):
    """An opaque token. Only its record can say whether it is real."""

    flow: bytes
    ticket: bytes


_unpack = msgspec.msgpack.Decoder(Token).decode


class Issuer:
    def __init__(self, ring: KeyRing, *, opaque: bool) -> None:
        self.opaque, self._ring = opaque, ring

    def points_to(self, continuation: Continuation | None) -> bool:
        """Whether its token is opaque, so that the record must keep it."""
        return self.opaque or (continuation is not None and continuation.was_issued_as_code)

    def issue(self, token: Token) -> str:
        if not token.is_reusable and self.points_to(token.continuation):
            return to_base64(KEYLESS_HEADER + token.flow + token.ticket)
        return to_base64(self._ring.encrypt(_PURPOSE, pack(token)))

    def read(self, text: object, binding: Binding) -> Token | Pointer:
        """Verify a sealed token, but for its expiry: an expired one may still fetch its reply."""
        message = from_base64(text)
        if not message.startswith(KEYLESS_HEADER):
            token = _unpack(self._ring.decrypt(_PURPOSE, message))
            token.binding.verify(binding)
            return token
        if len(message) != HEADER_BYTES + FLOW_BYTES + TICKET_BYTES:
            raise InvalidState("malformed")
        return Pointer(message[HEADER_BYTES:-TICKET_BYTES], message[-TICKET_BYTES:])
