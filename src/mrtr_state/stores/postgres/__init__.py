"""A store for a fleet, on PostgreSQL."""

try:
    from .store import PostgresStore
except ImportError:
    raise ImportError("A PostgreSQL store needs the postgres extra: install mrtr-state[postgres].") from None

__all__ = ["PostgresStore"]
