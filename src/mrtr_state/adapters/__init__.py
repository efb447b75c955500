"""Frameworks' requests into a `Call`, and replies back. Adapters hold no rules."""

from ..guard import Guard


def protect(server: object, guard: Guard | None = None) -> Guard:
    """Put `guard` in front of a server's tools, prompts and resources. Without one, use `Guard.from_env()`."""
    if not isinstance(guard, Guard | None):
        raise TypeError("The second argument of protect() must be a Guard.")
    # Told by name, so that a framework is imported only if its server is passed.
    ancestry = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(server).__mro__}
    if ("fastmcp", "FastMCP") in ancestry:
        from .sdk.fastmcp import FastMCPMiddleware

        return FastMCPMiddleware(server, guard).install()
    if ("mcp", "MCPServer") in ancestry:
        from .sdk.mcpserver import MCPServerMiddleware

        return MCPServerMiddleware(server, guard).install()
    if ("mcp", "Server") in ancestry and hasattr(server, "middleware"):
        from .sdk.middleware import Middleware

        return Middleware(server, guard).install()
    raise TypeError(
        f"protect() takes an MCPServer or a low-level Server of mcp 2, or a FastMCP 4 server, not "
        f"{type(server).__name__}. For an ASGI app use mrtr_state.adapters.asgi.GuardMiddleware, for a server in "
        "another language `mrtr-state proxy`, and for anything else Guard.handle."
    )
