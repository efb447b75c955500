"""The older part of a long journal, in entries that never change. A checkpoint names each by its digest."""

import contextlib
import os
from collections.abc import Iterable
from hashlib import sha256

from ..protocol import Refused
from ..tokens import Binding
from .records import Record, Records

_SALT_BYTES = 16  # So that the name of a segment confirms no guess of its contents, and no two legs write the same one.


def new(contents: bytes) -> tuple[bytes, bytes]:
    """Its name, and what is stored under that."""
    salted = os.urandom(_SALT_BYTES) + contents
    return _name(salted), salted


async def write(records: Records, name: bytes, salted: bytes, lifetime: float) -> None:
    entry = Record("ended", Binding(b"", b"", b""), lifetime, segment=salted)
    if await records.swap(name, None, name, entry) is not True:
        raise Refused("store_unavailable")


async def read(records: Records, name: bytes) -> bytes | None:
    """Its contents, or `None` if it is missing or unreadable."""
    seen = await records.read(name)
    salted = seen.record.segment if seen and seen.record else None
    return salted[_SALT_BYTES:] if salted and _name(salted) == name else None


async def remove(records: Records, names: Iterable[bytes]) -> None:
    """If the store fails, the rest are left to expire."""
    with contextlib.suppress(Refused):
        for name in names:
            await records.swap(name, name, name, None)


def named_by(record: Record | None) -> set[bytes]:
    return set(record.checkpoint.segments) if record and record.checkpoint else set()


def _name(salted: bytes) -> bytes:
    """Half as long as a flow's id, so that `list` passes over it."""
    return sha256(salted).digest()[:16]
