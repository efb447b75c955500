"""A task's record. Each change is a swap to a new version, so of two answers one wins."""

import contextlib
import os
from typing import Any

import msgspec

from ..guard.config import Site
from ..guard.keys import about
from ..ledger.ledger import Ledger
from ..ledger.records import Record, Seen
from ..protocol import CAPABILITIES, Call, Json, Refused, Value, jsontext, limits, outcomes, replace
from ..tokens import Binding, digest, text_digest

_DAY = 86_400
_YEAR = 365 * _DAY


class State(msgspec.Struct, frozen=True, omit_defaults=True):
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


class Task(Value, frozen=True):
    id: str
    seen: Seen
    record: Record
    state: State

    def call(self, now: Call) -> Call:
        """The call that made it, with the headers of the request that has come now."""
        state, declared = self.state, self.state.meta.get(CAPABILITIES)
        fields = {"principal": state.principal, "variant": state.variant, "meta": state.meta, "headers": now.headers}
        return Call("tools/call", state.name, state.arguments, capabilities=declared, **fields)


class TaskRecords:
    def __init__(self, site: Site, ledger: Ledger) -> None:
        self._site, self._ledger, self._records = site, ledger, ledger.records

    def key(self, id: str) -> bytes:
        return digest("task", self._site.bound_to.hex(), id)

    @staticmethod
    def lifetime(handle: Json, retain: float) -> float:
        """A task can outlive its `ttlMs`, so the margin is wide, and each access renews it."""
        stated = handle.get("ttlMs")
        return max(_DAY, retain, min(2 * stated, 1000 * _YEAR) / 1000 if type(stated) is int else 0)

    async def create(self, id: str, call: Call, lifetime: float, flow: bytes, retain: float) -> None:
        state = State(
            call.name, call.variant, call.principal, dict(call.arguments), dict(call.meta), flow.hex(), retain
        )
        binding = Binding(self._site.bound_to, text_digest(call.principal), b"")
        began = replace(about(call), began=self._ledger.now())
        record, version = Record("ended", binding, lifetime, about=began, task=_dump(state)), os.urandom(16)
        found = await self._records.swap(self.key(id), None, version, record)
        # A server that has restarted may use an id again.
        if (
            found is not True
            and await self._records.swap(self.key(id), found.version if found else None, version, record) is not True
        ):
            raise Refused("store_unavailable")

    async def load(self, id: str) -> Task | None:
        seen = await self._records.read(self.key(id))
        if not (seen and seen.record and seen.record.task):
            return None
        return Task(id, seen, seen.record, msgspec.convert(jsontext.loads(seen.record.task), State))

    async def change(self, task: Task, **changes: Any) -> Task | None:
        """`None` if someone else changed it first."""
        state, version = replace(task.state, **changes), os.urandom(16)
        record = replace(task.record, task=_dump(state))
        if await self._records.swap(self.key(task.id), task.seen.version, version, record) is not True:
            return None
        return replace(task, seen=Seen(version, record), record=record, state=state)

    async def renew(self, task: Task) -> None:
        """Its key must last as long as it does."""
        if task.seen.age > task.record.retain / 8:
            with contextlib.suppress(Refused):
                await self._rewrite_flow(task)
                await self._records.swap(self.key(task.id), task.seen.version, task.seen.version, task.record)

    async def keep_result(self, task: Task, reply: Json) -> None:
        """From now on, a retry gets the result in place of the handle."""
        with contextlib.suppress(Refused):
            kept = jsontext.dumps(reply)
            if await self._rewrite_flow(
                task, reply=kept if len(kept) <= limits.REPLY_BYTES else None, retain=task.state.retain
            ):
                await self.change(task, flow="")

    async def _rewrite_flow(self, task: Task, **changes: Any) -> bool:
        seen = await self._records.read(flow := bytes.fromhex(task.state.flow)) if task.state.flow else None
        if not (seen and seen.record and seen.record.reply):
            return False
        if not outcomes.is_task(reply := jsontext.loads(seen.record.reply)) or reply["result"]["taskId"] != task.id:
            return True
        record = replace(seen.record, **changes)
        return await self._records.swap(flow, seen.version, os.urandom(16), record) is True


def _dump(state: State) -> bytes:
    return jsontext.dumps(msgspec.structs.asdict(state))
