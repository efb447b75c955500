"""A reverse proxy: `GuardMiddleware` around an app that forwards each request to the upstream."""

import asyncio
import contextlib
import re
import signal
import socket
import sys
from typing import Any

from .. import jsontext, outcomes
from ..errors import Refused
from ..guard import DRAIN_SECONDS, Guard
from ..telemetry import log
from .asgi import GuardMiddleware
from .asgi.events import Broken
from .asgi.http import Headers, Receive, Response, Scope, Send, json_response, read_body, rejection, without
from .params import read_headers

try:
    import aiohttp
    import uvicorn
    from yarl import URL
except ImportError:
    raise ImportError("The proxy needs the proxy extra: install mrtr-state[proxy].") from None

_HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"proxy-authenticate",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
)
_METADATA = re.compile(r"/\.well-known/(oauth-protected-resource|oauth-authorization-server|openid-configuration)")
_HEALTH = "/healthz"


def serve(upstream: str, guard: Guard, *, host: str, port: int, **options: Any) -> None:
    if not 0 <= port <= 65535:
        raise ValueError("The port must be between 0 and 65535.")
    forwarder = Forwarder(upstream, guard._settings.ttl)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            forwarder.end_streams()
            await super().shutdown(sockets)

    config = uvicorn.Config(
        Proxy(forwarder, guard, **options),
        host=host.strip(),
        port=port,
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


def _end_to_end(headers: Headers) -> Headers:
    named = read_headers(headers).get("connection", "").lower().encode("latin-1").split(b",")
    return without(headers, (*_HOP_BY_HOP, *(name.strip() for name in named)))


def _failure(status: int, text: str, request: bytes) -> Response:
    return rejection(status, text, outcomes.INTERNAL_ERROR, jsontext.loads(request or b"{}").get("id"))


class Proxy:
    """Lets through the MCP endpoint and OAuth metadata, and nothing else."""

    def __init__(self, forwarder: "Forwarder", guard: Guard, **options: Any) -> None:
        self._path, self._ledger = forwarder.url.path, guard._settings.ledger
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
            scope = {**scope, "path": path, "headers": _end_to_end(scope["headers"])}
        with contextlib.suppress(Broken):  # The response had begun. The server cuts it short, so the client knows.
            await self._app(scope, receive, send)

    async def _health(self, send: Send) -> None:
        response = json_response(200, b'{"status":"ok"}')
        try:
            if self._ledger:
                await self._ledger.records.read(bytes(32))
        except Refused:
            response = json_response(503, b'{"status":"store_unavailable"}')
        await response.send(send)


class Forwarder:
    """An ASGI app that is the upstream. It never retries a POST, and never follows a redirect."""

    def __init__(self, upstream: str, timeout: float) -> None:
        try:
            self.url = URL(upstream.strip())
            if self.url.scheme not in ("http", "https") or not self.url.host or "@" in self.url.raw_authority:
                raise ValueError
            if self.url.query_string or self.url.fragment:
                raise ValueError
        except ValueError:
            raise ValueError("The upstream must read http(s)://host[:port]/path, with no password or query.") from None
        self._call_timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=timeout)
        self._stream_timeout = aiohttp.ClientTimeout(total=None, sock_connect=5)
        self._streams: set[aiohttp.ClientResponse] = set()

    def end_streams(self) -> None:
        """Streams that only listen have no end of their own, and would hold up a shutdown."""
        for listening in self._streams:
            listening.content.feed_eof()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        body = await read_body(receive)
        body = body if scope["method"] == "POST" else b""  # Only a POST's body was judged.
        listens = scope["method"] == "GET" or (b"mcp-method", b"subscriptions/listen") in scope["headers"]
        forwarding = asyncio.ensure_future(self._forward(scope, body, send, listens=listens))
        client_gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([forwarding, client_gone], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()
        finally:
            forwarding.cancel()
            client_gone.cancel()

    async def _forward(self, scope: Scope, body: bytes, send: Send, *, listens: bool) -> None:
        url = URL(f"{self.url.with_path(scope['path'])}?{scope['query_string'].decode('latin-1')}", encoded=True)
        try:
            sent = without(scope["headers"], (b"host", b"content-length", b"expect"))
            headers = [(name.decode(), value.decode()) for name, value in sent]
        except UnicodeDecodeError:
            raise rejection(400, "Headers must be ASCII or UTF-8.") from None
        timeout = self._stream_timeout if listens else self._call_timeout
        try:
            response = await self._session.request(
                scope["method"], url, data=body or None, headers=headers, timeout=timeout, allow_redirects=False
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            log.error("The upstream cannot be reached: %s.", type(error).__name__)
            text = "The server behind the proxy cannot be reached. Nothing ran: send the same request again."
            raise _failure(502, text, body) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            log.error("The upstream did not answer: %s.", type(error).__name__)
            text = "The server behind the proxy did not answer. It may have acted on the request."
            status = 504 if isinstance(error, TimeoutError) else 502
            return await _failure(status, text, body).send(send)

        async with response:
            # A Location would send the client around the proxy.
            answered = without(_end_to_end(list(response.raw_headers)), (b"date", b"location"))
            await send({"type": "http.response.start", "status": response.status, "headers": answered})
            if listens:
                self._streams.add(response)
            try:
                async for chunk in response.content.iter_any():
                    await send({"type": "http.response.body", "body": chunk, "more_body": True})
            except (aiohttp.ClientError, TimeoutError) as error:
                raise Broken(f"its response broke off with {type(error).__name__}") from None
            finally:
                self._streams.discard(response)
            await send({"type": "http.response.body"})

    async def _lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        # Servers close idle connections after 5 seconds. A call sent just then would count as `outcome_unknown`.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # One user's cookies must not go out with another's request.
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        ) as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})
