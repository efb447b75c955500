"""The public packages, and the frameworks that they must not load."""

PACKAGES = ["mrtr_state", "mrtr_state.stores", "mrtr_state.testing", "mrtr_state.adapters.asgi", "mrtr_state.approvals"]
FRAMEWORKS = {"mcp", "mcp_types", "fastmcp", "starlette", "uvicorn", "aiohttp", "yarl", "anyio", "httpx2"}
