"""The connections of one event loop. When all are busy, callers wait their turn.

redis-py finds the servers and speaks the protocol. This module holds the connections itself, because `WAIT` only
confirms writes of its own connection, and because the library's pools raise when busy and retry for a minute.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

T = TypeVar("T")
Address = tuple[str, int] | None

_CONNECTIONS = 32
_HANGS = 2.5  # seconds without a reply, by which a server may be gone though its socket is open


class Line:
    """One connection. Commands go out together."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.stamps: tuple[bytes, ...] = ()
        """The replication ids that its server is trusted under, the current one first."""

    async def send(self, *commands: tuple[object, ...]) -> list[Any]:
        connection = self.connection
        if not connection.is_connected:
            await connection.connect()
        await connection.send_packed_command(connection.pack_commands(commands), check_health=False)
        return [await connection.read_response(disable_decoding=True) for _ in commands]


class Pool:
    def __init__(self, client: Any, socket_timeout: float | None) -> None:
        self._client, self._socket_timeout = client, socket_timeout
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._idle: dict[Address, list[Line]] = {}
        self._lost = True  # whether a cluster's map of slots must be read again
        self._mapping = asyncio.Lock()

    async def use(self, key: str, moving_to: Address, work: Callable[[Line], Awaitable[T]]) -> T:
        """Do `work` on a connection to the server that owns `key`."""
        async with self._turns:
            node = await self._owner(key) if isinstance(self._client, RedisCluster) else None
            address = node and (moving_to or (node.host, node.port))
            idle, began = self._idle.get(address), time.monotonic()
            line = idle.pop() if idle else self._line(node, address)
            try:
                result = await work(line)
            except BaseException:
                await line.connection.disconnect(nowait=True)
                if time.monotonic() - began > _HANGS:
                    await self.forget_servers()
                raise
            self._idle.setdefault(address, []).append(line)
            return result

    async def scan(self, pattern: str, cursor: str | None, count: int) -> tuple[list[bytes], str | None]:
        """Some keys, one primary after another. The cursor is the primary's number and its own cursor."""
        number, position = map(int, (cursor or "0 0").split())
        nodes: list[Any] = [None]
        if isinstance(self._client, RedisCluster):
            await self._owner("")
            nodes = sorted(self._client.get_primaries(), key=lambda node: node.name)
        node = nodes[number]
        line = self._line(node, node and (node.host, node.port))
        try:
            ((following, keys),) = await line.send(("SCAN", position, "MATCH", pattern, "COUNT", count))
        finally:
            await line.connection.disconnect(nowait=True)
        number += int(following) == 0
        return keys, f"{number} {int(following)}" if number < len(nodes) else None

    async def forget_servers(self) -> None:
        """After one connection failed, the others may lead to a server that is gone or no longer the primary."""
        idle, self._idle, self._lost = self._idle, {}, True
        for lines in idle.values():
            for line in lines:
                await line.connection.disconnect(nowait=True)

    async def aclose(self) -> None:
        await self.forget_servers()
        sentinels = getattr(getattr(self._client, "connection_pool", None), "sentinel_manager", None)
        for client in (self._client, *(sentinels.sentinels if sentinels else ())):
            with contextlib.suppress(exceptions.RedisError):
                await client.aclose()

    async def _owner(self, key: str) -> Any:
        async with self._mapping:
            if self._lost:
                await self._client.nodes_manager.initialize()
                self._lost = False
        return self._client.get_node_from_key(key)

    def _line(self, node: Any, address: Any) -> Line:
        if node:
            connection = node.connection_class(**{**node.connection_kwargs, "host": address[0], "port": address[1]})
        else:
            connection = self._client.connection_pool.make_connection()
        connection.socket_timeout = self._socket_timeout
        connection.retry = Retry(NoBackoff(), 0)
        return Line(connection)
