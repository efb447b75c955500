"""A long call as a FastMCP task, which asks on the way. It needs the package fastmcp-tasks."""

import asyncio

from fastmcp import FastMCP
from fastmcp_tasks import TasksExtension

from mrtr_state import Flow, interactive, protect

server = FastMCP("exports")
server.add_extension(TasksExtension())
protect(server)
sent: list[str] = []


async def build_report(month: str) -> int:
    await asyncio.sleep(0.5)
    return 1200


async def send_report(month: str) -> None:
    sent.append(month)


@server.tool(task=True)
@interactive(resume=True)
async def export(flow: Flow, month: str, idempotency_key: str) -> str:
    """Build a month's report, and send it to the auditor."""
    rows = await flow.ensure("build", build_report, month)
    await flow.confirm("send", f"Send {rows} rows to the auditor?")
    await flow.step("mail", send_report, month)
    return "Sent."
