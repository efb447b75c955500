"""A FastMCP server whose tasks are in a real queue. Each effect is a line in `effects`, in the folder `SCENE`.

A file there such as `dies before pay` makes that happen, once. While there is a file `waits in pay`, that step does.
The worker runs one task at a time, so that a task of the tool `block` holds up the queue.
"""

import asyncio
import os
import signal
from datetime import timedelta

import uvicorn
from docket import Retry, Timeout
from fastmcp import FastMCP
from fastmcp.tools import ToolResult
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

from examples.rig.serving import port
from mrtr_state import Flow, interactive, protect
from tests.servers.faulty_rules import SCENE, guard

server = FastMCP("depot")
queue = {"url": os.environ["SCENE_QUEUE"], "name": SCENE.name, "redelivery_timeout": timedelta(seconds=1)}
server.add_extension(TasksExtension(**queue, concurrency=1))


def happens(mishap):
    try:
        (SCENE / mishap).unlink()
    except FileNotFoundError:
        return False
    return True


async def act(step: str) -> None:
    (SCENE / f"in {step}").touch()
    while (SCENE / f"waits in {step}").exists():
        await asyncio.sleep(0.02)
    if happens(f"dies before {step}"):
        os._exit(9)
    if happens(f"freezes before {step}"):
        os.kill(os.getpid(), signal.SIGSTOP)
    if happens(f"fails in {step}"):
        raise ConnectionError
    with open(SCENE / "effects", "a") as effects:
        effects.write(f"{step}\n")
    if happens(f"dies after {step}"):
        os._exit(9)


async def pay(flow: Flow, questions: int = 0, idempotency_key: str = "") -> str:
    await flow.step("hold", act, "hold")
    if questions:
        await flow.confirm("sure", "Sure?")
    await flow.step("pay", act, "pay")
    return "Paid"


@interactive(resume=True)
async def pay_later(flow: Flow) -> str:
    await flow.confirm("sure", "Sure?")
    await flow.step("pay", act, "pay")
    return "Paid"


server.tool(interactive(pay, resume=True), task=TaskConfig(mode=os.environ.get("SCENE_MODE", "optional")))
server.tool(pay_later)


@server.tool(task=True)
@interactive(resume=True)
async def hurry(flow: Flow, idempotency_key: str = "", limit: Timeout = Timeout(timedelta(seconds=2))) -> str:  # noqa: B008
    await flow.ensure("hold", act, "hold")
    await flow.step("pay", act, "pay")
    return "Paid"


@server.tool(task=True)
@interactive(resume=True)
async def give_up(flow: Flow, idempotency_key: str = "", retry: Retry = Retry(attempts=2)) -> str:  # noqa: B008
    await flow.step("hold", act, "hold")
    flow.on_failure(flow.ensure, "release", act, "release")
    await act("attempt")
    raise ConnectionError


@server.tool(task=True)
@interactive(resume=True)
async def look_first(flow: Flow, idempotency_key: str = "") -> ToolResult:
    await flow.ensure("hold", act, "hold")
    try:
        await act("look")
    except ConnectionError:
        return ToolResult("Sold out.", is_error=True)
    return ToolResult("Held")


@server.tool(task=True)
async def block() -> None:
    await act("block")


if __name__ == "__main__":
    protect(server, guard)
    uvicorn.run(server.http_app(), port=port(), log_level="warning")
