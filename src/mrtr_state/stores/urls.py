"""Choosing a store, by URL or from the settings."""

import os
import re
from urllib.parse import unquote

from ..core.store import Store
from .memory import MemoryStore
from .sqlite import SQLiteStore


def open_store(url: str) -> Store | None:
    """Errors never repeat the URL, which may hold a password."""
    scheme, separator, rest = url.strip().partition("://")
    # What follows a "+" names SQLAlchemy's driver. After "redis" it would name a topology, and cannot be dropped.
    kind = re.sub(r"^(sqlite|postgres|postgresql)\+\w+$", r"\1", scheme.lower())
    match kind:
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
        f"store= or MRTR_STATE_STORE {_fault(kind, rest) if separator else 'has no scheme'}. It must be "
        '"memory://", "sqlite:///relative/path", "sqlite:////absolute/path", '
        '"redis://host", "rediss://host", "postgresql://host/database" or "none", without quotes.'
    )


def _fault(scheme: str, rest: str) -> str:
    if scheme == "memory":
        return "has text after memory://"
    if scheme == "sqlite":
        return 'has options after a "?", and SQLite takes none' if "?" in rest else "has too few slashes after sqlite:"
    if re.fullmatch(r"(jdbc:)?[a-z][a-z0-9+-]*", scheme):
        return f'has the scheme "{scheme}", which names no store'
    return "has text before its scheme, such as a quotation mark, a NAME= or a command"


def choose_store(store: Store | str | None, *, has_keys: bool) -> Store | None:
    if store is None:
        if has_keys:
            raise ValueError(
                "With keys and no store, workers would share tokens but not records. Pass store=, or set "
                "MRTR_STATE_STORE for Guard.from_env: "
                '"redis://host", "postgresql://host/database", '
                '"sqlite:///path", "memory://" for one process, or "none" to do without single use.'
            )
        if any(os.environ.get(name, "").strip() for name in ("MRTR_STATE_KEYS", "MRTR_STATE_STORE")):
            raise ValueError(
                "MRTR_STATE_KEYS or MRTR_STATE_STORE is set, and this guard would ignore it. Use Guard.from_env(...), "
                'or pass store="memory://" for one process.'
            )
        return MemoryStore()
    if not isinstance(store, (str, Store)):
        raise TypeError("store must be a URL, or an object with read, swap and aclose.")
    chosen = open_store(store) if isinstance(store, str) else store
    if not has_keys and chosen is not None and not isinstance(chosen, MemoryStore):
        raise ValueError(
            "A shared store needs keys that all workers share. Pass keys=, or set MRTR_STATE_KEYS for "
            "Guard.from_env; make a key with `mrtr-state keygen`."
        )
    return chosen
