"""A refund desk whose bank fails, on `MCPServer` or FastMCP. Each effect is a line in `effects`, in the folder `SCENE`.

A file there such as `times out in pay` makes that happen, once. The last release can run this too, without the undos.
"""

import contextlib
import dataclasses
import json
import os
import sys

import uvicorn

from examples.rig.serving import port
from mrtr_state import Flow, Guard, NoEffect, Policy, interactive, protect
from tests.servers import faulty_rules
from tests.servers.faulty_rules import SCENE

if sys.argv[1] == "fastmcp":
    from fastmcp import FastMCP
    from fastmcp.exceptions import ToolError

    server = FastMCP("depot", mask_error_details=True)
else:
    from mcp.server import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server = MCPServer("depot", log_level="CRITICAL")

IS_THIS_RELEASE = hasattr(Flow, "on_failure")


def happens(mishap):
    with contextlib.suppress(FileNotFoundError):
        (SCENE / mishap).unlink()
        return True
    return False


async def act(step: str) -> None:
    if happens(f"refuses {step}"):
        raise NoEffect(f"No {step}.")
    if happens(f"dies before {step}"):
        os._exit(9)
    with open(SCENE / "effects", "a") as effects:
        effects.write(f"{step}\n")
    if happens(f"dies after {step}"):
        os._exit(9)
    if happens(f"times out in {step}"):
        raise TimeoutError("SECRET")


@server.tool()
@interactive(resume=True)
async def pay(flow: Flow, order: str = "", plain: bool = False, asks: bool = False, idempotency_key: str = "") -> str:
    if "book" in (SCENE / "effects").read_text() and happens("checks"):
        raise NoEffect("Already refunded.")
    await flow.step("book", act, "book")
    if IS_THIS_RELEASE:
        flow.on_failure(flow.step if plain else flow.ensure, "void", act, "void")
    if asks:
        await flow.confirm("sure", "Sure?")
    try:
        await (flow.step if plain else flow.ensure)("pay", act, "pay")
    except Exception:
        if happens("is kind"):
            raise ToolError("The bank is busy.") from None
        raise
    return "Refunded."


@server.tool()
@interactive(resume=True)
async def pay_all(flow: Flow, items: int = 200, idempotency_key: str = "") -> str:
    for item in map(str, range(items)):
        with contextlib.suppress(NoEffect):
            await flow.ensure(item, act, item)
    return "Refunded."


if __name__ == "__main__":
    policy = Policy(**json.loads(os.environ["SCENE_POLICY"]))
    if IS_THIS_RELEASE:
        policy = dataclasses.replace(policy, label=lambda call: call.arguments.get("order"))
    protect(server, Guard.from_env(**faulty_rules.SETTINGS | {"policy": policy}))
    uvicorn.run(server.http_app() if sys.argv[1] == "fastmcp" else server.streamable_http_app(), port=port())
