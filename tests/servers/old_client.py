"""Books a room with the 1.x client, at a URL or over stdio. Its first answer is wrong."""

import asyncio
import sys

from mcp import ClientSession, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

rooms = ["atlantis", "cinder"]


async def answer(context, params):
    return types.ElicitResult(action="accept", content={"room": rooms.pop(0)})


async def main(target, *arguments):
    stdio = StdioServerParameters(command=target, args=list(arguments))
    async with (
        stdio_client(stdio) if arguments else streamable_http_client(target) as (read, write, *_),
        ClientSession(read, write, elicitation_callback=answer) as session,
    ):
        version = (await session.initialize()).protocolVersion
        print(version, (await session.call_tool("book", {"tags": []})).content[0].text)


asyncio.run(main(*sys.argv[1:]))
