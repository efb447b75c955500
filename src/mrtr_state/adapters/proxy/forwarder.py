"""The proxy's way to its upstream, as an ASGI app."""

import asyncio

import aiohttp
from yarl import URL

from ...core.protocol import jsontext, outcomes
from ...core.telemetry import log
from ..asgi.events import Broken
from ..asgi.http import Headers, Receive, Scope, Send, TurnedAway, read_body, rejection, without
from ..params import read_headers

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


def end_to_end(headers: Headers) -> Headers:
    named = read_headers(headers).get("connection", "").lower().encode("latin-1").split(b",")
    return without(headers, (*_HOP_BY_HOP, *(name.strip() for name in named)))


def _failure(status: int, text: str, request: bytes) -> TurnedAway:
    return rejection(status, text, outcomes.INTERNAL_ERROR, jsontext.loads(request or b"{}").get("id"))


class Forwarder:
    """It never retries a POST, and never follows a redirect."""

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
            answered = without(end_to_end(list(response.raw_headers)), (b"date", b"location"))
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
        # Servers close idle connections, gunicorn after 2 seconds. A call sent just then would be of unknown outcome.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=1)
        async with aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # One user's cookies must not go out with another's request.
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        ) as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})
