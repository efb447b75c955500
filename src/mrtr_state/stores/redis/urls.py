"""A Redis URL, read into our options and a function that makes the client."""

from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import msgspec
from redis import exceptions
from redis.asyncio import Redis, RedisCluster, Sentinel
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from ..url_parts import faulty_part

_ERRORS = (ValueError, TypeError, exceptions.RedisError)

Factory = Callable[[], Redis | RedisCluster]


class Options(msgspec.Struct):
    """What a URL's query can set, besides redis-py's own options."""

    replicas: int
    prefix: str
    detect_rollback: bool
    check_eviction: bool
    cluster: bool = False
    sentinel: str = ""
    socket_timeout: float | None = None
    """Of one try. The guard's own deadline covers the whole trip."""


def parse(url: str, defaults: Options) -> tuple[Factory, Options]:
    try:
        url, options = _read(url, defaults)
    except _ERRORS:
        part = faulty_part(url.strip(), lambda so_far: _read(so_far, defaults), _ERRORS)
        raise ValueError(
            f"The Redis URL cannot be used because of {part}. "
            "It must read redis://[user:password@]host[:port][/db][?option=value]. Percent-encode the "
            f"password. The options are redis-py's, and {', '.join(Options.__struct_fields__)}."
        ) from None

    limit = options.socket_timeout or 1  # for finding the servers

    def client() -> Redis | RedisCluster:
        if options.cluster:
            return RedisCluster.from_url(
                url, socket_timeout=limit, socket_connect_timeout=limit, retry=Retry(NoBackoff(), 0)
            )
        if not options.sentinel:
            return Redis.from_url(url)
        settings: dict[str, Any] = {**parse_url(url), "socket_timeout": limit}
        address = (settings.pop("host"), settings.pop("port", 26379))
        settings["ssl"] = bool(settings.pop("connection_class", None))
        finder: Any = Sentinel
        primary: Redis = finder([address], sentinel_kwargs=settings | {"db": 0}, **settings).master_for(
            options.sentinel
        )
        return primary

    return client, options


def _read(url: str, defaults: Options) -> tuple[str, Options]:
    """The URL for redis-py, and our options."""
    parts = urlsplit(url.strip())
    query = dict(parse_qsl(parts.query))
    ours = {name: query.pop(name) for name in Options.__struct_fields__ if name in query}
    options = msgspec.convert(msgspec.structs.asdict(defaults) | ours, Options, strict=False)
    if parts.fragment or (parts.scheme != "unix" and not (parts.hostname and int(parts.path.strip("/") or 0) >= 0)):
        raise ValueError
    url = f"{parts.scheme.replace('valkey', 'redis')}://{parts.netloc}{parts.path}?{urlencode(query)}"
    pool: Any = Redis.from_url(url).connection_pool
    pool.make_connection()  # This rejects unknown options, and does not connect.
    return url, options
