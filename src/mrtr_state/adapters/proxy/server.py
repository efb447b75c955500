"""A reverse proxy: `GuardMiddleware` around an app that forwards each request to the upstream."""

import contextlib
import math
import re
import signal
import socket
import sys
from typing import Any

from ...core.policy import check_seconds
from ...core.protocol import Refused
from ...guard import DRAIN_SECONDS, Guard, endpoints_of
from ..asgi.events import Broken
from ..asgi.http import Receive, Scope, Send, json_response, rejection
from ..asgi.middleware import GuardMiddleware

try:
    import uvicorn

    from .forwarder import Forwarder, end_to_end
except ImportError:
    raise ImportError("The proxy needs the proxy extra: install mrtr-state[proxy].") from None

_METADATA = re.compile(r"/\.well-known/(oauth-protected-resource|oauth-authorization-server|openid-configuration)")
_HEALTH = "/healthz"


def serve(upstream: str, guard: Guard, *, host: str, port: int, keep_alive: float, **options: Any) -> None:
    if not 0 <= port <= 65535:
        raise ValueError("The port must be between 0 and 65535.")
    check_seconds("--keep-alive", keep_alive)
    forwarder = Forwarder(upstream, endpoints_of(guard).config.ttl)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            forwarder.end_streams()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        Proxy(forwarder, guard, **options),
        host=host.strip(),
        port=port,
        timeout_keep_alive=math.ceil(keep_alive),
        ws="none",
        lifespan="on",
        access_log=False,  # A query string can hold credentials.
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn raises the signal again once it has drained.
        signal.signal(number, lambda *_: sys.exit(0))
    Server(config).run()


class Proxy:
    """Lets through the MCP endpoint and OAuth metadata, and nothing else."""

    def __init__(self, forwarder: Forwarder, guard: Guard, **options: Any) -> None:
        self._path, self._guard = forwarder.url.path, guard
        self._app = GuardMiddleware(forwarder, guard, path=self._path, **options)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path, reads = scope["path"], scope["method"] in ("GET", "HEAD", "OPTIONS")
            metadata = _METADATA.match(path)
            if path.rstrip("/") == self._path.rstrip("/"):
                path = self._path
            elif reads and path == _HEALTH:
                return await self._health(send)
            elif not (reads and metadata and path[metadata.end() :] in ("", self._path)):
                return await rejection(404, f"The MCP endpoint is {self._path}, as in the proxy's upstream URL.").send(
                    send
                )
            # Before the guard looks: `Connection: x-user` must not take away a header that it has judged.
            scope = {**scope, "path": path, "headers": end_to_end(scope["headers"])}
        with contextlib.suppress(Broken):  # The response had begun. The server cuts it short, so the client knows.
            await self._app(scope, receive, send)

    async def _health(self, send: Send) -> None:
        response = json_response(200, b'{"status":"ok"}')
        try:
            await self._guard.ping()
        except Refused:
            response = json_response(503, b'{"status":"store_unavailable"}')
        await response.send(send)
