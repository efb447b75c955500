"""`GuardMiddleware` in front of the careless server, as in the proxy."""

import asyncio
import json
from typing import Any

from mrtr_state.adapters.asgi import GuardMiddleware

from ..facts import Json, Request
from .way import OLDER, Ask, Way, message_of, unless_left, version_of


class Asgi(Way):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._app = GuardMiddleware(self._upstream, self.guard)

    async def exchange(self, request: Request, ask: Ask, leaving: asyncio.Future[str]) -> Json | None:
        headers = {"content-type": "application/json", "mcp-protocol-version": version_of(request.client)}
        if version_of(request.client) == OLDER:
            headers["mcp-session-id"] = request.order.user
        else:
            headers["mcp-method"] = request.method
            if name := request.params.get("name") or request.params.get("taskId"):
                headers["mcp-name"] = name
        serving = self.process.start(self._post(message_of(request), headers, leaving))
        reply = await unless_left(serving, leaving)
        if leaving.done() and leaving.result() == "cancels":  # Some servers cancel the handler, and others let it run.
            serving.cancel()
        return reply

    async def _post(self, message: Json, headers: dict[str, str], leaving: asyncio.Future[str]) -> Json:
        unread = [{"type": "http.request", "body": json.dumps(message).encode()}]
        response: list[Any] = []

        async def receive() -> Json:
            if unread:
                return unread.pop()
            await asyncio.shield(leaving)
            return {"type": "http.disconnect"}

        async def send(event: Any) -> None:
            response.append(event)

        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._app({"type": "http", "method": "POST", "path": "/mcp", "headers": raw_headers}, receive, send)
        return json.loads(response[1]["body"])

    async def _upstream(self, scope: Any, receive: Any, send: Any) -> None:
        message = json.loads((await receive())["body"])
        status, reply = await self.world.upstream.request(message)
        await send({"type": "http.response.start", "status": status, "headers": []})
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
        await send({"type": "http.response.body", "body": body.encode()})
