"""A store for a fleet, on Redis or Valkey: a single server, Sentinel or Cluster.

redis-py finds the servers and speaks the protocol. This module holds the connections itself, because `WAIT` only
confirms writes of its own connection, and because the library's pools raise when busy and retry for a minute.
"""

import asyncio
import contextlib
import hashlib
import math
import os
from collections.abc import Callable
from importlib.resources import files
from typing import Any, Literal
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec

from .contract import Entry, StoreError

try:
    from redis import exceptions
    from redis.asyncio import Redis, RedisCluster, Sentinel
    from redis.asyncio.connection import parse_url
    from redis.asyncio.retry import Retry
    from redis.backoff import NoBackoff
except ImportError:
    raise ImportError("A Redis store needs the redis extra: install mrtr-state[redis].") from None

Factory = Callable[[], Redis | RedisCluster]

_SCRIPT = files(__package__).joinpath("redis.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_CONNECTIONS = 32
_PAUSES = (0, 0, 0.05, 0.25)  # before each try
_REPLICA_WAIT_MS = 2000
_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MovedError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.RedisClusterException,
)
_ADVICE = {
    "MRTR_INFO": "Redis denies INFO. Add +info to the user's ACL, or set detect_rollback and check_eviction to false.",
    "MRTR_EVICTS": "Redis may evict records, and a keyed flow would then run again. Set maxmemory-policy noeviction, "
    "or set check_eviction to false.",
}


class _Options(msgspec.Struct):
    """What a URL's query can set, besides redis-py's own options."""

    replicas: int
    prefix: str
    detect_rollback: bool
    check_eviction: bool
    cluster: bool = False
    sentinel: str = ""


class RedisStore:
    """`server` is a URL, or a function that makes a `redis.asyncio` client. A URL's query overrides the keywords.

    With `replicas`, a write counts only once that many replicas have it.
    """

    def __init__(
        self,
        server: str | Factory,
        *,
        replicas: int = 0,
        prefix: str = "mrtr-state:",
        detect_rollback: bool = True,
        check_eviction: bool = True,
    ) -> None:
        self._options = _Options(replicas, prefix, detect_rollback, check_eviction)
        if isinstance(server, str):
            server, self._options = _parse(server, self._options)
        elif not callable(server):
            raise TypeError("Pass a URL, or a function that makes the client: each event loop needs its own.")
        if self._options.replicas < 0:
            raise ValueError("replicas must be 0 or more.")
        self._factory = server
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], _Pool] = {}

    async def read(self, id: str) -> Entry | None:
        return _entry(await self._run(id, (), 0))

    async def swap(
        self,
        id: str,
        expected: bytes | None,
        version: bytes,
        data: bytes,
        ttl: float,
        *,
        claim: bool = False,
        keyed: bool = False,
    ) -> Literal[True] | Entry | None:
        check_eviction = claim and keyed and self._options.check_eviction
        arguments = (expected or b"", version, data, math.ceil(ttl * 1000), int(claim), int(check_eviction))
        reply = await self._run(id, arguments, self._options.replicas)
        return True if reply == 1 else _entry(reply)

    async def aclose(self) -> None:
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.aclose()

    def _pool(self) -> "_Pool":
        owner = (os.getpid(), asyncio.get_running_loop())
        if owner not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.items() if not other[1].is_closed()}
            self._pools[owner] = _Pool(self._factory())
        return self._pools[owner]

    async def _run(self, id: str, arguments: tuple[object, ...], replicas: int) -> Any:
        key = self._options.prefix + id
        call = (1, key, int(self._options.detect_rollback), *arguments)
        script: tuple[object, ...] = ("EVALSHA", _SHA, *call)
        wait = [("WAIT", replicas, _REPLICA_WAIT_MS)] if replicas else []
        pool, moving_to = self._pool(), None
        for pause in _PAUSES:
            if pause:
                await asyncio.sleep(pause)
            try:
                reply, *confirmed = await pool.send(key, [script, *wait], moving_to)
            except exceptions.NoScriptError as error:
                failure, script = type(error).__name__, ("EVAL", _SCRIPT, *call)
            except _PASSING as error:
                failure, moving_to = type(error).__name__, None
                await pool.forget_servers()
            except exceptions.AskError as error:
                failure, moving_to = type(error).__name__, (error.host, error.port)
            except exceptions.RedisError as error:
                # The server's own text can repeat a command, password and all.
                advice = _ADVICE.get(str(error).partition(" ")[0])
                raise StoreError(advice or f"Redis failed with {type(error).__name__}.") from None
            else:
                if reply == 1 and confirmed and confirmed[0] < replicas:
                    raise StoreError(f"Only {confirmed[0]} of {replicas} Redis replicas confirmed a write.")
                return reply
        raise StoreError(f"Redis failed with {failure}. Check that it is up, and the store's URL.")


class _Pool:
    """The connections of one event loop. When all are busy, callers wait their turn."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        self._idle: dict[tuple[str, int] | None, list[Any]] = {}
        self._lost = True  # whether a cluster's map of slots must be read again
        self._mapping = asyncio.Lock()

    async def send(self, key: str, commands: list[tuple[object, ...]], moving_to: tuple[str, int] | None) -> list[Any]:
        """Send the commands together, on one connection to the server that owns `key`."""
        node = await self._owner(key) if isinstance(self._client, RedisCluster) else None
        address = node and (moving_to or (node.host, node.port))
        asking: list[tuple[object, ...]] = [("ASKING",)] if moving_to else []
        async with self._turns:
            idle = self._idle.get(address)
            connection = idle.pop() if idle else self._connection(node, address)
            try:
                if not connection.is_connected:
                    await connection.connect()
                await connection.send_packed_command(connection.pack_commands(asking + commands), check_health=False)
                replies = [await connection.read_response(disable_decoding=True) for _ in asking + commands]
            except BaseException:
                await connection.disconnect(nowait=True)
                raise
            self._idle.setdefault(address, []).append(connection)
            return replies[len(asking) :]

    async def forget_servers(self) -> None:
        """After one connection failed, the others may lead to a server that is gone or no longer the primary."""
        idle, self._idle, self._lost = self._idle, {}, True
        for connections in idle.values():
            for connection in connections:
                await connection.disconnect(nowait=True)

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

    def _connection(self, node: Any, address: Any) -> Any:
        if node:
            connection = node.connection_class(**{**node.connection_kwargs, "host": address[0], "port": address[1]})
        else:
            connection = self._client.connection_pool.make_connection()
        connection.socket_timeout = None  # The guard's one deadline covers the whole trip.
        connection.retry = Retry(NoBackoff(), 0)
        return connection


def _entry(reply: Any) -> Entry | None:
    if reply == 0:
        return None
    version, data, age, doubtful = reply
    return Entry(version, data, max(0, age) / 1000, bool(doubtful))


def _parse(url: str, defaults: _Options) -> tuple[Factory, _Options]:
    try:
        parts = urlsplit(url.strip())
        query = dict(parse_qsl(parts.query))
        ours = {name: query.pop(name) for name in _Options.__struct_fields__ if name in query}
        options = msgspec.convert(msgspec.structs.asdict(defaults) | ours, _Options, strict=False)
        if parts.fragment or (parts.scheme != "unix" and not (parts.hostname and int(parts.path.strip("/") or 0) >= 0)):
            raise ValueError
        url = f"{parts.scheme.replace('valkey', 'redis')}://{parts.netloc}{parts.path}?{urlencode(query)}"
        pool: Any = Redis.from_url(url).connection_pool
        pool.make_connection()  # This rejects unknown options, and does not connect.
    except (ValueError, TypeError, exceptions.RedisError):
        raise ValueError(
            "The Redis URL must read redis://[user:password@]host[:port][/db][?option=value]. Percent-encode the "
            f"password. The options are redis-py's, and {', '.join(_Options.__struct_fields__)}."
        ) from None

    def client() -> Redis | RedisCluster:
        if options.cluster:
            return RedisCluster.from_url(url, socket_timeout=1, socket_connect_timeout=1)
        if not options.sentinel:
            return Redis.from_url(url)
        settings: dict[str, Any] = {**parse_url(url), "socket_timeout": 1}
        address = (settings.pop("host"), settings.pop("port", 26379))
        settings["ssl"] = bool(settings.pop("connection_class", None))
        finder: Any = Sentinel
        primary: Redis = finder([address], sentinel_kwargs=settings | {"db": 0}, **settings).master_for(
            options.sentinel
        )
        return primary

    return client, options
