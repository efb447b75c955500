"""The official Python client, 1.x or 2.x, over stdio. `tests/js/stdio_client.ts` is its twin.

The first argument is JSON: `calls`, and the user's `answers`, or null for a client that cannot be asked. That one
sends each confirmation code back. The rest is the server's command. Prints what happened as JSON.
"""

import asyncio
import contextlib
import json
import sys

import mcp
from mcp import types

script, asked = json.loads(sys.argv[1]), []


async def answer(context, params):
    asked.append(params.message)
    return types.ElicitResult(action="accept", content={"confirm": script["answers"].pop(0)})


async def main():
    server = mcp.StdioServerParameters(command=sys.argv[2], args=sys.argv[3:])
    options, reasons = {} if script["answers"] is None else {"elicitation_callback": answer}, []
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(mcp, "Client"):
            client = await stack.enter_async_context(mcp.Client(server, **options))
            version = client.protocol_version
        else:
            streams = await stack.enter_async_context(mcp.stdio_client(server))
            client = await stack.enter_async_context(mcp.ClientSession(*streams, **options))
            version = (await client.initialize()).protocolVersion
        await client.list_tools()
        for name, arguments in script["calls"]:
            while True:
                result = (await client.call_tool(name, arguments)).model_dump(by_alias=True)
                meta = result["_meta"] or {}
                reasons.append(meta.get("mrtr-state/reason") or ("error" if result["isError"] else "ok"))
                if not (code := meta.get("mrtr-state/confirmation-code")):
                    break
                arguments = arguments | {"confirmation_code": code}
    print(json.dumps({"version": version, "asked": asked, "reasons": reasons}))


asyncio.run(main())
