"""The records of a task's runs, where the guard stands in the worker. Each is a leg, claimed under its number."""

import os

import msgspec

from ..core.ledger.ledger import progress, unknown
from ..core.ledger.moves import standing
from ..core.ledger.records import Checkpoint, Record, Records, StoredRecord
from ..core.ledger.revisions import stop_dead_leg
from ..core.protocol import Json, Refused, Value, jsontext, outcomes, replace
from ..core.tokens import Binding, Continuation, from_base64, pack, to_base64
from .state import SHORTEST_LIFETIME, Task, TaskRecords, with_margin
from .wire import TOOL_CALL

_FIRST_ATTEMPT = (1).to_bytes(8)
_unpack = msgspec.msgpack.Decoder(Continuation).decode


class Run(Value, frozen=True):
    number: int
    key: bytes
    seen: StoredRecord | None

    @property
    def record(self) -> Record | None:
        return self.seen.record if self.seen else None

    @property
    def reply(self) -> Json | None:
        return self.record.kept_reply() if self.record else None

    @property
    def is_alive(self) -> bool:
        return self.seen is not None and self.seen.alive

    @property
    def has_asked(self) -> bool:
        return outcomes.is_question(self.reply or {})

    @property
    def is_stopped(self) -> bool:
        """Whether the guard has ended it, so that any delivery of it gets `outcome_unknown`."""
        return self.record is not None and self.record.handle_in_doubt

    @property
    def remark(self) -> str:
        """What the guard knows of its failure. Of a function that raises, the queue has only the exception."""
        reply, plain = self.reply or {}, outcomes.crash()["error"]["message"]
        if self.is_stopped and self.record and self.record.checkpoint:
            return progress(self.record)
        if outcomes.is_success(self.reply):
            return "The tool itself had finished, so the call may have taken effect."
        message: str = reply.get("error", {}).get("message", "")
        return message.removeprefix(plain).strip() if message.startswith(plain) else ""

    @property
    def may_have_succeeded(self) -> bool:
        """False only on the record's word. It may be missing, or have had no room for the reply."""
        if self.record is None:
            return True
        if self.record.phase != "ended" or self.record.closure:
            return False
        return self.reply is None or outcomes.is_success(self.reply)


class Runs:
    def __init__(self, tasks: TaskRecords, records: Records) -> None:
        self._tasks, self._records = tasks, records

    async def read(self, id: str, number: int) -> Run:
        key = self._tasks.run_key(id, number)
        return Run(number, key, await self._records.read(key))

    async def latest(self, id: str, task: Task | None) -> Run:
        """The task's record only says where to begin: a worker of an earlier release does not keep it up."""
        run = await self.read(id, task.state.run if task else 1)
        while run.has_asked:
            following = await self.read(id, run.number + 1)
            if following.record is None or following.record.about is None:  # It never began.
                break
            run = following
        return run

    def seal(self, id: str, number: int, continuation: Continuation) -> str:
        """The state that the queue keeps for that run, and that no other can use."""
        return to_base64(self._records.ring.encrypt(self._purpose(id, number), pack(continuation)))

    def unseal(self, id: str, number: int, state: str | None) -> Continuation:
        return _unpack(self._records.ring.decrypt(self._purpose(id, number), from_base64(state)))

    def _purpose(self, id: str, number: int) -> bytes:
        return b"mrtr-state task state " + self._tasks.run_key(id, number)

    async def list_if_unfinished(self, id: str, run: Run) -> Run:
        """Its question will get no answer, so no code runs for the undos or the doubt that it leaves."""
        if not (run.seen and run.record and run.reply and run.has_asked) or run.record.is_stuck or run.record.moved_to:
            return run
        left = self.unseal(id, run.number + 1, run.reply["result"]["requestState"])
        if not (left.undos or left.has_doubt):
            return run
        checkpoint = replace(run.record.checkpoint or Checkpoint(b"", None), undos=left.undos)
        stuck = replace(run.record, is_stuck=True, checkpoint=checkpoint)
        await self._records.swap(run.key, run.seen.version, os.urandom(16), stuck)
        return await self.read(id, run.number)

    async def stop_if_dead(self, run: Run, flow: bytes | None) -> Run:
        """Its reply names `flow`, the record of the task's key, if there is one."""
        if run.seen is None or standing(run.seen) != "dead":
            return run
        reply = _in_doubt(flow or run.key, run.record)
        return replace(run, seen=await stop_dead_leg(self._records, run.key, run.seen, reply))

    async def bar(self, id: str, number: int, task: Task | None, flow: bytes | None) -> None:
        """Stop a run before it begins. Without a key's record to stand for it, it is listed itself."""
        key, binding = self._tasks.run_key(id, number), task.record.binding if task else Binding(b"", b"", b"")
        retain = with_margin(task.record.retain if task else SHORTEST_LIFETIME)
        barred = Record("ended", binding, retain, reply=jsontext.dumps(_in_doubt(flow or key, None)))
        barred = replace(barred, handle_in_doubt=True, moved_to=flow)
        if task and not flow:
            barred = replace(barred, about=task.record.about)
        found = await self._records.swap(key, None, os.urandom(16), barred)
        if found is not True and not Run(number, key, found).is_stopped:
            raise Refused("in_progress", "Its task is still running.")

    async def inherit(self, id: str, task: Record, dead: Record) -> None:
        """The first run of a new task finds the leg that its call took over, and takes it over in turn."""
        assert dead.checkpoint
        run = Record("running", task.binding, with_margin(task.retain), answered=_FIRST_ATTEMPT, about=task.about)
        run = replace(run, resumes=dead.resumes, checkpoint=dead.checkpoint)
        if await self._records.swap(self._tasks.run_key(id, 1), None, os.urandom(16), run) is not True:
            raise Refused("store_unavailable")


def _in_doubt(named: bytes, run: Record | None) -> Json:
    refused = unknown(named, "its task stopped without a result", progress(run))
    return outcomes.refusal(TOOL_CALL, refused)
