"""A token's one spelling: base64url, without padding."""

import pybase64

from ..protocol import InvalidState, limits


def to_base64(message: bytes) -> str:
    return pybase64.b64encode_as_string(message, altchars=b"-_", padded=False)


def from_base64(token: object) -> bytes:
    if not isinstance(token, str) or len(token) > limits.TOKEN_CHARACTERS:
        raise InvalidState("malformed")
    try:  # Padded text takes the decoder's fast path.
        message = pybase64.b64decode(token + "=" * (-len(token) % 4), altchars=b"-_", ignorechars=b"")
    except ValueError:
        raise InvalidState("malformed") from None
    if to_base64(message) != token:  # Whatever a decoder forgives, such as padding and spare bits.
        raise InvalidState("malformed")
    return message
