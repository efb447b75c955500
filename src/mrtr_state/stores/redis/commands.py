"""One caller's read or swap, as a call of `swap.lua`."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

Address = tuple[str, int] | None
Words = tuple[object, ...]

_SCRIPT = files(__package__).joinpath("swap.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest().encode()


class Swap(NamedTuple):
    """The script's arguments, after the stamps."""

    expected: bytes
    version: bytes
    data: bytes
    ttl_ms: int
    claim: int

    @classmethod
    def removal(cls, version: bytes) -> "Swap":
        return cls(expected=version, version=version, data=b"", ttl_ms=0, claim=0)


@dataclass(slots=True, repr=False)
class Command:
    key: str
    swap: Swap | None = None
    """`None` for a read."""
    checks_eviction: bool = False
    sends_script: bool = False
    moving_to: Address = None
    """Where a cluster's `ASK` has sent it."""

    @property
    def size(self) -> int:
        return len(self.swap.data) if self.swap else 0

    @property
    def acts_on_doubt(self) -> bool:
        """Only reads and claims do. To another write, an old stamp can at worst give a new entry one doubt too many."""
        return self.swap is None or bool(self.swap.claim)

    @property
    def overwrites(self) -> bool:
        return self.swap is not None and bool(self.swap.expected)

    def words(self, stamps: bytes) -> Words:
        script = (b"EVAL", _SCRIPT) if self.sends_script else (b"EVALSHA", _SHA)
        return (*script, b"1", self.key, stamps, *(self.swap or ()))
