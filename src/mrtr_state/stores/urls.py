"""Choosing a store by URL."""

from urllib.parse import unquote

from .contract import Store
from .memory import MemoryStore
from .sqlite import SQLiteStore


def open_store(url: str) -> Store | None:
    """Errors never repeat the URL, which may hold a password."""
    scheme, separator, rest = url.strip().partition("://")
    match scheme.lower():
        case "none" if not separator:
            return None
        case "memory" if not rest:
            return MemoryStore()
        case "sqlite" if rest.startswith("/") and "?" not in rest:
            return SQLiteStore(unquote(rest[1:]))
        case "redis" | "rediss" | "valkey" | "valkeys" | "unix" if separator:
            from .redis import RedisStore

            return RedisStore(url)
        case "postgresql" | "postgres" if separator:
            from .postgres import PostgresStore

            return PostgresStore(url)
    raise ValueError(
        'store= or MRTR_STATE_STORE must be "memory://", "sqlite:///relative/path", "sqlite:////absolute/path", '
        '"redis://host", "rediss://host", "postgresql://host/database" or "none", without quotes.'
    )
