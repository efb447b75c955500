"""Running an example server: over HTTP with `--port N`, else over stdio."""

import sys
from typing import Any

from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings


class NameAsToken:
    """Stands in for an identity provider: `alice` and `alice.2` are two bearer tokens of the user alice."""

    async def verify_token(self, token: str) -> AccessToken | None:
        user = token.partition(".")[0]
        return AccessToken(token=token, client_id="example", scopes=[], subject=user) if user.isalpha() else None


def bearer_auth() -> dict[str, Any]:
    """Arguments for `MCPServer`."""
    settings = AuthSettings.model_validate({"issuer_url": "https://auth.example.com", "resource_server_url": None})
    return {"token_verifier": NameAsToken(), "auth": settings}


def port() -> int | None:
    return int(sys.argv[sys.argv.index("--port") + 1]) if "--port" in sys.argv else None


def serve(server: MCPServer[Any]) -> None:
    if number := port():
        server.run("streamable-http", host="127.0.0.1", port=number)
    else:
        server.run("stdio")
