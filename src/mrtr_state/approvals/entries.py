"""What approvals keep in the store. Their ids are shorter than a flow's, so `mrtr-state list` passes over them."""

import os
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import msgspec

from ..core.ledger.records import Record, Records
from ..core.protocol import Call, Refused, Value, jsontext
from ..core.tokens import Binding, digest, pack

E = TypeVar("E", bound=msgspec.Struct)

ID_BYTES = 24
_NO_BINDING = Binding(b"", b"", b"")

State = Literal["pending", "approved", "denied", "running", "ran", "failed"]
"""The last three are spent. One that stays `running` may have run."""


class EarlierRun(msgspec.Struct, frozen=True):
    """The same call, under the approval before this one."""

    id: bytes
    at: int
    seed: bytes


class Approval(msgspec.Struct, frozen=True):
    """One request for a person's yes, and what became of it. Times are in milliseconds."""

    page: str
    server: str
    name: str
    principal: str | None
    arguments: bytes
    """JSON, like `tool`."""
    tool: bytes
    variant: str
    text: str
    created: int
    until: int
    """When it lapses, unless it is spent."""
    may_have_begun: bool = False
    """Whether it is for a later leg or a takeover, so that a part of the call may have run."""
    state: State = "pending"
    by: str = ""
    reason: str = ""
    changed: int = 0
    """When it was last decided, or spent."""
    seed: bytes = b""
    """Of the flow that spent it."""
    earlier: EarlierRun | None = None
    notify_at: int | None = 0
    """When `notify` may be called. `None` once that has worked."""
    ticket: bytes = b""
    """Random, from the leg that spent it. Only that leg can make it good again."""

    @property
    def is_spent(self) -> bool:
        return self.state in ("running", "ran", "failed")

    def stands(self, now: int) -> bool:
        """Whether it can still be decided, or spent."""
        return not self.is_spent and now < self.until

    def is_for(self, text: str, *, may_have_begun: bool) -> bool:
        """Whether it holds for a leg of its slot. A yes to go on with a flow is none to start another."""
        starts_anew = self.may_have_begun and not may_have_begun
        return self.text == text and (self.state == "denied" or not starts_anew)

    def call(self) -> Call:
        fields = {"principal": self.principal, "variant": self.variant, "tool": jsontext.loads(self.tool)}
        return Call("tools/call", self.name, jsontext.loads(self.arguments), **fields)


class Slot(msgspec.Struct, frozen=True):
    """Names the latest approval of one page and binding. No other one stands, and identical calls share it."""

    approval: bytes


class Stored(Value, Generic[E], frozen=True):
    id: bytes
    version: bytes
    entry: E | None
    """`None` if it is unreadable."""
    is_doubtful: bool = False


def id_of(*parts: object) -> bytes:
    return digest("approvals", *parts)[:ID_BYTES]


class Entries:
    """Any failure of the store comes out as `Refused("store_unavailable")`."""

    def __init__(self, records: Records) -> None:
        self._records = records

    async def read(self, id: bytes, kind: type[E]) -> Stored[E] | None:
        seen = await self._records.read(id)
        if seen is None:
            return None
        return Stored(id, seen.version, _unpacked(seen.record, kind), seen.doubtful)

    async def write(
        self, id: bytes, old: Stored[Any] | None, entry: E, seconds: float, *, unless_doubtful: bool = False
    ) -> Stored[E] | None:
        """`None` if someone else has written since `old` was read."""
        record, version = Record("ended", _NO_BINDING, seconds, approval=pack(entry)), os.urandom(16)
        swap = partial(self._records.swap, id, old.version if old else None, version, record, claim=unless_doubtful)
        try:
            found = await swap()
        except Refused:  # If only the acknowledgement was lost, the swap finds its own version, which is a match.
            found = await swap()
        return Stored(id, version, entry) if found is True else None

    async def remove(self, old: Stored[Any]) -> None:
        await self._records.swap(old.id, old.version, os.urandom(16), None)


def _unpacked(record: Record | None, kind: type[E]) -> E | None:
    try:
        return msgspec.msgpack.decode(record.approval, type=kind) if record and record.approval else None
    except msgspec.ValidationError:  # A link can name an entry of another kind.
        return None
