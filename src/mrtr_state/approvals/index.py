"""The one entry in which a page finds its requests, and by which their number is limited. It approves nothing."""

from collections.abc import Callable

import msgspec

from ..core.ledger.ledger import LOOKS
from ..core.protocol import Refused
from ..core.tokens import text_digest
from .entries import Approval, Entries, id_of

OF_A_PRINCIPAL, OF_A_PAGE = 20, 1000  # open requests
_CLOSED = 200  # of those that are decided or have lapsed, the latest stay
_SHOWN_AFTERWARDS = 3_600_000  # ms


class Row(msgspec.Struct, array_like=True, frozen=True):
    id: bytes
    principal: bytes
    until: int
    is_decided: bool = False

    def is_open(self, now: int) -> bool:
        return not self.is_decided and now < self.until


class Rows(msgspec.Struct, frozen=True):
    rows: list[Row]
    """The oldest first."""


class Index:
    def __init__(self, entries: Entries, page: str, now: Callable[[], int]) -> None:
        self._entries, self._id, self._now = entries, id_of("index", page), now

    async def rows(self) -> list[Row]:
        stored = await self._entries.read(self._id, Rows)
        return self._current(stored.entry.rows) if stored and stored.entry else []

    async def check_room(self, approval: Approval) -> None:
        self._check_room(await self.rows(), approval)

    async def add(self, id: bytes, approval: Approval) -> None:
        """Unless it is there already. Raises `rate_limited`."""

        def with_it(rows: list[Row]) -> list[Row]:
            if any(row.id == id for row in rows):
                return rows
            self._check_room(rows, approval)
            return [*rows, Row(id, _owner(approval), approval.until)]

        await self._change(with_it)

    async def close(self, id: bytes, approval: Approval) -> None:
        """It no longer counts as open, and becomes the latest."""
        closed = Row(id, _owner(approval), approval.until, is_decided=True)
        await self._change(lambda rows: [*(row for row in rows if row.id != id), closed])

    async def remove(self, id: bytes) -> None:
        await self._change(lambda rows: [row for row in rows if row.id != id])

    def _check_room(self, rows: list[Row], approval: Approval) -> None:
        now = self._now()
        owners = [row.principal for row in rows if row.is_open(now)]
        if len(owners) >= OF_A_PAGE or owners.count(_owner(approval)) >= OF_A_PRINCIPAL:
            raise Refused("rate_limited", "Too many calls are waiting for a person's approval.")

    def _current(self, rows: list[Row]) -> list[Row]:
        now = self._now()
        closed = [row.id for row in rows if not row.is_open(now) and now < row.until + _SHOWN_AFTERWARDS]
        kept = set(closed[-_CLOSED:])
        return [row for row in rows if row.is_open(now) or row.id in kept]

    async def _change(self, change: Callable[[list[Row]], list[Row]]) -> None:
        for _ in range(LOOKS):
            stored = await self._entries.read(self._id, Rows)
            before = self._current(stored.entry.rows) if stored and stored.entry else []
            if (rows := change(before)) is before:
                return
            seconds = (max((row.until for row in rows), default=0) + _SHOWN_AFTERWARDS - self._now()) / 1000
            if await self._entries.write(self._id, stored, Rows(rows), max(seconds, 1)):
                return
        raise Refused("store_unavailable")


def _owner(approval: Approval) -> bytes:
    return text_digest(approval.principal)[:12]
