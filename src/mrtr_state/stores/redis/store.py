"""`RedisStore`: one script for each trip, and beside it the `INFO` by which its result can be trusted."""

import asyncio
import hashlib
import math
import os
import re
from functools import partial
from importlib.resources import files
from typing import Any, Literal

from redis import exceptions

from ...core.store import PAGE, Entry, Page, StoreError, StoreFull
from .lineage import Lineage, fields
from .pool import Line, Pool
from .urls import Factory, Options, parse

_SCRIPT = files(__package__).joinpath("swap.lua").read_bytes()
_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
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
_NO_INFO = "Redis denies INFO. Add +info to the user's ACL, or set detect_rollback and check_eviction to false."
_EVICTS = (
    "Redis may evict records, and a keyed flow would then run again. Set maxmemory-policy noeviction, "
    "or set check_eviction to false."
)
_REPLICATION = ("INFO", "replication")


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
        self._options = Options(replicas, prefix, detect_rollback, check_eviction)
        if isinstance(server, str):
            server, self._options = parse(server, self._options)
        elif not callable(server):
            raise TypeError("Pass a URL, or a function that makes the client: each event loop needs its own.")
        if self._options.replicas < 0:
            raise ValueError("replicas must be 0 or more.")
        self._factory, self._lineage = server, Lineage()
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], Pool] = {}

    async def read(self, id: str) -> Entry | None:
        return _entry(await self._run(id, (), verify=True))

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
        arguments = (expected or b"", version, data, math.ceil(ttl * 1000), int(claim))
        reply = await self._run(
            id, arguments, verify=claim, check_eviction=claim and keyed and self._options.check_eviction
        )
        return True if reply == 1 else _entry(reply)

    async def page(self, cursor: str | None) -> Page:
        prefix = self._options.prefix
        try:
            keys, cursor = await self._pool().scan(re.sub(r"([*?\[\]\\])", r"\\\1", prefix) + "*", cursor, PAGE)
        except exceptions.RedisError as error:
            raise StoreError(f"Redis failed with {type(error).__name__}. Listing needs +scan in the ACL.") from None
        ids = [key.decode(errors="replace").removeprefix(prefix) for key in keys]
        entries = await asyncio.gather(*map(self.read, ids))
        return [(id, entry) for id, entry in zip(ids, entries, strict=True) if entry], cursor

    async def aclose(self) -> None:
        if pool := self._pools.pop((os.getpid(), asyncio.get_running_loop()), None):
            await pool.aclose()

    def _pool(self) -> Pool:
        owner = (os.getpid(), asyncio.get_running_loop())
        if owner not in self._pools:
            self._pools = {other: pool for other, pool in self._pools.items() if not other[1].is_closed()}
            self._pools[owner] = Pool(self._factory(), self._options.socket_timeout)
        return self._pools[owner]

    async def _run(self, id: str, arguments: tuple[object, ...], *, verify: bool, check_eviction: bool = False) -> Any:
        key = self._options.prefix + id
        script: tuple[object, ...] = ("EVALSHA", _SHA)
        pool, moving_to = self._pool(), None
        for pause in _PAUSES:
            if pause:
                await asyncio.sleep(pause)
            try:
                trip = partial(self._trip, (*script, 1, key), arguments, bool(moving_to), verify, check_eviction)
                return await pool.use(key, moving_to, trip)
            except exceptions.NoScriptError as error:
                failure, script = type(error).__name__, ("EVAL", _SCRIPT)
            except _PASSING as error:
                failure, moving_to = type(error).__name__, None
                await pool.forget_servers()
            except exceptions.AskError as error:
                failure, moving_to = type(error).__name__, (error.host, error.port)
            except exceptions.RedisError as error:
                raise _explained(error) from None
        raise StoreError(f"Redis failed with {failure}. Check that it is up, and the store's URL.")

    async def _trip(
        self,
        script: tuple[object, ...],
        arguments: tuple[object, ...],
        asking: bool,
        verify: bool,
        check_eviction: bool,
        line: Line,
    ) -> Any:
        """Hosted servers allow no `INFO` inside a script. So the script is told the id, which is checked after it.

        Only reads and claims act on a doubt. To another write, an old id can at worst give a new entry one too many.
        """
        detect, replicas = self._options.detect_rollback, self._options.replicas if arguments else 0
        if check_eviction:
            memory = fields(*await line.send(("INFO", "memory")))
            if memory.get(b"maxmemory") != b"0" and memory.get(b"maxmemory_policy") != b"noeviction":
                raise StoreError(_EVICTS)
        if detect and not line.stamps:
            await self._learn_stamps(line)
        told, before = line.stamps, [("ASKING",)] * asking
        after = [_REPLICATION] * (detect and verify) + [("WAIT", replicas, _REPLICA_WAIT_MS)] * bool(replicas)
        reply, *checks = (await line.send(*before, (*script, b",".join(told), *arguments), *after))[asking:]
        if detect and verify and not (b"role:master" in checks[0] and b"master_replid:" + told[0] in checks[0]):
            await self._learn_stamps(line)
            if told[0] not in line.stamps:
                if reply == 1:
                    raise StoreError("Redis changed its role during a write.")
                raise exceptions.TryAgainError
            if isinstance(reply, list):  # Its doubt may come from an id that the script was not told.
                raise exceptions.TryAgainError
        if reply == 1 and replicas and checks[-1] < replicas:
            raise StoreError(f"Only {checks[-1]} of {replicas} Redis replicas confirmed a write.")
        return reply

    async def _learn_stamps(self, line: Line) -> None:
        # In this order, a server that was a replica under the id's predecessor shows it in its stats.
        info = fields(b"\n".join(await line.send(_REPLICATION, ("INFO", "stats"), ("INFO", "server"))))
        if info[b"role"] != b"master":
            raise exceptions.ReadOnlyError
        line.stamps = self._lineage.observe(info)


def _explained(error: exceptions.RedisError) -> StoreError:
    """The server's own text can repeat a command, password and all."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreFull("Redis is at its maxmemory. Raise that, or lower the policy's retain.")
    if isinstance(error, exceptions.ResponseError) and "'info'" in str(error).lower():
        return StoreError(_NO_INFO)
    return StoreError(f"Redis failed with {type(error).__name__}.")


def _entry(reply: Any) -> Entry | None:
    if reply == 0:
        return None
    version, data, age, doubtful = reply
    return Entry(version, data, max(0, age) / 1000, bool(doubtful))
