"""The response to the client: JSON, or an event stream once there is something to say before the reply."""

import asyncio

from ...core.protocol import Json, outcomes
from ..jsonrpc import envelope
from .events import event
from .http import Headers, Message, Send, json_response, without

_PATIENCE = 10  # seconds. A client that stops reading must not stop a claimed leg.


class Responder:
    def __init__(self, send: Send, id: object) -> None:
        self._send, self._id = send, id
        self.is_streaming = self._gone = self.claimed = False

    async def relay(self, headers: Headers, data: bytes) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            headers = without(headers, (b"content-length", b"transfer-encoding"))
            await self._try({"type": "http.response.start", "status": 200, "headers": headers})
        await self._try({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self, reply: Json, status: int, headers: Headers) -> None:
        """`status` and `headers` are the app's, if it was reached."""
        body = envelope(self._id, reply)
        if self.is_streaming:
            self.claimed = False  # The leg is over, so a slow reader holds up nothing.
            await self._try({"type": "http.response.body", "body": event(body)})
            return
        status = status if "error" in reply and 400 <= status < 500 else 200
        if reply.get("error", {}).get("code") == outcomes.MISSING_CAPABILITY:
            status = 400
        await json_response(status, body, without(headers, (b"content-encoding",))).send(self._send)

    def close(self) -> None:
        self._gone = True

    async def _try(self, message: Message) -> None:
        if self._gone:
            return
        try:
            async with asyncio.timeout(_PATIENCE if self.claimed else None):
                await self._send(message)
        except OSError:  # which a timeout is, too
            self._gone = True
