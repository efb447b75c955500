"""The guard inside the official SDK's servers and FastMCP."""
