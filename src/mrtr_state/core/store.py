"""What a store must do. It knows nothing of flows: it reads an entry, and swaps it atomically."""

from dataclasses import dataclass, field
from typing import Literal, Protocol, runtime_checkable


@dataclass(frozen=True, slots=True)
class Entry:
    version: bytes
    data: bytes = field(repr=False)
    age: float
    """Seconds since the last write, by the store's own clock."""
    doubtful: bool = False
    """True if the store may have lost a later write to this entry. Writing it again does not clear the doubt."""


Page = tuple[list[tuple[str, Entry]], str | None]
"""Some entries with their ids, and the cursor of the next page, or `None` after the last."""
PAGE = 200


class StoreError(Exception):
    """A store's failure, with a message that is safe to log. Of any other exception, only the type is logged."""


class StoreFull(StoreError):
    """There is no room for this write. A smaller one may fit."""


@runtime_checkable
class Store(Protocol):
    """A map from ids to entries that expire. The guard cancels a call that takes more than 4.5 seconds.

    For `mrtr-state list`, a store may also have `async def page(self, cursor: str | None) -> Page`.
    """

    async def read(self, id: str) -> Entry | None:
        """The entry, unless there is none or it has expired."""

    async def swap(
        self,
        id: str,
        expected: bytes | None,
        version: bytes,
        data: bytes,
        ttl: float,
        *,
        claim: bool = False,
        keyed: bool = False,
    ) -> Literal[True] | Entry | None:
        """Write, if the entry's version is `expected` (`None`: if there is no entry). Else return what is there.

        Versions are 16 bytes. A write resets the age, and a `ttl` of 0 removes the entry. To find `version` in
        place counts as a match, so that a swap can be retried. A `claim` does not match a doubtful entry by
        `expected`. A store that may drop live entries raises `StoreError` for a `keyed` claim.
        """

    async def aclose(self) -> None:
        """Release connections. A later call opens them again."""
