"""`RedisStore`: each read or swap is one command, which is tried again while its failure may pass."""

import asyncio
import contextlib
import math
import os
import re
from typing import Any, Literal

from redis import exceptions

from ...core.store import PAGE, Entry, Page, StoreError
from .commands import Command, Swap
from .errors import PASSING, RefusedAfterWrite, explained
from .pool import Pool
from .trips import Trips
from .urls import Factory, Options, parse

_PAUSES = (0, 0, 0.05, 0.25)  # before each try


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
        self._factory, self._trips = server, Trips(self._options)
        self._pools: dict[tuple[int, asyncio.AbstractEventLoop], Pool] = {}

    async def read(self, id: str) -> Entry | None:
        return _entry(await self._run(Command(self._options.prefix + id)))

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
        key = self._options.prefix + id
        swap = Swap(expected or b"", version, data, math.ceil(ttl * 1000), int(claim))
        checks_eviction = claim and keyed and self._options.check_eviction
        try:
            reply = await self._run(Command(key, swap, checks_eviction))
        except RefusedAfterWrite as refused:
            with contextlib.suppress(StoreError):  # The guard watches a claim that failed, and removes it later.
                await self._run(Command(key, Swap.removal(version)))
            raise StoreError(str(refused)) from None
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
            self._pools[owner] = Pool(self._factory(), self._options.socket_timeout, self._trips.make)
        return self._pools[owner]

    async def _run(self, command: Command) -> Any:
        pool = self._pool()
        for pause in _PAUSES:
            if pause:
                await asyncio.sleep(pause)
            try:
                return await pool.run(command)
            except exceptions.NoScriptError as error:
                failure = type(error).__name__
                command.sends_script = True
            except PASSING as error:
                failure = type(error).__name__
                command.moving_to = None
                await pool.forget_servers()
            except exceptions.AskError as error:
                failure = type(error).__name__
                command.moving_to = (error.host, error.port)
            except exceptions.RedisError as error:
                raise explained(error) from None
        raise StoreError(f"Redis failed with {failure}. Check that it is up, and the store's URL.")


def _entry(reply: Any) -> Entry | None:
    if reply == 0:
        return None
    version, data, age, doubtful = reply
    return Entry(version, data, max(0, age) / 1000, bool(doubtful))
