"""A session of 2025-11-25, where a question is the server's own request, and a hang-up is a notification."""

import asyncio
import contextlib
import json
import re
from typing import Annotated

import aiohttp
import fastmcp
import pytest
import uvicorn
from mcp import Client, MCPError
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp_types import CallToolRequest, CallToolRequestParams, CallToolResult, ErrorData, TaskMetadata
from pydantic import BaseModel, Field

from examples.rig.processes import free_port
from mrtr_state import Flow, Guard, Policy, interactive, protect
from mrtr_state.adapters.asgi import GuardMiddleware
from tests.clients import User
from tests.tellers import until


class Sure(BaseModel):
    sure: bool


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, port=free_port(), log_level="critical", timeout_graceful_shutdown=1))
    task = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{server.config.port}/mcp"
    finally:
        server.should_exit = True
        await task


def careless(kind, effects):
    server = fastmcp.FastMCP("desk") if kind == "fastmcp" else MCPServer("desk")
    context = fastmcp.Context if kind == "fastmcp" else Context

    @server.tool()
    async def delete(ctx: context, idempotency_key: str) -> str:
        await ctx.elicit("Sure?", Sure)
        effects.append("deleted")
        return "Deleted."

    if kind == "asgi":
        return GuardMiddleware(server.streamable_http_app(), Guard(audience="desk", wait=2), anonymous=True)
    protect(server, Guard(wait=2))
    return server.http_app() if kind == "fastmcp" else server.streamable_http_app()


async def first_event(response):
    if response.content_type == "application/json":
        return await response.json()
    async for line in response.content:
        if line.startswith(b"data: {"):
            return json.loads(line[5:])


@pytest.mark.parametrize("framework", [MCPServer, fastmcp.FastMCP])
async def test_a_cancelled_keyed_call_gets_no_more_progress(framework):
    protect(server := framework("desk"))
    context = Context if framework is MCPServer else fastmcp.Context
    effects, heard, was_cancelled = [], [], asyncio.Event()

    @server.tool()
    async def pay(ctx: context, idempotency_key: str) -> str:
        await ctx.report_progress(1)
        await was_cancelled.wait()
        await ctx.report_progress(2)
        effects.append("paid")
        return "Paid."

    async def hear(message):
        heard.append(message.params.progress)

    async def ignore(*report):
        """Only so that the call has a progress token."""

    async with Client(getattr(server, "_mcp_server", server), mode="legacy", message_handler=hear) as client:
        call = asyncio.create_task(client.call_tool("pay", {"idempotency_key": "k"}, progress_callback=ignore))
        await until(lambda: heard)
        call.cancel()
        await asyncio.sleep(0.2)
        was_cancelled.set()
        await until(lambda: effects)
        await client.list_tools()
    assert heard == [1]


@pytest.mark.parametrize("framework", [MCPServer, fastmcp.FastMCP])
async def test_the_refusal_of_a_call_that_asked_for_a_task_is_an_error(framework):
    protect(server := framework("desk"), Guard(policy=Policy(confirm=True)))

    @server.tool()
    def shred() -> None: ...

    call = CallToolRequest(params=CallToolRequestParams(name="shred", task=TaskMetadata()))
    async with Client(getattr(server, "_mcp_server", server), mode="legacy") as client:
        with pytest.raises(MCPError) as refused:
            await client.session.send_request(call, CallToolResult)
    assert (refused.value.code, refused.value.data["reason"]) == (-31000, "declined")


@pytest.mark.parametrize("kind", ["mcpserver", "fastmcp", "asgi"])
async def test_a_yes_that_comes_after_a_cancellation_does_nothing(kind):
    effects, call = [], {"name": "delete", "arguments": {"idempotency_key": "k"}}
    async with serving(careless(kind, effects)) as url, aiohttp.ClientSession() as http:
        http.headers["accept"] = "application/json, text/event-stream"

        def post(**message):
            return http.post(url, json={"jsonrpc": "2.0", **message})

        client = {"capabilities": {"elicitation": {}}, "clientInfo": {"name": "test", "version": "1"}}
        opened = await post(id=0, method="initialize", params={"protocolVersion": "2025-11-25", **client})
        http.headers.update({"mcp-session-id": opened.headers["mcp-session-id"], "mcp-protocol-version": "2025-11-25"})
        await post(method="notifications/initialized")
        question = await first_event(await post(id=1, method="tools/call", params=call))
        await post(method="notifications/cancelled", params={"requestId": 1})
        retry = await first_event(await post(id=2, method="tools/call", params=call))
        await post(id=question["id"], result={"action": "accept", "content": {"sure": True}})
        await asyncio.sleep(0.1)
    assert ("error" in retry or retry["result"]["isError"], "in_progress" in str(retry), effects) == (True, False, [])


async def test_a_client_without_the_method_cannot_be_asked():
    protect(server := MCPServer("desk"))

    @server.tool()
    @interactive
    async def pick(flow: Flow, speed: str | None = None) -> str:
        return await flow.choose("speed", "How fast?", ["post", "courier"], fallback=speed)

    async def unknown_method(context, params):
        return ErrorData(code=-32601, message="Method not found")

    async with Client(server, mode="legacy", elicitation_callback=unknown_method) as client:
        assert (await client.call_tool("pick", {"speed": "post"})).content[0].text == "post"
        assert "cannot be asked" in (await client.call_tool("pick", {})).content[0].text


class Code(BaseModel):
    code: str


@pytest.mark.parametrize("framework", [MCPServer, fastmcp.FastMCP])
@pytest.mark.parametrize(("flags", "taken"), [(re.IGNORECASE, "usd"), (0, "USD")])
async def test_an_answer_is_held_to_a_pattern_with_its_flags(framework, flags, taken):
    protect(server := framework("desk"))

    @server.tool()
    @interactive
    async def pay(
        flow: Flow, code: Annotated[str, Field(pattern=re.compile("^[A-Z]{3}$", flags))] | None = None
    ) -> str:
        return (await flow.ask("code", "Which?", Code)).code

    user = User({"code": "dollar"}, {"code": "usd"}, {"code": "USD"})
    async with Client(getattr(server, "_mcp_server", server), mode="legacy", elicitation_callback=user) as client:
        assert (await client.call_tool("pay", {})).content[0].text == taken


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_that_gives_up_between_two_steps_does_not_cut_the_handler(mode):
    protect(server := MCPServer("desk"))
    effects = []

    async def act(what: str) -> None:
        effects.append(what)
        await asyncio.sleep(0.2)

    @server.tool()
    @interactive
    async def book(flow: Flow) -> str:
        await flow.step("hold", act, "hold")
        await flow.step("book", act, "book")
        await flow.confirm("more", "More?")
        return "Booked."

    async with Client(server, mode=mode, elicitation_callback=(user := User())) as client:
        call = asyncio.create_task(client.call_tool("book", {}))
        await until(lambda: effects)
        call.cancel()
        await asyncio.sleep(0.6)
    assert (effects, user.asked) == (["hold", "book"], [])
