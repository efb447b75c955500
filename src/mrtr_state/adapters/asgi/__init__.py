"""The guard in front of any ASGI app that speaks Streamable HTTP."""

from .middleware import GuardMiddleware

__all__ = ["GuardMiddleware"]
