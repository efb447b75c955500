"""Which of Redis's errors may pass, and what is said of the others."""

from redis import exceptions

from ...core.store import StoreError, StoreFull

PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.MovedError,
    exceptions.TryAgainError,
    exceptions.ClusterDownError,
    exceptions.RedisClusterException,
)
EVICTS = (
    "Redis may evict records, and a keyed flow would then run again. Set maxmemory-policy noeviction, "
    "or set check_eviction to false."
)
_NO_INFO = "Redis denies INFO. Add +info to the user's ACL, or set detect_rollback and check_eviction to false."


class RefusedAfterWrite(StoreError):
    """A keyed claim made a new entry on the trip whose eviction check failed. The entry must be removed."""


def explained(error: exceptions.RedisError) -> StoreError:
    """The server's own text can repeat a command, password and all."""
    if isinstance(error, exceptions.OutOfMemoryError):
        return StoreFull("Redis is at its maxmemory. Raise that, or lower the policy's retain.")
    if isinstance(error, exceptions.ResponseError) and "'info'" in str(error).lower():
        return StoreError(_NO_INFO)
    return StoreError(f"Redis failed with {type(error).__name__}.")
