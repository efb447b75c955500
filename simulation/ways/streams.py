"""Ways in on which messages go both ways over a connection that lasts, as over stdio."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ..facts import Json, Request
from .way import OLDER, Ask, Way, capabilities_of, message_of, unless_left, version_of


class Connection:
    """The client's end. It has one request at a time, so a question of the server is about that one."""

    write: Callable[[Json], None]
    hang_up: Callable[[], None] | None = None

    def __init__(self) -> None:
        self._waiting: dict[object, asyncio.Future[Json | None]] = {}
        self.ask: Ask | None = None

    def request(self, message: Json) -> asyncio.Future[Json | None]:
        reply = self._waiting[message["id"]] = asyncio.get_running_loop().create_future()
        self.write(message)
        return reply

    def received(self, message: Json) -> None:
        if message.get("method") == "elicitation/create":
            if self.ask:
                self.write({"jsonrpc": "2.0", "id": message["id"], "result": self.ask(message["params"])})
        elif reply := self._waiting.pop(message.get("id"), None):
            reply.set_result(message)


class StreamWay(Way):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._idle: dict[tuple[str, str], list[Connection]] = defaultdict(list)
        self._connections: list[Connection] = []

    async def connect(self, connection: Connection, user: str) -> None:
        raise NotImplementedError

    async def exchange(self, request: Request, ask: Ask, leaving: asyncio.Future[str]) -> Json | None:
        idle = self._idle[request.order.user, request.client]
        connection = idle.pop() if idle else await self._open(request)
        connection.ask = ask
        reply = await unless_left(connection.request(message_of(request)), leaving)
        connection.ask = None
        if reply is not None:
            idle.append(connection)
        elif leaving.result() == "hangs up" and connection.hang_up:
            connection.hang_up()
        else:
            cancelled = {"method": "notifications/cancelled", "params": {"requestId": request.number}}
            connection.write({"jsonrpc": "2.0", **cancelled})
        return reply

    async def list_tools(self, request: Request) -> None:
        for connection in list(self._connections):
            await connection.request(message_of(request))

    async def _open(self, request: Request) -> Connection:
        connection = Connection()
        await self.connect(connection, request.order.user)
        if version_of(request.client) == OLDER:
            params = {
                "protocolVersion": OLDER,
                "capabilities": capabilities_of(request.client),
                "clientInfo": {"name": "simulation", "version": "1"},
            }
            await connection.request({"jsonrpc": "2.0", "id": "start", "method": "initialize", "params": params})
            connection.write({"jsonrpc": "2.0", "method": "notifications/initialized"})
        self._connections.append(connection)
        return connection
