"""Room Desk by hand, with the usual mistakes. Do not copy `book_room`."""

from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

from examples.rig.serving import bearer_auth, serve

from .rooms import SEATS, Key, book, check_availability

server = MCPServer("room-desk", **bearer_auth())
server.tool()(check_availability)


@server.tool()
def book_room(ctx: Context, date: str, attendees: int, idempotency_key: Key = None) -> str | InputRequiredResult:
    """Book a meeting room."""
    answer = (ctx.input_responses or {}).get("room")
    if answer and answer.action != "accept":
        return "You declined, so nothing is booked."
    free = check_availability(date, attendees)
    if not free:
        raise ToolError("No room is free.")
    if len(free) == 1:
        room = free[0]
    elif answer:
        room = (answer.content or {}).get("room", free[0])
    else:
        schema = {"type": "object", "properties": {"room": {"type": "string", "enum": [*SEATS]}}, "required": ["room"]}
        params = ElicitRequestFormParams(message=f"Which room? Free: {', '.join(free)}.", requested_schema=schema)
        return InputRequiredResult(input_requests={"room": ElicitRequest(params=params)}, request_state="asked")
    book(room, date)
    return f"Booked {room}."


if __name__ == "__main__":
    serve(server)
