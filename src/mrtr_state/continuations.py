"""The guard's two kinds of token. The backend decides which is issued; every worker opens both.

A sealed token carries its continuation. An opaque one is the record's id and the question's random ticket.
"""

from hmac import compare_digest

import msgspec

from .errors import InvalidState, Refused
from .keys import HEADER_BYTES, KEYLESS_HEADER, KeyRing
from .records import Continuation, Record, Records, Seen, open_version
from .tokens import Binding, has_passed, pack, spell, unspell

FLOW_BYTES = 32
TICKET_BYTES = 16
_PURPOSE = b"mrtr-state token"


class Token(msgspec.Struct, array_like=True, frozen=True):
    flow: bytes
    """The record's id. Empty if the token is not single-use."""
    ticket: bytes
    expires: int
    binding: Binding
    retain: float
    continuation: Continuation | None


_unpack = msgspec.msgpack.Decoder(Token).decode


class Continuations:
    def __init__(self, ring: KeyRing, records: Records | None, *, opaque: bool) -> None:
        self.opaque = opaque
        self._ring = ring
        self._records = records

    def issue(self, flow: bytes, record: Record) -> str:
        """The token for an open record's question."""
        if self.opaque and flow:
            return spell(KEYLESS_HEADER + flow + record.ticket)
        return spell(self._ring.encrypt(_PURPOSE, pack(_token(flow, record.ticket, record))))

    async def open(self, text: object, binding: Binding) -> tuple[Token, Seen | None]:
        """Verify a token, but for its expiry: an expired one may still replay.

        Also returns what its record is believed to be, or `None` if that must be read.
        """
        message = unspell(text)
        if message.startswith(KEYLESS_HEADER):
            return await self._look_up(message[HEADER_BYTES:], binding)
        token = _unpack(self._ring.decrypt(_PURPOSE, message))
        token.binding.verify(binding)
        if has_passed(token.expires):
            return token, None
        record = Record("open", binding, token.retain, token.ticket, token.expires, token.continuation)
        return token, Seen(open_version(token.ticket), record)

    async def _look_up(self, message: bytes, binding: Binding) -> tuple[Token, Seen]:
        if len(message) != FLOW_BYTES + TICKET_BYTES:
            raise InvalidState("malformed")
        flow, ticket = message[:FLOW_BYTES], message[FLOW_BYTES:]
        seen = await self._records.read(flow) if self._records else None
        if seen is None:
            raise InvalidState("no record")
        record = seen.record
        if record is None:
            raise Refused("outcome_unknown")
        if not any(compare_digest(ticket, issued) for issued in (record.ticket, *record.spent)):
            raise InvalidState("altered")
        record.binding.verify(binding)
        return _token(flow, ticket, record), seen


def _token(flow: bytes, ticket: bytes, record: Record) -> Token:
    return Token(flow, ticket, record.expires, record.binding, record.retain, record.continuation)
