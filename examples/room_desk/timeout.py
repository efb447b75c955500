"""The demo's last scene: a client gives up on a slow call, and sends it again."""

import asyncio
import os

from mcp import Client, StdioServerParameters, stdio_client

from examples.rig.processes import ROOT

from .caterer import db


def lunches(room: str) -> int:
    return len(db.run("SELECT * FROM lunches WHERE room = ?", room))


async def order_twice(room: str, command: list[str]) -> tuple[int, str]:
    """How many lunches were ordered, and what the second call was told."""
    database = os.environ["EXAMPLE_DB"]
    env = {"EXAMPLE_DB": database, "HOME": os.path.dirname(database)}  # `wrap` remembers under HOME.
    server = StdioServerParameters(command=command[0], args=command[1:], cwd=ROOT, env=env)
    async with Client(stdio_client(server)) as client:
        first = asyncio.create_task(client.call_tool("order_lunch", {"room": room}))
        while not (lunches(room) or first.done()):
            await asyncio.sleep(0.01)
        first.cancel()
        again = await client.call_tool("order_lunch", {"room": room})
    return lunches(room), (again.meta or {}).get("mrtr-state/reason", "ordered")


async def scene(interpreter: str) -> bool:
    bare = [interpreter, "-m", "examples.room_desk.caterer"]
    wrapped = [interpreter, "-m", "mrtr_state", "wrap", "--repeat-window", "60", "--", *bare]
    print("\nA stdio server with no keys. One lunch is ordered, the call times out, and the client sends it again:")
    for title, room, command in [("bare", "basalt", bare), ("wrap --repeat-window 60", "cinder", wrapped)]:
        count, told = await order_twice(room, command)
        print(f"{title:34}{'1 lunch' if count == 1 else f'{count} lunches (!)':24}second call: {told}")
    return count == 1
