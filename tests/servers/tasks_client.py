"""FastMCP's own client. Arguments: the URL, the tool, and its arguments and the answers as JSON."""

import asyncio
import json
import sys

import fastmcp_tasks  # noqa: F401 - It gives the client the extension.
from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport

url, tool, arguments, answers = *sys.argv[1:3], *map(json.loads, sys.argv[3:])
asked = []


async def answer(message, *_):
    asked.append(message)
    return {"count": answers.pop(0)}


async def main():
    async with Client(StreamableHttpTransport(url, headers={"x-user": "alice"}), elicitation_handler=answer) as client:
        result = await client.call_tool(tool, arguments, raise_on_error=False)
    print(json.dumps({"asked": asked, "text": result.content[0].text}))


asyncio.run(main())
