"""`NoEffect` from a tool without `@interactive`, on each framework."""

import fastmcp
import pytest
from mcp import Client
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from mrtr_state import Guard, NoEffect, protect


@pytest.fixture(params=[MCPServer, fastmcp.FastMCP])
def server(request):
    return request.param("desk")


async def twice(server, name="pay", guard=None):
    protect(server, guard)
    async with Client(getattr(server, "_mcp_server", server)) as client:
        return [await client.call_tool(name, {"idempotency_key": "k"}) for _ in range(2)]


class NoFunds(NoEffect):
    pass


@pytest.mark.parametrize("refusal", [NoEffect, NoFunds])
@pytest.mark.parametrize("is_async", [False, True])
async def test_it_frees_the_key(server, refusal, is_async):
    refusals = [refusal("No funds.")]

    def pay(idempotency_key: str) -> str:
        if refusals:
            raise refusals.pop()
        return "Paid."

    async def pay_async(idempotency_key: str) -> str:
        return pay(idempotency_key)

    server.tool(name="pay")(pay_async if is_async else pay)
    assert [(reply.is_error, reply.content[0].text) for reply in await twice(server)] == [
        (True, "No funds."),
        (False, "Paid."),
    ]


@pytest.mark.parametrize("is_mounted", [False, True])
async def test_it_frees_the_key_where_fastmcp_masks_errors(is_mounted):
    server, runs = fastmcp.FastMCP("desk", mask_error_details=True), []
    owner = fastmcp.FastMCP("till", mask_error_details=True) if is_mounted else server

    @owner.tool()
    def pay(idempotency_key: str) -> str:
        runs.append("pay")
        raise NoEffect("No funds.")

    if is_mounted:
        server.mount(owner)
    assert ([reply.content[0].text for reply in await twice(server)], len(runs)) == (["No funds."] * 2, 2)


@pytest.mark.parametrize("wrapper", [RuntimeError, "the framework's"])
async def test_another_error_that_it_caused_leaves_the_key_shut(server, wrapper):
    runs, own = [], ToolError if isinstance(server, MCPServer) else fastmcp.exceptions.ToolError

    @server.tool()
    def pay(idempotency_key: str) -> str:
        runs.append("paid")
        raise (wrapper if callable(wrapper) else own)("The receipt failed.") from NoEffect()

    await twice(server)
    assert runs == ["paid"]


@pytest.mark.parametrize("inner", ["tool", "once"])
@pytest.mark.parametrize("is_caught", [False, True])
async def test_that_of_an_inner_call_leaves_the_key_shut(server, inner, is_caught):
    guard, runs = Guard(), []

    def mail() -> str:
        raise NoEffect

    @server.tool()
    async def pay(idempotency_key: str) -> str:
        runs.append("paid")
        try:
            await (server.call_tool("mail", {}) if inner == "tool" else guard.once("mail", mail))
        except Exception:
            if not is_caught:
                raise
        return "Paid."

    server.tool()(mail)
    await twice(server, guard=guard)
    assert runs == ["paid"]
