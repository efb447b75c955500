"""`Call.destructive` is right in each function that can read it, on a call with no token, key or gate."""

import fastmcp
import httpx2
import pytest
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp_types import ToolAnnotations

from examples.rig.wire import Reply, request
from mrtr_state import Flow, Guard, Policy, interactive, protect
from mrtr_state.adapters.asgi import GuardMiddleware
from tests.integration.promises.ways import Wrap, wrap_command
from tests.servers.reading_rules import READERS, guard_with

REFUSALS = {"authorize": "forbidden", "policy": "key_required", "idempotency_key": "key_required"}
each_reader = pytest.mark.parametrize("reader", READERS)
each_framework = pytest.mark.parametrize("framework", [MCPServer, fastmcp.FastMCP])


def desk(framework, tool=None):
    def done() -> str:
        return "Done."

    server = framework("desk")
    server.tool(name="peek", annotations=ToolAnnotations(read_only_hint=True))(tool or done)
    server.tool(name="act")(tool or done)
    return server


def peek_then_act():
    return [request("tools/call", {"name": name, "arguments": {"tag": "x"}}, None) for name in ("peek", "act")]


async def said_by(server, guard):
    """For each tool, the reason for which it was refused, or else its text."""
    protect(server, guard)
    said = []
    async with Client(getattr(server, "_mcp_server", server)) as client:
        for name in ("peek", "act"):
            try:
                result = await client.call_tool(name, {})
                said.append((result.meta or {}).get("mrtr-state/reason") or result.content[0].text)
            except MCPError as error:
                said.append(error.data["reason"])
    return said


@each_reader
@each_framework
async def test_on_a_protected_server(framework, reader):
    assert await said_by(desk(framework), guard_with(reader)) == ["Done.", REFUSALS[reader]]


@each_framework
async def test_in_a_flow(framework):
    @interactive
    async def tell(flow: Flow) -> str:
        return str(flow.call.destructive)

    assert await said_by(desk(framework, tell), Guard()) == ["False", "True"]


@each_framework
async def test_in_a_function_that_decides_whether_to_confirm(framework):
    guard = Guard(policy=Policy(confirm=lambda call: call.destructive))
    assert await said_by(desk(framework), guard) == ["Done.", "declined"]


@each_reader
async def test_under_the_asgi_middleware(reader):
    app = desk(MCPServer).streamable_http_app(json_response=True)
    transport = httpx2.ASGITransport(GuardMiddleware(app, guard_with(reader)))
    async with app.router.lifespan_context(app), httpx2.AsyncClient(transport=transport) as http:
        sent = [await http.post("http://127.0.0.1:1/mcp", json=body, headers=head) for body, head in peek_then_act()]
    peek, act = (Reply(response.json()) for response in sent)
    assert (peek.text, act.reason) == ("Done.", REFUSALS[reader])


@each_reader
async def test_under_wrap(reader, tmp_path):
    command = wrap_command(("--guard", "tests.servers.reading_rules:guard"), "tests/js/teller.ts")
    with Wrap(command, {"READER": reader, "TELLER_EFFECTS": str(tmp_path / "effects")}) as wrap:
        peek, act = [await wrap.exchange(body) for body, _ in peek_then_act()]
    assert (peek.result.get("isError"), peek.reason, act.reason) == (None, None, REFUSALS[reader])
