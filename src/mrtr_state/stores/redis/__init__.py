"""A store for a fleet, on Redis or Valkey: a single server, Sentinel or Cluster."""

try:
    from .store import RedisStore
except ImportError:
    raise ImportError("A Redis store needs the redis extra: install mrtr-state[redis].") from None

__all__ = ["RedisStore"]
