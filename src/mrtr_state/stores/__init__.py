"""Where records live. `RedisStore` needs the `redis` extra, and is imported on first use."""

from typing import TYPE_CHECKING

from .contract import Entry, Store, StoreError
from .memory import MemoryStore
from .sqlite import SQLiteStore

__all__ = ["Entry", "MemoryStore", "RedisStore", "SQLiteStore", "Store", "StoreError"]

if TYPE_CHECKING:
    from .redis import RedisStore
else:

    def __getattr__(name: str) -> object:
        if name != "RedisStore":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .redis import RedisStore

        return RedisStore
