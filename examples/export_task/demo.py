"""Calls the task twice with one key, and prints what was really sent."""

import asyncio

from fastmcp import Client

from .server import sent, server


async def user(message: str, *_: object) -> dict[str, bool]:
    print(f"{message} Yes.")
    return {"send": True}


async def main() -> None:
    async with Client(server, elicitation_handler=user) as client:
        for _ in range(2):
            print((await client.call_tool("export", {"month": "2027-01", "idempotency_key": "jan"})).data)
    print(f"Reports sent: {len(sent)}")


asyncio.run(main())
