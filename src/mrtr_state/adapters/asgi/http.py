"""ASGI's types, and whole requests and responses in it."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from ...core.protocol import NotRun, outcomes
from ..jsonrpc import INVALID_REQUEST, REQUEST_BYTES, envelope

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

_FRAMING = (b"content-length", b"content-type", b"transfer-encoding")


class TurnedAway(NotRun):
    """An HTTP response to give in place of running the request."""

    def __init__(self, status: int, headers: Headers, body: bytes) -> None:
        super().__init__(status)
        self.status, self.headers, self.body = status, headers, body

    async def send(self, send: Send) -> None:
        headers = [*without(self.headers, (b"content-length", b"transfer-encoding"))]
        headers.append((b"content-length", b"%d" % len(self.body)))
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


def json_response(status: int, body: bytes, headers: Iterable[tuple[bytes, bytes]] = ()) -> TurnedAway:
    return TurnedAway(status, [*without(headers, _FRAMING), (b"content-type", b"application/json")], body)


def rejection(status: int, message: str, code: int = INVALID_REQUEST, id: object = None) -> TurnedAway:
    return json_response(status, envelope(id, outcomes.error(code, message)))


def without(headers: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    dropped = set(names)
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def media_type(headers: dict[str, str]) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_body(receive: Receive) -> bytes:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > REQUEST_BYTES:
            raise rejection(413, "A request may take 16 MiB.")
        if not message.get("more_body"):
            return bytes(body)
    raise rejection(400, "The request's body is incomplete.")


def with_body(scope: Scope, body: bytes, afterwards: Receive) -> tuple[Scope, Receive]:
    """The request with another body. Once that is read, `afterwards` says when the client is gone."""
    headers = without(scope["headers"], _FRAMING)
    headers += [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await afterwards()

    return {**scope, "headers": headers}, receive
