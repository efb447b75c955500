"""A task's record. Each change is a swap to a new version, so of two answers one wins."""

import os
from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from ..core.config import Config
from ..core.idempotency import record_info
from ..core.ledger.ledger import LOOKS, Ledger
from ..core.ledger.records import Record, StoredRecord
from ..core.protocol import CAPABILITIES, Call, Json, Refused, Value, jsontext, replace
from ..core.tokens import Binding, digest, text_digest

RENEWALS = 8
"""In one lifetime of a task. Its key and its runs are kept longer by the time between two."""
SHORTEST_LIFETIME = 86_400
_FOR_EVER = 1000 * 365 * 86_400


TaskRecord = Record
"""Its `task` holds a `TaskState`, and its `retain` is the task's lifetime."""


class TaskState(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    variant: str
    principal: str | None
    arguments: Any
    meta: Any
    flow: str = ""
    """The record that replays its handle, until that has the final result."""
    retain: float = 0
    """For how long that record then keeps it."""
    held: Json = {}
    """Valid answers to a part of the open questions."""
    again: dict[str, tuple[str, str]] = {}
    """By the server's key: the key under which a question is asked again, and why."""
    tries: int = 0
    won: Json = {}
    """Answers that the server may not have yet."""
    send_at: int = 0
    """When to send those again."""
    closed: tuple[str, ...] = ()
    """The latest keys that have been won."""
    gave_up: Json | None = None
    """The result, if the guard has ended the task."""
    yeses: tuple[str, ...] = ()
    """The client's keys of the latest answers that won, where those were no refusal."""
    created: float | None = None
    """Its `createdAt` in seconds, which tells it from another task with its id."""
    renewed: int = 0
    """When the record in `flow` was last given the task's lifetime."""
    run: int = 1
    """The number of the latest run of its function, where the guard stands in the worker."""
    acted: bool = False
    """Whether a step had begun before that run."""
    key_prefix: str = ""
    """Before its questions' keys, if an older task had its id. An answer that was meant for that one then fits none."""
    withheld: tuple[str, ...] = ()
    """Keys that had been won when its owner asked it to stop. Their answers are not sent again."""


class Task(Value, frozen=True):
    id: str
    seen: StoredRecord
    record: TaskRecord
    state: TaskState

    @property
    def key_record(self) -> bytes | None:
        """The id of its idempotency key's record, until that has the result."""
        return bytes.fromhex(self.state.flow) if self.state.flow and self.state.retain else None

    def call(self, now: Call) -> Call:
        """The call that made it, with the headers of the request that has come now."""
        state, declared = self.state, self.state.meta.get(CAPABILITIES)
        fields = {"principal": state.principal, "variant": state.variant, "meta": state.meta, "headers": now.headers}
        return Call("tools/call", state.name, state.arguments, capabilities=declared, **fields)

    def is_described_by(self, account: Json) -> bool:
        """False if the server has used the id again. A server may round a time to seconds when it stores it."""
        created = _created(account)
        return created is None or self.state.created is None or abs(created - self.state.created) <= 1


class TaskRecords:
    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._config, self._ledger, self._records = config, ledger, ledger.records

    def key(self, id: str) -> bytes:
        return digest("task", self._config.bound_to.hex(), id)

    def run_key(self, id: str, number: int) -> bytes:
        """Of the record of one run of the task's function."""
        return digest("task run", self.key(id).hex(), number)

    def new(self, handle: Json, call: Call, flow: bytes, retain: float) -> TaskRecord:
        """The record of the task that `call` has made. `flow` and `retain` are of the call's own record."""
        now = self._ledger.now()
        state = TaskState(
            call.name, call.variant, call.principal, dict(call.arguments), dict(call.meta), flow.hex(), retain
        )
        state = replace(state, created=_created(handle), renewed=now)
        binding = Binding(self._config.bound_to, text_digest(call.principal), b"")
        began = replace(record_info(call, self._config.policy_for(call)), began=now)
        return TaskRecord("ended", binding, max(retain, lifetime(handle)), about=began, task=_dump(state))

    async def create(self, id: str, record: TaskRecord) -> None:
        version = os.urandom(16)
        found = await self._records.swap(self.key(id), None, version, record)
        if found is not True:  # A server that has restarted may use an id again.
            state = replace(_load(record), key_prefix=f"{version.hex()[:8]}-")
            record = replace(record, task=_dump(state))
            found = await self._records.swap(self.key(id), found.version if found else None, version, record)
        if found is not True:
            raise Refused("store_unavailable")

    async def exists(self, id: str) -> bool:
        """Also if it cannot be read."""
        return await self._records.read(self.key(id)) is not None

    async def load(self, id: str) -> Task | None:
        seen = await self._records.read(self.key(id))
        if not (seen and seen.record and seen.record.task):
            return None
        return Task(id, seen, seen.record, _load(seen.record))

    async def change(self, task: Task, **changes: Any) -> Task | None:
        """`None` if someone else changed it first."""
        state, version = replace(task.state, **changes), os.urandom(16)
        record = replace(task.record, task=_dump(state))
        if await self._records.swap(self.key(task.id), task.seen.version, version, record) is not True:
            return None
        return replace(task, seen=StoredRecord(version, record), record=record, state=state)

    async def update(self, task: Task, changes: Callable[[TaskState], Json], *, retain: float = 0) -> Task:
        """Make the changes, to whatever others have made of the task meanwhile. It is kept for at least `retain`."""
        current: Task | None = task
        for _ in range(LOOKS):
            if current is None or current.state.created != task.state.created:
                break
            longer = replace(current.record, retain=max(retain, current.record.retain))
            if changed := await self.change(replace(current, record=longer), **changes(current.state)):
                return changed
            current = await self.load(task.id)
        raise Refused("in_progress")


def with_margin(lifetime: float) -> float:
    return lifetime + lifetime / RENEWALS


def lifetime(account: Json) -> float:
    """For how long to keep a task, by the server's word. A task can outlive its `ttlMs`, so the margin is wide."""
    stated = account.get("ttlMs")
    if not isinstance(stated, int | float):  # Null means no limit, and some servers leave a null out.
        return _FOR_EVER
    return max(SHORTEST_LIFETIME, min(2 * stated, 1000 * _FOR_EVER) / 1000)


def _created(account: Json) -> float | None:
    try:
        return datetime.fromisoformat(account["createdAt"]).timestamp()
    except (KeyError, TypeError, ValueError):
        return None


def _load(record: TaskRecord) -> TaskState:
    assert record.task
    return msgspec.convert(jsontext.loads(record.task), TaskState)


def _dump(state: TaskState) -> bytes:
    return jsontext.dumps(msgspec.structs.asdict(state))
