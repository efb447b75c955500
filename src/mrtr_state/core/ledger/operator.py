"""What whoever is on call may see of a record, and do to it. Each refusal is a `ValueError` that names its cause."""

import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from ..protocol import Json, limits, outcomes, replace
from . import segments
from .endings import summary_of
from .moves import may_forget, may_go_on, standing
from .records import Closure, Record, Records, Resolution, StoredRecord

_WHY_NOT = {
    "missing": "The store has no such record.",
    "unreadable": "The record is unreadable. MRTR_STATE_KEYS must include the key that wrote it.",
    "running": "That leg is still running. Nothing was changed.",
    "open": "That flow waits for an answer, and goes on when it gets one. Nothing was changed.",
    "ended": "That call has ended after all, and a retry gets its result. Nothing was changed.",
}
_BY_HAND = "Finish or undo it by hand, and then say so with `mrtr-state resolve`"
_STUCK = ("dead", "resumable", "settled", "rolled back", "unreadable", "unknown")


def describe(flow: bytes, seen: StoredRecord, now: int) -> Json:
    """It has no arguments, answers or results."""
    record = seen.record
    about, checkpoint = (record.about, record.checkpoint) if record else (None, None)
    steps = dict.fromkeys(checkpoint.finished if checkpoint else (), "finished")
    if checkpoint and checkpoint.doubt is not None:
        steps |= dict.fromkeys(checkpoint.earlier_doubts, "in doubt")
        steps[checkpoint.doubt] = "running" if seen.alive else "in doubt"
        if checkpoint.ruling and not checkpoint.ruling.is_of_a_queue:
            steps[checkpoint.doubt] = "settled as not run" if checkpoint.ruling.result is None else "settled as run"
    return {
        "record": flow.hex(),
        "phase": _phase(seen, now),
        "stuck": _is_stuck(seen, now),
        "name": about.name if about else None,
        "label": about.label if about else None,
        "principal": about.principal if about else None,
        "began": datetime.fromtimestamp(about.began // 1000, UTC).isoformat() if about else None,
        "keyed": bool(record.retain) if record else None,
        "undos": checkpoint.undos if checkpoint else 0,
        "resolved": f"{record.closure.by}: {record.closure.note}" if record and record.closure else None,
        "earlier": checkpoint.unnamed if checkpoint else 0,
        "steps": steps,
    }


async def listing(records: Records, now: int) -> AsyncIterator[Json]:
    async for flow, seen in records.scan():
        if not (seen.record and (seen.record.is_window or seen.record.moved_to)):
            yield describe(flow, seen, now)


async def show(records: Records, flow: bytes, now: int) -> Json:
    flow, seen = await _find(records, flow)
    if seen is None:
        raise ValueError(_WHY_NOT["missing"])
    return describe(flow, seen, now)


async def free(records: Records, flow: bytes, now: int, *, force: bool = False) -> None:
    flow, seen = await _find(records, flow)
    if not (seen and seen.record and may_forget(seen, failed=_has_failed(seen))):
        raise ValueError(_WHY_NOT[standing(seen)])
    if (done := _done(seen.record)) and not force:
        instead = "Use `mrtr-state settle` to go on from there"
        if _why_it_cannot_go_on(seen, now):
            instead = _BY_HAND if _is_stuck(seen, now) else "Leave it as it is"
        raise ValueError(
            f"{done}, and would run again under new downstream keys. {instead}, or add --force. Nothing was changed."
        )
    await _write(records, flow, seen, None)


async def settle(
    records: Records, flow: bytes, step: str, result: bytes | None, now: int, *, rerun_handler: bool
) -> None:
    """`result` is JSON, or `None` for a step that did not run."""
    flow, seen = await _find(records, flow)
    if why := _why_it_cannot_go_on(seen, now):
        raise ValueError(f"{why} {_BY_HAND}." if seen and seen.record and _is_stuck(seen, now) else why)
    assert seen and seen.record and seen.record.checkpoint
    record, checkpoint = seen.record, seen.record.checkpoint
    if checkpoint.doubt is not None and step.strip() != checkpoint.doubt.strip():
        raise ValueError(f"The step in doubt is {checkpoint.doubt!r}. Nothing was changed.")
    if checkpoint.doubt is None and (result is not None or step in checkpoint.finished):
        raise ValueError("No step is in doubt. To let the flow go on, name its next step with --not-run.")
    if not (record.resumes or rerun_handler):
        raise ValueError(
            "Its handler has no resume=True, and going on runs the code outside its steps again. If that is safe, add "
            "--rerun-handler."
        )
    if result is not None and len(result) > limits.STATE_BYTES:
        raise ValueError("A result may take 1 MiB.")
    settled = replace(checkpoint, ruling=Resolution(result))
    await _write(records, flow, seen, replace(record, lease=0, checkpoint=settled))


async def resolve(records: Records, flow: bytes, closure: Closure, now: int) -> None:
    """End a stuck record. Its key stays shut, and nothing of it runs again."""
    flow, seen = await _find(records, flow)
    if not (seen and seen.record):
        raise ValueError(_WHY_NOT[standing(seen)])
    if not _is_stuck(seen, now):
        raise ValueError(f"That record is not stuck: its phase is {_phase(seen, now)}. Nothing was changed.")
    ended = replace(seen.record, phase="ended", lease=0, reply=None, continuation=None, answers=None, is_stuck=False)
    await _write(records, flow, seen, replace(ended, checkpoint=summary_of(ended), closure=closure))


def _why_it_cannot_go_on(seen: StoredRecord | None, now: int) -> str:
    row = standing(seen)
    if seen and row == "ended" and _has_failed(seen):
        return "That call has ended in a failure, and cannot go on."
    if not (seen and seen.record) or row != "dead" or seen.doubtful:
        return _WHY_NOT.get(row, "That record was freed or may be rolled back, so it cannot go on.")
    if seen.record.checkpoint is None or seen.record.checkpoint.state is None:
        return "That leg left no checkpoint to go on from."
    if not seen.record.can_be_asked_for(now):
        return "No request can come for it any more: it has no key, and its token has expired."
    return ""


async def _find(records: Records, flow: bytes) -> tuple[bytes, StoredRecord | None]:
    """The log may name a task's run that has since passed its checkpoint on."""
    seen = await records.read(flow)
    if seen and seen.record and seen.record.moved_to:
        return seen.record.moved_to, await records.read(seen.record.moved_to)
    return flow, seen


def _has_failed(seen: StoredRecord) -> bool:
    record = seen.record
    assert record
    reply = record.kept_reply()
    is_failure = reply is not None and outcomes.is_failure(reply)
    return is_failure or record.handle_in_doubt or record.is_stuck or record.closure is not None


def _is_stuck(seen: StoredRecord, now: int) -> bool:
    return _phase(seen, now) in _STUCK or (seen.record is not None and seen.record.is_stuck)


def _phase(seen: StoredRecord, now: int) -> str:
    row, record = standing(seen), seen.record
    if record and (record.task or record.closure):
        return "task" if record.task else "resolved"
    if seen.doubtful and row not in ("ended", "running", "unreadable"):
        return "rolled back"
    if record and row == "dead" and may_go_on(record, now) and record.can_be_asked_for(now):
        return "settled" if record.checkpoint and record.checkpoint.ruling else "resumable"
    if record and row == "ended" and _has_failed(seen):
        return "unknown" if record.handle_in_doubt or outcomes.is_unknown(record.kept_reply()) else "failed"
    return row


def _done(record: Record) -> str:
    checkpoint = record.checkpoint
    if record.handle_in_doubt and record.phase == "running":
        return "It made a task, which a retry would look up. That may have run"
    if checkpoint and checkpoint.finished:
        return f"Step {checkpoint.finished[-1]!r} has finished"
    if checkpoint and checkpoint.ruling and checkpoint.ruling.result is not None:
        return f"Step {checkpoint.doubt!r} is settled as run"
    if checkpoint and checkpoint.doubt is not None and checkpoint.repeatable:
        return f"Step {checkpoint.doubt!r}, which a retry would finish, may have run"
    if checkpoint and checkpoint.earlier_doubts:
        return f"Step {checkpoint.earlier_doubts[-1]!r} may have run"
    return "A step of an earlier leg has finished" if record.about and record.about.acted else ""


async def _write(records: Records, flow: bytes, seen: StoredRecord, record: Record | None) -> None:
    if await records.swap(flow, seen.version, os.urandom(16), record) is not True:
        raise ValueError("The record has just changed, so nothing was done. Look at it again.")
    await segments.remove(records, segments.named_by(seen.record) - segments.named_by(record))
