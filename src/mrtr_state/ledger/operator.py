"""What whoever is on call may do to a record. Each refusal is a `ValueError` that names its cause."""

import os

from ..protocol import jsontext
from .moves import may_forget, standing
from .records import Records

_WHY_NOT = {
    "missing": "The store has no such record.",
    "unreadable": "The record is unreadable. MRTR_STATE_KEYS must include the key that wrote it.",
    "running": "That leg is still running. Nothing was changed.",
    "open": "That flow waits for an answer, and goes on when it gets one. Nothing was changed.",
    "ended": "That call has ended after all, and a retry gets its result. Nothing was changed.",
}


async def free(records: Records, flow: bytes) -> None:
    seen = await records.read(flow)
    reply = jsontext.loads(seen.record.reply or b"{}") if seen and seen.record else {}
    if not (seen and may_forget(seen, failed="error" in reply)):
        raise ValueError(_WHY_NOT[standing(seen)])
    if await records.swap(flow, seen.version, os.urandom(16), None) is not True:
        raise ValueError("The record has just changed. Nothing was freed: check its outcome again.")
