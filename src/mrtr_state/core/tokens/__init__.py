"""The cipher, the binding, and the spelling of tokens."""

from .binding import Binding, Clock, bind, decode_state, encode_state, milliseconds, pack, text_digest
from .canonical import digest, too_deep
from .issuer import COPIED_STATE, EXTENSION_STATE, FLOW_BYTES, TICKET_BYTES, Continuation, Issuer, Pointer, Token
from .keys import KeyRing, Keys
from .sealer import Sealer
from .spelling import from_base64, to_base64
