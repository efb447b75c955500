"""The one entry that a flow has in the store, and its encrypted way there and back."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from hashlib import sha256
from typing import Any, Literal

import msgspec

from ..protocol import InvalidState, Json, Refused, Value, jsontext, replace
from ..store import Entry, Store, StoreError, StoreFull
from ..telemetry import add_store_time, log
from ..tokens import Binding, Continuation, KeyRing, Token, pack

_DEADLINE = 4.5
STUCK_LIFETIME = 30 * 86_400
_PROBE = 4096  # bytes
_PURPOSE = b"mrtr-state record "


class RecordInfo(msgspec.Struct, array_like=True, frozen=True):
    """For the operator."""

    name: str
    principal: str | None
    began: int = 0
    acted: bool = False
    """Whether the flow had begun a step before its latest leg."""
    label: str | None = None


class Resolution(msgspec.Struct, array_like=True, frozen=True):
    """The operator's word on the step in doubt. It lets one request go on."""

    result: bytes | None
    """JSON, or nothing if the step did not run."""
    is_of_a_queue: bool = False
    """A queue's retry lets the leg go on too, but knows nothing of the step."""


class Closure(msgspec.Struct, array_like=True, frozen=True):
    """The operator's word that a person has dealt with a stuck record."""

    by: str
    note: str


class Checkpoint(msgspec.Struct, array_like=True, frozen=True):
    """How far a leg has got."""

    seed: bytes
    journal: bytes | None
    """The handler's state, with its answers. Without it, the leg cannot go on."""
    finished: tuple[str, ...] = ()
    doubt: str | None = None
    """The step that has begun, and has no result."""
    repeatable: bool = True
    """Whether that step, if there is one, is safe to run again."""
    until: int = 0
    """When it stops being so, if ever."""
    ruling: Resolution | None = None
    newer_journal: bytes | None = None
    """In place of `journal`, where a worker of an earlier release would go on from it wrongly."""
    undos: int = 0
    """How many are left."""
    earlier_doubts: tuple[str, ...] = ()
    """The steps before `doubt` that have no result either, since the handler went on after they had failed."""
    segments: tuple[bytes, ...] = ()
    """The entries that hold the older part of the journal, in their order."""
    unnamed: int = 0
    """How many steps finished before those in `finished`."""

    @property
    def state(self) -> bytes | None:
        return self.newer_journal or self.journal

    def hidden_from_older_workers(self) -> "Checkpoint":
        return replace(self, journal=None, newer_journal=self.state)

    def summary(self) -> "Checkpoint":
        """What the operator needs of a leg that nobody will take over."""
        return replace(self, seed=b"", journal=None, newer_journal=None, segments=())


class Record(msgspec.Struct, array_like=True, frozen=True):
    phase: Literal["open", "running", "ended", "freed"]
    binding: Binding
    retain: float
    """Seconds to keep it once it has ended. 0 for a flow without an idempotency key."""
    ticket: bytes = b""
    """Of the open question."""
    expires: int = 0
    """Of the latest question."""
    continuation: Continuation | None = None
    """Absent where the token alone can carry it."""
    spent: tuple[bytes, ...] = ()
    """Tickets that were answered, the latest last."""
    answered: bytes = b""
    """The digest of the answers that came with the latest spent ticket. Of a task's run, the queue's attempt."""
    reply: bytes | None = None
    """JSON: the latest leg's reply."""
    lease: float = 0
    answers: bytes | None = None
    """JSON: the running leg's answers, if it may be run again after a crash."""
    about: RecordInfo | None = None
    resumes: bool = False
    """Whether the running handler has all its effects in steps."""
    checkpoint: Checkpoint | None = None
    is_window: bool = False
    """Whether it is no flow, but the latest call within a repeat window."""
    task: bytes | None = None
    """What is kept of a task, if it is the record of one."""
    handle_in_doubt: bool = False
    """Whether it stands for a task that is not known to go on or to have ended well."""
    moved_to: bytes | None = None
    """Of a task's run: the record that has taken over its checkpoint."""
    last_flow: bytes = b""
    """Of a repeat window: a digest that tells which flow made its latest call."""
    is_stuck: bool = False
    """Whether it has ended in a failure that needs a person, or waits for an answer with a step in doubt."""
    closure: Closure | None = None
    approved_by: bytes = b""
    """The id of the approval that its flow has spent."""
    approval: bytes | None = None
    """An entry of the approvals, if it is no flow."""
    segment: bytes | None = None
    """A part of a long journal, if it is no flow."""

    @property
    def may_need_a_person(self) -> bool:
        """A leg that is running may die, and then writes nothing more."""
        if self.closure or self.about is None:
            return self.is_stuck
        return self.phase == "running" or self.is_stuck or self.handle_in_doubt

    def kept_reply(self) -> Json | None:
        return dict(jsontext.loads(self.reply)) if self.reply else None

    def can_be_asked_for(self, now: int) -> bool:
        """Whether a request can still come for it: one with its key, or with a token that has not expired."""
        return self.retain > 0 or now < self.expires

    def token(self, flow: bytes, ticket: bytes) -> Token:
        return Token(flow, ticket, self.expires, self.binding, self.retain, self.continuation)


class StoredRecord(Value, frozen=True):
    """An entry, decrypted. `record` is `None` if it is unreadable."""

    version: bytes
    record: Record | None
    age: float = 0
    doubtful: bool = False

    @property
    def alive(self) -> bool:
        """Whether a leg is running, and its worker was heard of within its lease."""
        return self.record is not None and self.record.phase == "running" and self.age < self.record.lease


class AssumedRecord(Value, frozen=True):
    """What a fresh sealed token implies of its record. A claim tries it unread: if it is wrong, the swap fails."""

    version: bytes
    record: Record

    @classmethod
    def of(cls, token: Token) -> "AssumedRecord":
        record = Record("open", token.binding, token.retain, token.ticket, token.expires, token.continuation)
        has_doubt = token.continuation is not None and token.continuation.has_doubt
        return cls(open_version(token.ticket), replace(record, is_stuck=True) if has_doubt else record)


Known = StoredRecord | AssumedRecord | None


def open_version(ticket: bytes) -> bytes:
    """An open record's version follows from its ticket, so a sealed token can claim without reading first."""
    return sha256(ticket).digest()[:16]


_unpack = msgspec.msgpack.Decoder(Record).decode


class NoRoom(Refused):
    """The store is full. A smaller record may fit."""


class Records:
    """Any failure of the store comes out as `Refused("store_unavailable")`."""

    def __init__(self, store: Store, ring: KeyRing, ttl: float, *, private: bool, can_hang: bool = True) -> None:
        """A `private` store is the guard's own, in its own memory, where a cipher would hide nothing."""
        self.store, self._private = store, private
        self.ring = ring
        self._ttl = ttl
        self._can_hang = can_hang

    async def read(self, flow: bytes) -> StoredRecord | None:
        return self._decrypt(flow, await self._trip(self.store.read(flow.hex())))

    async def swap(
        self, flow: bytes, expected: bytes | None, version: bytes, record: Record | None, *, claim: bool = False
    ) -> Literal[True] | StoredRecord | None:
        """Write the record, or remove the entry for `None`. If `expected` is not there, return what is."""
        data, lifetime, keyed = b"", 0.0, False
        if record:
            data = self._encode(flow, record)
            lifetime, keyed = self.lifetime(record), bool(record.retain and not record.approval)
        trip = self.store.swap(flow.hex(), expected, version, data, lifetime, claim=claim, keyed=keyed)
        found = await self._trip(trip)
        return True if found is True else self._decrypt(flow, found)

    def let_shrink(self, flow: bytes, shrink: Callable[[Record], Record]) -> None:
        """If the memory store runs out of room, it may keep what `shrink` leaves of this record."""
        if let_shrink := getattr(self.store, "_let_shrink", None):
            let_shrink(flow.hex(), lambda data: self._encode(flow, shrink(self._decode(flow, data))))

    async def scan(self) -> AsyncIterator[tuple[bytes, StoredRecord]]:
        if not hasattr(self.store, "page"):
            raise ValueError("This store cannot list its records.")
        cursor = None
        while True:
            entries, cursor = await self._trip(self.store.page(cursor))
            for id, entry in entries:
                if re.fullmatch("[0-9a-f]{64}", id) and (seen := self._decrypt(bytes.fromhex(id), entry, quiet=True)):
                    yield bytes.fromhex(id), seen
            if cursor is None:
                return

    async def ping(self) -> None:
        """A full store still reads, so this makes an entry, as a new flow would."""
        await self._trip(self.store.swap(os.urandom(32).hex(), None, bytes(16), bytes(_PROBE), 0.001, claim=True))

    def lifetime(self, record: Record) -> float:
        if record.may_need_a_person:
            return max(record.retain, self._ttl, STUCK_LIFETIME) + record.lease
        if record.phase == "freed":
            return self._ttl
        if record.phase == "ended":
            return record.retain or self._ttl
        if record.phase == "open" and record.continuation and record.continuation.harmless:
            return self._ttl  # If it is abandoned, there is nothing to remember.
        return max(record.retain, self._ttl) + record.lease

    def _encode(self, flow: bytes, record: Record) -> bytes:
        return pack(record) if self._private else self.ring.encrypt(_PURPOSE + flow, pack(record))

    def _decode(self, flow: bytes, data: bytes) -> Record:
        return _unpack(data if self._private else self.ring.decrypt(_PURPOSE + flow, data))

    def _decrypt(self, flow: bytes, entry: Entry | None, *, quiet: bool = False) -> StoredRecord | None:
        if entry is None:
            return None
        try:
            record = self._decode(flow, entry.data)
        except InvalidState as error:
            if not quiet:
                log.error("Record %s is unreadable: %s. Every worker needs the same keys.", flow.hex(), error.cause)
            record = None
        return StoredRecord(entry.version, record, entry.age, entry.doubtful)

    async def _trip(self, trip: Any) -> Any:
        start = time.perf_counter()
        try:
            if not self._can_hang:
                return await trip
            async with asyncio.timeout(_DEADLINE):
                return await trip
        except Exception as error:
            log.error("The store failed: %s", str(error) if isinstance(error, StoreError) else type(error).__name__)
            raise (NoRoom if isinstance(error, StoreFull) else Refused)("store_unavailable") from None
        finally:
            add_store_time(time.perf_counter() - start)
