"""An `@interactive` server that each earlier release can run too. Each effect is a line in `TELLER_EFFECTS`."""

import asyncio
import os

from mcp.server import MCPServer

from examples.rig.serving import serve
from mrtr_state import Flow, Guard, Policy, interactive, protect

server = MCPServer("teller", log_level="WARNING")
APPROVES = "CLERK_APPROVES" in os.environ


async def note(tag: str, number: int, seconds: float = 0) -> int:
    with open(os.environ["TELLER_EFFECTS"], "a") as effects:
        effects.write(f"{tag} {number}\n")
    await asyncio.sleep(seconds)
    return number


@server.tool()
@interactive
async def act(flow: Flow, tag: str, seconds: float = 0) -> str:
    await flow.confirm("first", "Begin?")
    held = await flow.step("hold", note, tag, 1)
    await flow.confirm("second", "Go on?")
    return f"did {held} and {await flow.step('book', note, tag, 2, seconds)}, {os.urandom(4).hex()}"


@server.tool()
async def shred(tag: str) -> int:
    return await note(tag, 0)


@server.tool()
async def mail(tag: str) -> str:
    return f"sent {await note(tag, 0)}, {os.urandom(4).hex()}"


def policy(call):
    if APPROVES:
        return Policy(approve=True)
    if call.name == "mail":
        return Policy(repeat_window=60)
    if call.name == "shred" and hasattr(Policy, "confirm"):
        return Policy(confirm=True, relay=True)
    return Policy(rerun_after_crash=str(call.arguments.get("tag")).startswith("rerun"))


if __name__ == "__main__":
    options = {"policy": policy, "lease": 1, "backend": os.environ["CLERK_BACKEND"]}
    if APPROVES:
        from tests.manager import page  # which no earlier release can import

        options["approvals"] = page(wait=0)
    protect(server, Guard.from_env(principal=lambda call: call.headers["x-user"], **options))
    serve(server)
