"""Where records live. `RedisStore` and `PostgresStore` each need an extra, and are imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

from ..core.store import Entry, Store, StoreError
from .memory import MemoryStore
from .sqlite import SQLiteStore

__all__ = ["Entry", "MemoryStore", "PostgresStore", "RedisStore", "SQLiteStore", "Store", "StoreError"]

if TYPE_CHECKING:
    from .postgres import PostgresStore
    from .redis import RedisStore
else:

    def __getattr__(name: str) -> object:
        if name not in ("PostgresStore", "RedisStore"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{name.removesuffix('Store').lower()}", __name__), name)
