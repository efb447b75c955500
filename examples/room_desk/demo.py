"""Starts three servers of two workers each, and prints what each really booked."""

import asyncio
import os
import secrets
import sys
import tempfile
from contextlib import ExitStack

from examples.rig.processes import python
from examples.rig.wire import Wire

from . import timeout
from .scenes import SCENES

COLUMNS = {"careless": "careless, bare SDK", "protected": "careless, protected", "straight": "@interactive"}


async def table(urls: dict[str, list[str]]) -> bool:
    print("Six people want a room. Booked:".ljust(34) + "".join(title.ljust(24) for title in COLUMNS.values()).rstrip())
    all_right = True
    async with Wire() as wire:
        for scene in SCENES:
            row = scene.title.ljust(34)
            for module in COLUMNS:
                outcome = await scene.outcome(wire, urls[module])
                row += (outcome if outcome == scene.right else f"{outcome} (!)").ljust(24)
                all_right &= outcome == scene.right or module == "careless"
            print(row.rstrip())
    print("\n(!) is a wrong outcome. The bare SDK runs with its defaults, so each worker has a key of its own.")
    return all_right


def main(interpreter: str = sys.executable) -> int:
    """`interpreter` runs the servers."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        os.environ["EXAMPLE_DB"] = f"{folder}/rooms.db"
        env = {"MRTR_STATE_KEYS": secrets.token_hex(32), "MRTR_STATE_STORE": f"sqlite:///{folder}/state.db"}
        workers = {
            module: [
                stack.enter_context(python(f"examples.room_desk.{module}", env=env, exe=interpreter)) for _ in "ab"
            ]
            for module in COLUMNS
        }
        urls = {module: [worker.ready().url for worker in pair] for module, pair in workers.items()}
        return 0 if asyncio.run(table(urls)) and asyncio.run(timeout.scene(interpreter)) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
