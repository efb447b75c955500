"""What whoever is on call may see of a record, and do to it. Each refusal is a `ValueError` that names its cause."""

import os
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from ..protocol import Json, limits, outcomes, replace
from .moves import may_forget, may_go_on, standing
from .records import Record, Records, Resolution, StoredRecord

_WHY_NOT = {
    "missing": "The store has no such record.",
    "unreadable": "The record is unreadable. MRTR_STATE_KEYS must include the key that wrote it.",
    "running": "That leg is still running. Nothing was changed.",
    "open": "That flow waits for an answer, and goes on when it gets one. Nothing was changed.",
    "ended": "That call has ended after all, and a retry gets its result. Nothing was changed.",
}
_STUCK = ("dead", "resumable", "settled", "rolled back", "unreadable", "unknown")


def describe(flow: bytes, seen: StoredRecord, now: int) -> Json:
    """It has no arguments, answers or results."""
    about, checkpoint = (seen.record.about, seen.record.checkpoint) if seen.record else (None, None)
    steps = dict.fromkeys(checkpoint.finished if checkpoint else (), "finished")
    if checkpoint and checkpoint.doubt is not None:
        steps[checkpoint.doubt] = "running" if seen.alive else "in doubt"
        if checkpoint.ruling:
            steps[checkpoint.doubt] = "settled as not run" if checkpoint.ruling.result is None else "settled as run"
    return {
        "record": flow.hex(),
        "phase": (phase := _phase(seen, now)),
        "stuck": phase in _STUCK,
        "name": about.name if about else None,
        "principal": about.principal if about else None,
        "began": datetime.fromtimestamp(about.began // 1000, UTC).isoformat() if about else None,
        "keyed": bool(seen.record.retain) if seen.record else None,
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


async def free(records: Records, flow: bytes, *, force: bool = False) -> None:
    flow, seen = await _find(records, flow)
    if not (seen and seen.record and may_forget(seen, failed=_has_failed(seen))):
        raise ValueError(_WHY_NOT[standing(seen)])
    if (done := _done(seen.record)) and not force:
        instead = (
            "Use `mrtr-state settle` to go on from there" if standing(seen) == "dead" else "Finish the flow by hand"
        )
        raise ValueError(
            f"{done}, and would run again under new downstream keys. {instead}, or add --force. Nothing was changed."
        )
    await _write(records, flow, seen, None)


async def settle(
    records: Records, flow: bytes, step: str, result: bytes | None, now: int, *, rerun_handler: bool
) -> None:
    """`result` is JSON, or `None` for a step that did not run."""
    flow, seen = await _find(records, flow)
    if seen and standing(seen) == "ended" and _has_failed(seen):
        raise ValueError("That call has ended in a failure, and cannot go on. Finish it by hand, or use `free`.")
    if not (seen and (record := seen.record)) or standing(seen) != "dead" or seen.doubtful:
        raise ValueError(
            _WHY_NOT.get(standing(seen), "That record was freed or may be rolled back, so it cannot go on.")
        )
    if not (checkpoint := record.checkpoint) or checkpoint.state is None:
        raise ValueError("That leg left no checkpoint to go on from. Finish or undo its work by hand, or use `free`.")
    if checkpoint.doubt is not None and step.strip() != checkpoint.doubt.strip():
        raise ValueError(f"The step in doubt is {checkpoint.doubt!r}. Nothing was changed.")
    if checkpoint.doubt is None and (result is not None or step in checkpoint.finished):
        raise ValueError("No step is in doubt. To let the flow go on, name its next step with --not-run.")
    if not record.can_be_asked_for(now):
        raise ValueError(
            "No request can come for it any more: it has no key, and its token has expired. Finish it by hand."
        )
    if not (record.resumes or rerun_handler):
        raise ValueError(
            "Its handler has no resume=True, and going on runs the code outside its steps again. If that is safe, add "
            "--rerun-handler."
        )
    if result is not None and len(result) > limits.STATE_BYTES:
        raise ValueError("A result may take 1 MiB.")
    await _write(
        records, flow, seen, replace(record, lease=0, checkpoint=replace(checkpoint, ruling=Resolution(result)))
    )


async def _find(records: Records, flow: bytes) -> tuple[bytes, StoredRecord | None]:
    """The log may name a task's run that has since passed its checkpoint on."""
    seen = await records.read(flow)
    if seen and seen.record and seen.record.moved_to:
        return seen.record.moved_to, await records.read(seen.record.moved_to)
    return flow, seen


def _has_failed(seen: StoredRecord) -> bool:
    reply = seen.record.kept_reply() if seen.record else None
    is_failure = reply is not None and outcomes.is_failure(reply)
    return is_failure or (seen.record is not None and seen.record.handle_in_doubt)


def _phase(seen: StoredRecord, now: int) -> str:
    row, record = standing(seen), seen.record
    if record and record.task:
        return "task"
    if seen.doubtful and row not in ("ended", "running", "unreadable"):
        return "rolled back"
    if record and row == "dead" and may_go_on(record, now) and record.can_be_asked_for(now):
        return "settled" if record.checkpoint and record.checkpoint.ruling else "resumable"
    if row == "ended" and record and record.handle_in_doubt:
        return "unknown"
    if row == "ended" and record and (reply := record.kept_reply()) and outcomes.is_failure(reply):
        return "unknown" if outcomes.label(reply) == "outcome_unknown" else "failed"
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
    return "A step of an earlier leg has finished" if record.about and record.about.acted else ""


async def _write(records: Records, flow: bytes, seen: StoredRecord, record: Record | None) -> None:
    if await records.swap(flow, seen.version, os.urandom(16), record) is not True:
        raise ValueError("The record has just changed, so nothing was done. Look at it again.")
