"""Which of a server's replication ids mark records that cannot have been rolled back.

The id changes whenever writes may have been lost: on a restart, and on a promotion. It also changes when a first
replica or a backup attaches, and when the backlog expires, and then nothing is lost.
"""

from dataclasses import dataclass

_KEPT = 8


def fields(info: bytes) -> dict[bytes, bytes]:
    return dict(line.split(b":", 1) for line in info.splitlines() if b":" in line)


@dataclass(frozen=True)
class _Life:
    received: bytes | None
    """How much the process has ever taken from a primary. Servers before 7.0 do not say."""
    ids: tuple[bytes, ...]
    """The current one first."""


class Lineage:
    """What this worker has seen of each server process. An id that it never saw stays in doubt."""

    def __init__(self) -> None:
        self._lives: dict[bytes | None, _Life] = {}

    def observe(self, info: dict[bytes, bytes]) -> tuple[bytes, ...]:
        """`info` has the sections server, stats and replication, of a primary."""
        process, received, id = info.get(b"run_id"), info.get(b"total_net_repl_input_bytes"), info[b"master_replid"]
        before, ids = self._lives.pop(process, None), (id,)
        if before and before.ids[0] == id:
            self._lives[process] = _Life(received, before.ids)
            return before.ids
        promoted = info.get(b"master_replid2", b"?").strip(b"0")
        earlier = before.ids if before and process and received and received == before.received and not promoted else ()
        self._lives[process] = _Life(received, (*ids, *earlier)[:_KEPT])
        if len(self._lives) > 1000:
            del self._lives[next(iter(self._lives))]
        return self._lives[process].ids
