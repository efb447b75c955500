"""The connections of one event loop. Commands that wait for the same server share a trip on one of them.

redis-py finds the servers and speaks the protocol. This module holds the connections itself, because `WAIT` only
confirms writes of its own connection, and because the library's pools raise when busy and retry for a minute.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from redis import exceptions
from redis.asyncio import RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..batches import Batcher, Job
from .commands import Address, Command
from .line import Line

Trip = Callable[[Line, list[Job[Command]]], Awaitable[None]]

_CONNECTIONS = 4  # to each server, so that one slow trip does not hold up the next
_HANGS = 2.5  # seconds without a reply, by which a server may be gone though its socket is open


class Pool:
    def __init__(self, client: Any, socket_timeout: float | None, trip: Trip) -> None:
        self._client, self._socket_timeout, self._trip = client, socket_timeout, trip
        self._is_cluster = isinstance(client, RedisCluster)
        self._batchers: dict[Address, Batcher[Command]] = {}
        self._idle: dict[Address, list[Line]] = {}
        self._lost = True  # whether a cluster's map of slots must be read again
        self._mapping = asyncio.Lock()

    async def run(self, command: Command) -> Any:
        """The reply of the server that owns the command's key."""
        node = await self._owner(command.key) if self._is_cluster else None
        address = node and (command.moving_to or (node.host, node.port))
        if address not in self._batchers:
            self._batchers[address] = Batcher(partial(self._send, node, address), _CONNECTIONS)
        batcher = self._batchers[address]
        if batcher.is_idle:
            return await batcher.send_alone(command)
        return await batcher.submit(command, command.size)

    async def scan(self, pattern: str, cursor: str | None, count: int) -> tuple[list[bytes], str | None]:
        """Some keys, one primary after another. The cursor is the primary's number and its own cursor."""
        number, position = map(int, (cursor or "0 0").split())
        nodes: list[Any] = [None]
        if self._is_cluster:
            await self._owner("")
            nodes = sorted(self._client.get_primaries(), key=lambda node: node.name)
        node = nodes[number]
        line = self._line(node, node and (node.host, node.port))
        try:
            ((following, keys),) = await line.ask(("SCAN", position, "MATCH", pattern, "COUNT", count))
        finally:
            await line.close()
        number += int(following) == 0
        return keys, f"{number} {int(following)}" if number < len(nodes) else None

    async def forget_servers(self) -> None:
        """After one connection failed, the others may lead to a server that is gone or no longer the primary."""
        idle, self._idle, self._lost = self._idle, {}, True
        for lines in idle.values():
            for line in lines:
                await line.close()

    async def aclose(self) -> None:
        await self.forget_servers()
        sentinels = getattr(getattr(self._client, "connection_pool", None), "sentinel_manager", None)
        for client in (self._client, *(sentinels.sentinels if sentinels else ())):
            with contextlib.suppress(exceptions.RedisError):
                await client.aclose()

    async def _send(self, node: Any, address: Address, jobs: list[Job[Command]]) -> None:
        idle = self._idle.setdefault(address, [])
        line = idle.pop() if idle else self._line(node, address)
        began = time.monotonic()
        try:
            await self._trip(line, jobs)
        except BaseException:
            await line.close()
            if time.monotonic() - began > _HANGS:
                await self.forget_servers()
            raise
        if self._idle.get(address) is idle:
            idle.append(line)
        else:  # Its server was forgotten meanwhile.
            await line.close()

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
