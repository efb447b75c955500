"""A guard whose clock and store a test can meddle with, through files in the folder `SCENE`.

`clock` holds seconds to add. `fault` holds `[kind, n]`, for the write that has n others before it.
"""

import json
import os
import signal
import time
from pathlib import Path

from mrtr_state import Guard, Policy
from mrtr_state.stores import SQLiteStore, StoreError

SCENE = Path(os.environ["SCENE"])


class FaultyStore(SQLiteStore):
    is_cut_off = False

    async def read(self, id):
        if self.is_cut_off:
            raise StoreError("no connection")
        return await super().read(id)

    async def swap(self, id, expected, version, *args, **kwargs):
        is_a_renewal = expected == version  # How many of those come depends on the machine's speed.
        fault = None if is_a_renewal else next_fault()
        if fault == "request lost" or self.is_cut_off:
            raise StoreError("no connection")
        if fault == "dies before":
            os._exit(9)
        found = await super().swap(id, expected, version, *args, **kwargs)
        if fault == "dies after":
            os._exit(9)
        if fault == "freezes after":
            os.kill(os.getpid(), signal.SIGSTOP)
        self.is_cut_off = fault == "answer lost for good"
        if fault in ("answer lost", "answer lost for good"):
            raise StoreError("no answer")
        return found


def next_fault():
    if not (path := SCENE / "fault").exists():
        return None
    kind, writes_before = json.loads(path.read_text())
    if writes_before:
        path.write_text(json.dumps([kind, writes_before - 1]))
        return None
    path.unlink()
    return kind


SETTINGS = {
    "store": FaultyStore(str(SCENE / "state.db")),
    "audience": "depot",
    "principal": lambda call: call.meta.get("example/user"),
    "policy": Policy(**json.loads(os.environ["SCENE_POLICY"])),
    "clock": lambda: time.time() + float((SCENE / "clock").read_text()),
    "lease": 1,
    "wait": 3,
}
guard = Guard.from_env(**SETTINGS)
