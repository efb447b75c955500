"""The key ring, and the only use of a cipher in this package."""

import re
from collections.abc import Iterable
from hashlib import sha256

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag

from ..protocol import InvalidState

Keys = str | bytes | Iterable[str | bytes]

FORMAT = b"\x01"
HEADER_BYTES = 5  # the format version and a key id
KEYLESS_HEADER = FORMAT + bytes(4)  # No key has this id.


class KeyRing:
    """The first key encrypts. Each message names its key, so nothing is decrypted on trial."""

    def __init__(self, keys: Keys) -> None:
        if isinstance(keys, str):
            keys = keys.replace(",", " ").split()
        elif isinstance(keys, bytes):
            keys = [keys]
        parsed = [_parse(key, position) for position, key in enumerate(keys, 1)]
        if not parsed:
            raise ValueError("The list of keys is empty. Make a key with `mrtr-state keygen`.")
        self._keys = {_header(key): key for key in parsed}
        if len(self._keys) != len(set(parsed)):
            raise ValueError("Two keys have the same id, by chance. Replace the newer with `mrtr-state keygen`.")
        self._header = _header(parsed[0])

    def encrypt(self, purpose: bytes, plain: bytes) -> bytes:
        cipher = Cobblestone256Encryptor(self._keys[self._header], self._header + purpose)
        return b"".join((self._header, cipher.update(plain), cipher.finalize()))

    def decrypt(self, purpose: bytes, message: bytes) -> bytes:
        header = message[:HEADER_BYTES]
        key = self._keys.get(header)
        if key is None:
            raise InvalidState("unknown key" if header.startswith(FORMAT) else "unknown format")
        cipher = Cobblestone256Decryptor(key, header + purpose)
        try:
            return cipher.update(memoryview(message)[HEADER_BYTES:]) + cipher.finalize()
        except InvalidTag:
            raise InvalidState("altered") from None


def _parse(key: object, position: int) -> bytes:
    if isinstance(key, (bytes, bytearray)) and len(key) == 32:
        return bytes(key)
    if isinstance(key, str) and re.fullmatch("[0-9a-fA-F]{64}", key.strip()):
        return bytes.fromhex(key.strip())
    found = f"{len(key)} characters" if isinstance(key, str) else f"another {type(key).__name__} value"
    found += ". Decode hex digits to a str" if isinstance(key, bytes) and len(key) >= 64 else ""
    raise ValueError(
        f"Key {position} of keys= or MRTR_STATE_KEYS must be 64 hex digits, without quotes or a prefix, or 32 bytes; "
        f"found {found}. Make a key with `mrtr-state keygen`."
    )


def _header(key: bytes) -> bytes:
    key_id = sha256(b"mrtr-state key id" + key).digest()
    return FORMAT + bytes([key_id[0] | 0x80]) + key_id[1:4]
