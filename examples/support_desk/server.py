"""Closing a ticket behind bearer-token authentication. A confirmation is not a permission."""

import json
from typing import Literal

from mcp.server import MCPServer
from pydantic import BaseModel, Field

from examples.rig.database import Database
from examples.rig.serving import bearer_auth, serve
from mrtr_state import Call, Flow, Guard, Policy, interactive, protect

db = Database("""
    CREATE TABLE IF NOT EXISTS agents (name TEXT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS closures (ticket TEXT, resolution TEXT, note TEXT);
""")


class Reason(BaseModel):
    resolution: Literal["solved", "duplicate", "abandoned"]
    note: str = Field("", max_length=200)


def is_agent(call: Call) -> bool:
    """Runs on every leg and every replay. The principal is the verified client, issuer and subject."""
    return bool(call.principal and db.run("SELECT 1 FROM agents WHERE name = ?", json.loads(call.principal)[2]))


def close(ticket_id: str, reason: Reason) -> None:
    db.run("INSERT INTO closures VALUES (?, ?, ?)", ticket_id, reason.resolution, reason.note)


server = MCPServer("support-desk", **bearer_auth())
# The ticket is the key: however often an agent starts again, they close it once.
once_per_ticket = Policy(idempotency_key=lambda call: call.arguments.get("ticket_id"))
protect(server, Guard.from_env(authorize=is_agent, policies={"close_support_ticket": once_per_ticket}))


@server.tool()
@interactive
async def close_support_ticket(flow: Flow, ticket_id: str) -> str:
    """Close a support ticket."""
    await flow.confirm("sure", f"Close ticket {ticket_id}?")
    reason = await flow.ask("reason", "Why is it closed?", Reason)
    await flow.step("close", close, ticket_id, reason)
    return f"Closed {ticket_id} as {reason.resolution}."


if __name__ == "__main__":
    serve(server)
