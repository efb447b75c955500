"""Room Desk as straight-line code."""

from mcp.server import MCPServer

from examples.rig.serving import bearer_auth, serve
from mrtr_state import Flow, interactive, protect

from .rooms import Key, book, check_availability

server = MCPServer("room-desk", **bearer_auth())
server.tool()(check_availability)
protect(server)


@server.tool()
@interactive
async def book_room(flow: Flow, date: str, attendees: int, room: str | None = None, idempotency_key: Key = None) -> str:
    """Book a meeting room."""
    free = check_availability(date, attendees)
    room = await flow.choose("room", "Which room?", free, fallback=room, ask_if_one=False)
    await flow.step("book", book, room, date)
    return f"Booked {room}."


if __name__ == "__main__":
    serve(server)
