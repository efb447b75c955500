"""One hand-written server: bare, or protected if `MRTR_STATE_STORE` is set. Its first argument is the backend."""

import os
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations

from examples.rig.serving import port
from mrtr_state import Guard, protect

FORM = {
    "type": "object",
    "properties": {"room": {"type": "string", "enum": ["basalt", "cinder"]}},
    "required": ["room"],
}

server = MCPServer("bench", log_level="WARNING")


@server.tool()
async def book(ctx: Context, date: str, attendees: int) -> str | InputRequiredResult:
    if ctx.input_responses:
        return "Booked."
    question = ElicitRequest(params=ElicitRequestFormParams(message="Which room?", requested_schema=FORM))
    return InputRequiredResult(input_requests={"room": question}, request_state="x" * 150)


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def look(date: str, attendees: int) -> str:
    return "Free."


if __name__ == "__main__":
    if os.environ.get("MRTR_STATE_STORE"):
        protect(server, Guard.from_env(backend=sys.argv[1]))
    if number := port():
        uvicorn.run(server.streamable_http_app(), port=number, log_level="warning", timeout_keep_alive=600)
    else:
        server.run("stdio")
