"""A slow stdio server that has never heard of mrtr-state."""

import time

from mcp.server import MCPServer

from examples.rig.database import Database

server = MCPServer("caterer", log_level="CRITICAL")
db = Database("CREATE TABLE IF NOT EXISTS lunches (room TEXT)")


@server.tool()
def order_lunch(room: str) -> str:
    """Order lunch for a meeting room."""
    db.run("INSERT INTO lunches VALUES (?)", room)
    time.sleep(0.5)
    return "Ordered."


if __name__ == "__main__":
    server.run("stdio")
