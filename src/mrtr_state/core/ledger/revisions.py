"""Changes to a flow's record from outside its leg, for work that a queue carries on. Each is one swap."""

import os
from collections.abc import Callable

from ..protocol import Json, Refused, jsontext, outcomes, replace
from .ledger import LOOKS
from .records import Checkpoint, Record, Records, Resolution, StoredRecord


async def allow_retry(records: Records, flow: bytes, attempt: bytes, *, has_steps: bool) -> None:
    """A queue's word that an earlier attempt failed counts as an operator's would: it is good for one run."""
    while (seen := await records.read(flow)) and (record := seen.record) and record.answered < attempt:
        if seen.alive:
            raise Refused("in_progress")
        if record.phase == "ended" and (has_steps or record.handle_in_doubt or record.closure):
            return
        ruling = (record.checkpoint and record.checkpoint.ruling) or Resolution(None, is_of_a_queue=True)
        checkpoint = replace(record.checkpoint or Checkpoint(b"", b""), ruling=ruling)
        dead = replace(
            record, phase="running", reply=None, is_stuck=False, lease=0, answered=attempt, checkpoint=checkpoint
        )
        await records.swap(flow, seen.version, os.urandom(16), dead)


async def stop_dead_leg(records: Records, flow: bytes, dead: StoredRecord, reply: Json) -> StoredRecord:
    """Take the claim from a worker that may only be paused. The record keeps its checkpoint, and replays `reply`."""
    assert dead.record
    stopped = replace(dead.record, phase="ended", lease=0, reply=jsontext.dumps(reply), handle_in_doubt=True)
    version = os.urandom(16)
    if await records.swap(flow, dead.version, version, stopped) is not True:
        raise Refused("in_progress")
    return replace(dead, version=version, record=stopped)


async def keep_for(records: Records, flow: bytes, seconds: float) -> None:
    """Give a record more time, and change nothing else. One that is running renews itself."""
    seen = await records.read(flow)
    if seen and seen.record and not seen.alive:
        await records.swap(flow, seen.version, seen.version, replace(seen.record, retain=seconds, lease=0))


async def revise_handle(records: Records, flow: bytes, task: str, change: Callable[[Record], Record]) -> bool:
    """Change a record that replays this task's handle. Its leg has nothing left to do, so this ends its claim."""
    seen = await records.read(flow)
    for _ in range(LOOKS):
        if not (seen and seen.record and _holds_handle(seen.record, task)):
            return False
        record = change(replace(seen.record, phase="ended", lease=0, continuation=None))
        found = await records.swap(flow, seen.version, os.urandom(16), record)
        if found is True:
            return True
        seen = found
    raise Refused("in_progress")


def _holds_handle(record: Record, task: str) -> bool:
    reply = record.kept_reply() or {}
    return outcomes.is_task(reply) and reply["result"]["taskId"] == task
