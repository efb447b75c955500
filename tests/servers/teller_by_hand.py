"""The teller with no MCP framework: plain HTTP around `Guard.handle`."""

import asyncio
import os

from aiohttp import web

from examples.rig.serving import port
from examples.rig.wire import VERSION
from mrtr_state import Call
from tests.servers.teller import work
from tests.servers.teller_rules import guard
from tests.servers.teller_steps import payout, refund

COUNT = {"type": "object", "properties": {"count": {"type": "integer", "maximum": 8}}}
TOOLS = {
    "act": {"name": "act", "inputSchema": COUNT},
    "peek": {"name": "peek", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
    "refund": {"name": "refund", "inputSchema": {"type": "object"}},
}
LISTS = {
    "server/discover": {"supportedVersions": [VERSION], "capabilities": {"tools": {}}},
    "tools/list": {"tools": list(TOOLS.values())},
}


def say(call, text, **extra):
    content = {"type": "text", "text": text}
    result = {
        "tools/call": {"content": [content]},
        "prompts/get": {"messages": [{"role": "user", "content": content}]},
        "resources/read": {"contents": [{"uri": call.name, "text": text}]},
    }[call.method]
    return {"result": {"resultType": "complete", **result, **extra}}


async def handler(call):
    if call.method in LISTS:
        return {"result": {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", **LISTS[call.method]}}
    if call.name == "peek":
        return say(call, os.urandom(4).hex())
    if call.name == "refund":
        return say(call, await refund(**call.arguments))
    if call.name == "payout":
        try:
            return say(call, await payout(**call.arguments))
        except TimeoutError:
            return say(call, "The bank timed out.", isError=True)
    arguments = call.arguments or {"tag": call.name.removeprefix("note://")}
    try:
        done = await work(state=call.state, answers=call.answers, progress=lambda _: asyncio.sleep(0), **arguments)
    except RuntimeError as error:
        return say(call, str(error), isError=True)
    return say(call, done) if isinstance(done, str) else {"result": done.model_dump(by_alias=True, exclude_none=True)}


async def post(request):
    body = await request.json()
    params = body["params"]
    call = Call(
        body["method"],
        params.get("name") or params.get("uri", ""),
        params.get("arguments", {}),
        principal=request.headers["x-user"],
        token=params.get("requestState"),
        answers=params.get("inputResponses"),
        tool=TOOLS.get(params.get("name")),
        capabilities=params["_meta"]["io.modelcontextprotocol/clientCapabilities"],
    )
    return web.json_response({"jsonrpc": "2.0", "id": body["id"], **await guard.handle(call, handler)})


if __name__ == "__main__":
    app = web.Application()
    app.router.add_post("/mcp", post)
    app.on_cleanup.append(lambda _: guard.aclose())
    web.run_app(app, host="127.0.0.1", port=port(), handler_cancellation=True, print=None)
