"""One hand-written server, on each Python framework. `tests/js/teller.ts` is its twin.

Each effect is a line in the file `TELLER_EFFECTS`. Its guard is in `teller_rules.py`.
"""

import asyncio
import os
import sys
from typing import Annotated

import mcp_types as types
import uvicorn
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Context
from pydantic import Field

from examples.rig.serving import bearer_auth, port
from mrtr_state import protect
from mrtr_state.adapters.asgi import GuardMiddleware
from tests.servers.teller_steps import payout, refund

FORM = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
Count = Annotated[int | None, Field(le=8)]


def question(tag):
    request = types.ElicitRequest(params=types.ElicitRequestFormParams(message="How many?", requested_schema=FORM))
    return types.InputRequiredResult(input_requests={"count": request}, request_state=f"plain {tag}")


async def work(tag, state, answers, progress, seconds=0, ask=True, fail=False, **_):
    """A question, or the text of the reply. The effect comes before the wait."""
    answers = {key: each if isinstance(each, dict) else each.model_dump() for key, each in (answers or {}).items()}
    answer = answers.get("count")
    if ask and answer is None:
        return question(tag)
    if answer and answer["action"] != "accept":
        return f"heard {answer['action']}"
    with open(os.environ["TELLER_EFFECTS"], "a") as effects:
        effects.write(f"{tag} {answer['content']['count'] if answer else 0}\n")
    await progress(1)
    await asyncio.sleep(seconds)
    if fail:
        raise RuntimeError("The till is stuck.")
    saw = " ".join(f"{key}({' '.join(each.get('content') or ())})" for key, each in answers.items())
    return f"state {state}, saw {saw}, receipt {os.urandom(4).hex()}"


def decorated(server, context):
    """MCPServer and FastMCP take the same functions."""

    async def run(ctx, tag, **options):
        return await work(tag, ctx.request_state, ctx.input_responses, ctx.report_progress, **options)

    @server.tool()
    async def act(
        ctx: context, tag: str, seconds: float = 0, ask: bool = True, fail: bool = False, count: Count = None
    ) -> str | types.InputRequiredResult:
        return await run(ctx, tag, seconds=seconds, ask=ask, fail=fail)

    @server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
    async def peek(tag: str, idempotency_key: str = "") -> str:
        return os.urandom(4).hex()

    @server.prompt()
    async def brief(ctx: context, tag: str) -> str | types.InputRequiredResult:
        return await run(ctx, tag)

    @server.resource("note://{tag}")
    async def note(ctx: context, tag: str) -> str | types.InputRequiredResult:
        return await run(ctx, tag)

    if os.environ.get("TELLER_STEPS"):
        server.tool()(refund)
        server.tool()(payout)
    return server


def low_level():
    async def run(ctx, params, arguments, finish):
        state, answers = params.request_state, params.input_responses
        done = await work(state=state, answers=answers, progress=ctx.session.report_progress, **arguments)
        return finish(done) if isinstance(done, str) else done

    async def list_tools(ctx, params):
        """One tool a page."""
        if params and params.cursor:
            schema = {"type": "object", "properties": {"count": {"type": "integer", "maximum": 8}}}
            return types.ListToolsResult(tools=[types.Tool(name="act", input_schema=schema)])
        peek = types.Tool(name="peek", input_schema={"type": "object"}, annotations={"read_only_hint": True})
        return types.ListToolsResult(tools=[peek], next_cursor="more")

    async def call_tool(ctx, params):
        def say(text, is_error=False):
            return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)

        if params.name == "refund":
            return say(await refund(**params.arguments))
        if params.name == "payout":
            try:
                return say(await payout(**params.arguments))
            except TimeoutError:
                return say("The bank timed out.", True)
        try:
            return say(os.urandom(4).hex()) if params.name == "peek" else await run(ctx, params, params.arguments, say)
        except RuntimeError as error:
            return say(str(error), True)

    async def get_prompt(ctx, params):
        def say(text):
            return types.GetPromptResult(messages=[{"role": "user", "content": types.TextContent(text=text)}])

        return await run(ctx, params, params.arguments, say)

    async def read_resource(ctx, params):
        def say(text):
            return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text=text)])

        return await run(ctx, params, {"tag": params.uri.removeprefix("note://")}, say)

    return Server(
        "teller",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_get_prompt=get_prompt,
        on_read_resource=read_resource,
    )


def app(kind, guard):
    if kind == "asgi":
        return GuardMiddleware(low_level().streamable_http_app(), guard, principal_header="x-user")
    if kind == "lowlevel":
        protect(server := low_level(), guard)
        return server.streamable_http_app(**bearer_auth())
    if kind == "mcpserver":
        protect(server := decorated(MCPServer("teller", log_level="WARNING", **bearer_auth()), Context), guard)
        return server.streamable_http_app()

    import fastmcp.server.auth

    class NameAsToken(fastmcp.server.auth.TokenVerifier):
        async def verify_token(self, token):
            return fastmcp.server.auth.AccessToken(token=token, client_id="test", scopes=[], claims={"sub": token})

    protect(server := decorated(fastmcp.FastMCP("teller", auth=NameAsToken()), fastmcp.Context), guard)
    return server.http_app()


if __name__ == "__main__":
    from tests.servers.teller_rules import guard

    uvicorn.run(app(sys.argv[1], guard), port=port(), log_level="warning")
