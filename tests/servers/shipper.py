"""A careless FastMCP server with real tasks. `tests/js/shipper.ts` is its twin. Effects go to `TELLER_EFFECTS`."""

import asyncio
import os
from datetime import timedelta

import mcp_types as types
import uvicorn
from docket import Retry
from docket.dependencies import current_execution
from fastmcp import Context, FastMCP
from fastmcp.server.transforms import ToolTransform
from fastmcp.tools.tool_transform import ToolTransformConfig
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension

from examples.rig.serving import port
from mrtr_state import Flow, interactive, protect
from tests.servers.shipping_rules import guard

FORM = {"type": "object", "properties": {"count": {"type": "integer", "maximum": 8}}, "required": ["count"]}
QUICK = TaskConfig(poll_interval=timedelta(milliseconds=20))

server = FastMCP("teller")
server.add_extension(TasksExtension(url=os.environ.get("SHIPPER_QUEUE"), redelivery_timeout=timedelta(seconds=1)))


async def note(tag: str, count: object, seconds: float = 0) -> str:
    with open(os.environ["TELLER_EFFECTS"], "a") as effects:
        effects.write(f"{tag} {count}\n")
    await asyncio.sleep(seconds)
    return f"shipped {count}, receipt {os.urandom(4).hex()}"


@server.tool(task=QUICK)
async def ship(
    ctx: Context, tag: str, ask: bool = True, seconds: float = 0, idempotency_key: str = ""
) -> str | types.InputRequiredResult:
    if ask and not ctx.input_responses:
        question = types.ElicitRequest(params=types.ElicitRequestFormParams(message="How many?", requested_schema=FORM))
        return types.InputRequiredResult(input_requests={"count": question}, request_state="asked")
    assert not ask or ctx.request_state == "asked"
    return await note(tag, ctx.input_responses["count"].content["count"] if ask else 0, seconds)


@server.tool(task=QUICK)
@interactive(resume=True)
async def straight(flow: Flow, tag: str, seconds: float = 0) -> str:
    await flow.step("hold", note, tag, 1)
    await flow.confirm("count", "Ship it?")
    await flow.step("book", note, tag, 2)
    return await flow.ensure("ship", note, tag, 3, seconds)


@server.tool(task=QUICK)
@interactive
async def flaky(flow: Flow, tag: str, retry: Retry = Retry(attempts=3)) -> str:  # noqa: B008
    await flow.step("hold", note, tag, 1)
    return await flow.step("try", try_thrice, tag)


async def try_thrice(tag: str) -> str:
    await note(tag, 2)
    if current_execution.get().attempt < 3:
        raise ConnectionError
    return "third time"


child = FastMCP("child")
child.tool(task=QUICK, name="ship")(ship)
child.add_transform(ToolTransform({"ship": ToolTransformConfig(name="renamed")}))
server.mount(child)

if __name__ == "__main__":
    if not os.environ.get("SHIPPER_BARE"):
        protect(server, guard)
        protect(child, guard)
    uvicorn.run(server.http_app(), port=port(), log_level="warning")
