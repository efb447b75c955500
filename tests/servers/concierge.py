"""`@interactive` handlers of every kind, for real clients."""

import sys

from mcp.server import MCPServer

from examples.rig.serving import port, serve
from mrtr_state import Flow, interactive, protect


def concierge(server, effects):
    async def note(what: str) -> int:
        effects.append(what)
        return len(effects)

    @server.tool()
    @interactive
    async def book(flow: Flow, tags: list[str], room: str | None = None, idempotency_key: str = "") -> str:
        tags.append("seen")
        room = await flow.choose("room", "Which room?", ["basalt", "cinder"], fallback=room)
        number = await flow.step("book", note, room)
        return f"Booking {number}: {room}, {len(tags)} tags."

    @server.tool()
    @interactive
    async def everything(flow: Flow) -> list[str]:
        await flow.visit("pay", "Pay.", "https://bank.example.com/1", done=lambda: True)
        roots = await flow.roots("roots")
        return [roots.roots[0].uri, (await flow.sample("idea", "Hi", max_tokens=5)).text]

    @server.tool()
    @interactive
    async def nag(flow: Flow) -> str:
        for number in range(99):
            await flow.confirm(f"sure {number}", "Sure?")
        return "Done."

    @server.prompt()
    @interactive
    async def greet(flow: Flow, name: str) -> str:
        return f"{await flow.choose('word', 'How?', ['Hello', 'Hi'])} {name}"

    @server.resource("room://{floor}")
    @interactive
    async def plan(flow: Flow, floor: str) -> str:
        return f"{await flow.choose('room', 'Which room?', ['basalt', 'cinder'])} on {floor}"

    return server


if __name__ == "__main__":
    protect(server := concierge(MCPServer("concierge"), []))
    if "--stateless" in sys.argv:
        server.run("streamable-http", port=port(), stateless_http=True)
    else:
        serve(server)
